#include "spikeguard/detail/record.hpp"

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include <boost/test/unit_test.hpp>

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(exclusion_history)

SkipLine skip(std::int64_t batch) { return {.event = {.batch = batch}}; }

RollbackLine rollback(BatchRange range, double lr_scale = 1, std::int64_t lr_batches = 0) {
  return {.rollback = {.excluded = range, .lr_scale = lr_scale, .lr_batches = lr_batches}};
}

// The rules, read straight off the list of lines.
struct NaiveHistory {
  std::vector<ExclusionLine> lines;

  template <class Line>
  bool is_about(std::size_t line, std::int64_t batch) const {
    const BatchRange range = range_of(lines[line]);
    return std::holds_alternative<Line>(lines[line]) && range.first <= batch && batch <= range.last;
  }
  // Whether `line` excludes the batch in the file that ends before the line `end`.
  bool excludes(std::size_t line, std::int64_t batch, std::size_t end) const {
    const bool by_guard = is_about<SkipLine>(line, batch) || is_about<RollbackLine>(line, batch);
    if (!by_guard && !is_about<ExcludeLine>(line, batch)) return false;
    for (std::size_t later = line + 1; later < end; ++later) {
      if (is_about<IncludeLine>(later, batch)) return false;
      if (by_guard && std::holds_alternative<RollbackLine>(lines[later]) &&
          range_of(lines[later]).first <= range_of(lines[line]).first) {
        return false;
      }
    }
    return true;
  }
  std::vector<BatchRange> ranges_of(std::size_t line) const {
    std::vector<BatchRange> ranges;
    const BatchRange whole = range_of(lines[line]);
    for (std::int64_t batch = whole.first; batch <= whole.last; ++batch) {
      if (!excludes(line, batch, lines.size())) continue;
      if (ranges.empty() || ranges.back().last != batch - 1) ranges.push_back({batch, batch});
      ranges.back().last = batch;
    }
    return ranges;
  }
  bool in_force(std::size_t line) const {
    return std::holds_alternative<IncludeLine>(lines[line]) || !ranges_of(line).empty();
  }
  bool contained(std::int64_t batch, std::size_t end) const {
    for (std::size_t line = 0; line < end; ++line) {
      if (excludes(line, batch, end)) return true;
    }
    return false;
  }
  bool contains(std::int64_t batch) const { return contained(batch, lines.size()); }
  bool was_included(std::int64_t batch) const {
    bool included = false;
    for (std::size_t line = 0; line < lines.size(); ++line) {
      if (is_about<IncludeLine>(line, batch) && contained(batch, line)) included = true;
      if (excludes(line, batch, line + 1)) included = false;
    }
    return included;
  }
  std::int64_t first_trained(std::int64_t batch, int direction) const {
    while (contains(batch)) batch += direction;
    return batch;
  }
  template <class Line>
  std::vector<const Line*> all() const {
    std::vector<const Line*> found;
    for (std::size_t line = 0; line < lines.size(); ++line) {
      const auto* typed = std::get_if<Line>(&lines[line]);
      if (typed != nullptr && in_force(line)) found.push_back(typed);
    }
    return found;
  }
};

void compare_with_naive(const Exclusions& real, const NaiveHistory& naive, std::int64_t end) {
  const auto skips = naive.all<SkipLine>();
  const auto rollbacks = naive.all<RollbackLine>();
  std::vector<BatchRange> ranges;
  for (std::int64_t batch = 0; batch < end; ++batch) {
    if (naive.contains(batch)) {
      if (!naive.contains(batch - 1)) ranges.push_back({batch, batch});
      ranges.back().last = batch;
    }
    double scale = 1;
    for (const RollbackLine* line : rollbacks) {
      const Rollback& cut = line->rollback;
      if (cut.excluded.last < batch && batch <= cut.excluded.last + cut.lr_batches) {
        scale *= cut.lr_scale;
      }
    }
    const auto skip_line =
        std::ranges::find(skips, batch, [](const SkipLine* line) { return line->event.batch; });
    const SkipLine* found = real.skip_at(batch);
    BOOST_REQUIRE_EQUAL(found ? found->epoch : -1,
                        skip_line == skips.end() ? -1 : (*skip_line)->epoch);
    BOOST_REQUIRE_EQUAL(real.contains(batch), naive.contains(batch));
    BOOST_REQUIRE_EQUAL(real.was_included(batch), naive.was_included(batch));
    BOOST_REQUIRE_EQUAL(real.trained_before(batch), naive.first_trained(batch - 1, -1));
    BOOST_REQUIRE_EQUAL(real.trained_from(batch), naive.first_trained(batch, 1));
    BOOST_REQUIRE_EQUAL(real.lr_scale(batch), scale);
  }
  BOOST_REQUIRE(real.ranges() == ranges);
  const auto range = [](const RollbackLine* line) { return line->rollback.excluded; };
  BOOST_REQUIRE(std::ranges::equal(real.rollbacks(), rollbacks, {}, range, range));
  for (std::size_t line = 0; line < naive.lines.size(); ++line) {
    BOOST_REQUIRE_EQUAL(real.is_superseded(line), !naive.in_force(line));
    BOOST_REQUIRE(real.ranges_of(line) == naive.ranges_of(line));
  }
}

