#include "experiment/sample_search.hpp"

#include <algorithm>
#include <array>
#include <numeric>

namespace spikeguard {
namespace {

using detail::Held;
using detail::Part;

// So many broken samples in a row, with no sound one before them, stand for all.
constexpr std::size_t most_in_a_row = 8;

// One rank's way down its micro-batches, depth first.
class Halving {
 public:
  Halving(const SearchRequest& request, int rank) : rank_(rank) {
    for (const auto& [micro_batch, size] : request.micro_batches) {
      is_stuck_ = is_stuck_ || size == 0;
      waiting_.push_back({micro_batch, 0, size, size});
    }
  }

  // The whole micro-batches are known to hold the trouble.
  void skip_the_wholes() {
    for (const Range& whole : std::exchange(waiting_, {})) {
      if (whole.count == 1) waiting_.push_back(whole);
      if (whole.count > 1) split(whole);
    }
  }

  // How much of its micro-batch the next part is; 0 if there is none.
  double next_share() const {
    if (waiting_.empty() || is_stuck_ || all_fail()) return 0;
    return static_cast<double>(waiting_.back().count) / static_cast<double>(waiting_.back().of);
  }

  Part next_part() const {
    const Range& range = waiting_.back();
    if (range.count == range.of) return {.micro_batch = range.micro_batch};
    std::vector<std::int64_t> places(range.count);
    std::iota(places.begin(), places.end(), range.first);
    return part_of(range.micro_batch, std::move(places));
  }

  void answer(std::optional<bool> shows) {
    const Range range = waiting_.back();
    waiting_.pop_back();
    is_stuck_ = is_stuck_ || !shows;
    has_met_a_sound_one_ = has_met_a_sound_one_ || shows == false;
    if (shows != true) return;
    if (range.count > 1) return split(range);
    broken_.push_back({.rank = rank_,
                       .micro_batch = static_cast<std::int64_t>(range.micro_batch),
                       .place = range.first,
                       .of = range.of});
  }

  bool has_ended() const { return waiting_.empty() && !is_stuck_; }
  bool all_fail() const {
    if (has_met_a_sound_one_ || broken_.empty()) return false;
    return waiting_.empty() || broken_.size() >= most_in_a_row;
  }
  const std::vector<DroppedSample>& broken() const { return broken_; }

 private:
  struct Range {
    std::size_t micro_batch = 0;
    std::int64_t first = 0;
    std::int64_t count = 0;
    std::int64_t of = 0;
  };

  void split(const Range& range) {
    const std::int64_t half = range.count / 2;
    waiting_.push_back({range.micro_batch, range.first + half, range.count - half, range.of});
    waiting_.push_back({range.micro_batch, range.first, half, range.of});
  }

  int rank_;
  std::vector<Range> waiting_;
  std::vector<DroppedSample> broken_;
  bool has_met_a_sound_one_ = false;
  bool is_stuck_ = false;
};

// Rank 0 alone runs its troubled micro-batch. Does just that rank show the trouble?
bool trouble_spreads(Trials& trials, const SearchRequest& request) {
  const bool is_first = trials.rank() == 0;
  const Part part = is_first ? Part{.micro_batch = request.micro_batches.back().first}
                             : Part{.held = Held::known};
  return !trials.ranks_where(request.test(part, 1) != is_first).empty();
}

}  // namespace

SearchResult search_samples(Trials& trials, const SearchRequest& request) {
  const bool all_have_it =
      trials.ranks() > 1 &&
      std::ssize(trials.ranks_where(!request.micro_batches.empty())) == trials.ranks();
  if (all_have_it && !request.has_known) return {};
  const bool takes_turns = all_have_it && trouble_spreads(trials, request);

  Halving halving(request, trials.rank());
  if (!takes_turns) halving.skip_the_wholes();
  const Part idle{.held = request.has_known ? Held::known : Held::in_hand};
  while (true) {
    const auto shares = trials.share(std::array{halving.next_share()});
    const auto first = std::ranges::find_if(shares, [](const auto& each) { return each[0] > 0; });
    if (first == shares.end()) break;
    if (trials.spent() > request.most_spent) return {};
    const bool is_my_turn =
        takes_turns ? first - shares.begin() == trials.rank() : halving.next_share() > 0;
    std::optional<bool> shows = request.test(is_my_turn ? halving.next_part() : idle,
                                             (takes_turns ? *first : std::ranges::max(shares))[0]);
    // A NaN may land in another rank's shard of the gradients.
    if (takes_turns && !trials.ranks_where(shows == true).empty() && shows) shows = true;
    if (is_my_turn) halving.answer(shows);
  }
  const auto on_any_rank = [&](bool holds) { return !trials.ranks_where(holds).empty(); };
  return {
      .is_complete = !on_any_rank(!halving.has_ended()) && on_any_rank(!halving.broken().empty()),
      .all_fail = on_any_rank(halving.all_fail()),
      .broken = halving.broken()};
}

}  // namespace spikeguard