BOOST_AUTO_TEST_CASE(random_histories_agree_with_the_naive_rules) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    std::mt19937 random(seed);
    const auto below = [&](unsigned limit) { return static_cast<std::int64_t>(random() % limit); };
    Exclusions real;
    NaiveHistory naive;
    for (int line = 0; line < 14; ++line) {
      const std::int64_t first = below(40);
      const std::int64_t type = below(seed % 4 == 0 ? 5 : 7);
      const BatchRange range{first, first + below(type == 0 || type == 5 ? 5 : 15)};
      if (type == 0) {
        naive.lines.emplace_back(ExcludeLine{range});
      } else if (type <= 2) {
        naive.lines.emplace_back(rollback(range, 1.0 / (2 + line), below(20)));
      } else if (type >= 5) {
        naive.lines.emplace_back(IncludeLine{range});
      } else {
        naive.lines.emplace_back(SkipLine{.event = {.batch = first}, .epoch = line});
      }
      real.add(naive.lines.back());
      compare_with_naive(real, naive, 75);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_rollback_abandons_later_decisions_but_no_exclude_line) {
  Exclusions history;
  history.add(skip(3));
  history.add(skip(30));
  history.add(ExcludeLine{{40, 41}});
  history.add(rollback({20, 25}, 0.5, 10));
  history.add(rollback({10, 12}, 0.25, 2));
  BOOST_CHECK(history.ranges() == std::vector<BatchRange>({{3, 3}, {10, 12}, {40, 41}}));
  BOOST_TEST(history.rollback_count() == 2);
  BOOST_TEST(history.lr_scale(12) == 1);
  BOOST_TEST(history.lr_scale(14) == 0.25);
  BOOST_TEST(history.lr_scale(15) == 1);
  BOOST_TEST(history.lr_scale(26) == 1);
}

BOOST_AUTO_TEST_CASE(a_rollback_keeps_its_holes_and_goes_with_its_last_batch) {
  Exclusions history;
  history.add(rollback({10, 30}, 0.5, 10));
  history.add(IncludeLine{{20, 25}});
  history.add(rollback({15, 16}));
  BOOST_CHECK(history.ranges() == std::vector<BatchRange>({{10, 19}, {26, 30}}));
  BOOST_TEST((history.lr_scale(31) == 0.5 && !history.is_superseded(0)));
  history.add(IncludeLine{{0, max_batch}});
  BOOST_TEST((history.lr_scale(31) == 1 && history.is_taken_back(0)));
  BOOST_TEST((history.rollbacks().empty() && history.ranges().empty()));
  BOOST_TEST((history.was_included(30) && !history.was_included(31)));
}

BOOST_AUTO_TEST_CASE(the_length_of_a_range_costs_nothing) {
  Exclusions history;
  history.add(ExcludeLine{{5, max_batch}});
  history.add(rollback({2, max_batch}, 0.5, max_batch));
  BOOST_TEST(history.trained_before(max_batch) == 1);
  BOOST_TEST(history.trained_from(2) == max_batch + 1);
  BOOST_TEST(history.lr_scale(max_batch + 1) == 0.5);
  BOOST_CHECK(history.ranges() == std::vector<BatchRange>({{2, max_batch}}));
}

BOOST_AUTO_TEST_CASE(many_rollbacks_before_many_ranges) {
  constexpr std::int64_t count = 20'000;
  Exclusions history;
  for (std::int64_t i = 0; i < count; ++i) history.add(ExcludeLine{{9 + 2 * i, 9 + 2 * i}});
  for (std::int64_t i = 0; i < count; ++i) history.add(rollback({0, 1}));
  BOOST_TEST(std::ssize(history.ranges()) == count + 1);
  BOOST_TEST(history.rollbacks().size() == 1U);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
