#include <limits>
#include <set>

#include <boost/test/unit_test.hpp>

#include "decide/sample_limit.hpp"
#include "engine/support/toy_learner.hpp"
#include "spikeguard/detail/record.hpp"
#include "support/checks.hpp"
#include "support/scratch_folder.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(recovery)

using namespace test;
using Setup = ToyLearner::Setup;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Ending {
  std::vector<double> weights;
  double error = 0;
  std::vector<Verdict> verdicts;
  std::string told;
  std::size_t collectives = 0;
};

Ending train(const Setup& setup, int ranks) {
  Ending ending;
  const std::size_t count = run_ranks(ranks, [&](Communicator& communicator) {
    ToyLearner learner(communicator, setup);
    learner.go();
    if (communicator.rank() == 0)
      ending = {learner.weights, learner.error(), learner.verdicts, learner.told};
  });
  ending.collectives = count;
  return ending;
}

Exclusions record_of(const Setup& setup) {
  return read_exclusions(exclusion_path(setup.options.directory)).exclusions;
}

BOOST_AUTO_TEST_CASE(a_healthy_step_between_two_looks_takes_one_all_reduce) {
  Setup setup{.batches = 34};
  const std::size_t before = train(setup, 3).collectives;
  setup.batches = 44;
  // The toy's gradients take the other one.
  BOOST_TEST(train(setup, 3).collectives - before == 2U * 10);
}

BOOST_AUTO_TEST_CASE(any_mix_of_faults_and_kills_is_mended_and_repeated_by_its_record) {
  for (int seed = 0; seed < 24; ++seed) {
    BOOST_TEST_CONTEXT("seed " << seed) {
      std::mt19937 random(seed);
      const auto below = [&](std::int64_t end) {
        return static_cast<std::int64_t>(random() % end);
      };
      const ScratchFolder folder;
      const int ranks = 1 + static_cast<int>(below(4));
      Setup setup{.rows = 3 + below(7), .per_sample = below(2) == 0};
      setup.options.directory = folder.path() / "run";
      setup.settings.checkpoint_every = 10 * below(3);
      std::set<std::int64_t> broken;
      for (int i = 0; i < 4; ++i)
        broken.insert((2 + below(118)) * ranks * setup.rows + below(ranks * setup.rows));
      setup.spoil = [&](ToyLearner::Point& point, std::int64_t /*batch*/) {
        if (broken.contains(point.index)) point.y = point.index % 2 == 0 ? not_a_number : -1e6;
      };
      setup.rate = [from = 40 + below(40)](std::int64_t step) { return step < from ? 0.05 : 3.0; };
      setup.dies_after = below(150);
      train(setup, ranks);
      setup.dies_after = -1;
      const Ending first = train(setup, ranks);
      const Exclusions record = record_of(setup);
      BOOST_TEST(first.error < 0.3);
      BOOST_TEST(record.ranges().empty());
      BOOST_TEST(record.dropped_indices() == broken, boost::test_tools::per_element());

      setup.options.excluded = std::exchange(setup.options.directory, folder.path() / "again");
      BOOST_TEST(train(setup, ranks).weights == first.weights, boost::test_tools::per_element());
      BOOST_TEST(record_of(setup).lines().size() == record.lines().size());
    }
  }
}

BOOST_AUTO_TEST_CASE(a_return_in_place_reads_no_batch_twice_and_is_repeated_by_its_record) {
  for (int seed = 0; seed < 8; ++seed) {
    BOOST_TEST_CONTEXT("seed " << seed) {
      std::mt19937 random(seed);
      const ScratchFolder folder;
      const int ranks = 1 + static_cast<int>(random() % 3);
      Setup setup{.batches = 200, .in_place = true, .is_a_trainer = seed % 2 == 0};
      setup.options.directory = folder.path() / "run";
      const auto from = static_cast<std::int64_t>(40 + (random() % 40));
      setup.rate = [&](std::int64_t batch) { return batch < from ? 0.05 : 3.0; };
      setup.spoil = [&](ToyLearner::Point& point, std::int64_t batch) {
        if (batch == from - 2) point.y = not_a_number;
      };
      std::vector<Event> heard;
      setup.options.on_event = [&](const Event& event) { heard.push_back(event); };
      const Ending first = train(setup, ranks);
      const Exclusions record = record_of(setup);
      BOOST_TEST(first.error < 0.3);
      BOOST_TEST(std::ssize(first.verdicts) == setup.batches);
      BatchSet lost;
      for (const Verdict& each : first.verdicts) {
        if (each.rollback) lost.insert({each.rollback->to_batch, each.batch});
        if (!each.applied) lost.insert({each.batch, each.batch});
      }
      BOOST_TEST((record.ranges() == lost.ranges() && !record.contains(190)), first.told);
      BOOST_TEST((record.kept_of(from - 2) == Kept::nothing));
      const auto is_return = [](const Event& each) {
        return each.action == Action::rollback && each.cause == Cause::state;
      };
      BOOST_TEST(std::ranges::count_if(heard, is_return) == record.rollback_count());

      setup.options.excluded = std::exchange(setup.options.directory, folder.path() / "again");
      BOOST_TEST(train(setup, ranks).weights == first.weights, boost::test_tools::per_element());
      BOOST_TEST(record_of(setup).lines().size() == record.lines().size());
    }
  }
}

BOOST_AUTO_TEST_CASE(a_trainer_whose_data_gets_harder_goes_back_nowhere) {
  Setup setup{.batches = 200, .in_place = true, .is_a_trainer = true};
  setup.spoil = [](ToyLearner::Point& point, std::int64_t batch) {
    if (batch >= 90) point.y += point.index % 2 == 0 ? 0.5 : -0.5;
  };
  BOOST_TEST(std::ranges::all_of(train(setup, 2).verdicts, &Verdict::applied));
}

BOOST_AUTO_TEST_CASE(a_rank_that_stays_faulty_is_named_and_never_trained_on) {
  const ScratchFolder folder;
  Setup setup{
      .fault = [](std::int64_t batch, int rank) { return batch >= 70 && rank == 2 ? 1.5 : 0; }};
  setup.options.directory = folder.path();
  try {
    train(setup, 4);
    BOOST_FAIL("it went on");
  } catch (const TrainingSpikeException& raised) {
    BOOST_TEST((raised.verdict().cause == Cause::hardware));
    BOOST_TEST(std::string(raised.what()).find("on rank 2 (host ") != std::string::npos);
  }
  BOOST_TEST((record_of(setup).ranges() == std::vector<BatchRange>{{70, 89}}));
  BOOST_TEST(record_of(setup).dropped_indices().empty());
}

BOOST_AUTO_TEST_CASE(with_no_room_in_memory_a_return_goes_to_a_checkpoint) {
  const ScratchFolder folder;
  Setup setup{.settings = {.checkpoint_every = 10, .snapshot_memory = 1},
              .rate = [](std::int64_t step) { return step < 70 ? 0.05 : 3.0; }};
  setup.options.directory = folder.path();
  BOOST_TEST(train(setup, 2).error < 0.3);
  const Exclusions record = record_of(setup);
  BOOST_TEST(record.steering().at(0)->batch % 10 == 0);
  BOOST_TEST(record_of(setup).dropped_indices().empty());
}

BOOST_AUTO_TEST_CASE(small_weights_that_grow_fast_under_a_good_rate_keep_that_rate) {
  for (const double noise : {0, 90}) {
    const ScratchFolder folder;
    Setup setup{.rows = 64, .rate = [](auto) { return 0.2; }};
    setup.spoil = [&](ToyLearner::Point& point, auto) {
      point.y += noise * jitter(point.index, 2);
    };
    setup.options.directory = folder.path();
    const Ending ending = train(setup, 1);
    BOOST_TEST(ending.verdicts.back().lr_scale == 1);
    // Under noise, a loss that has converged looks like one that has stalled.
    BOOST_TEST(record_of(setup).rollback_count() == (noise > 0 ? 1 : 0));
  }
}

BOOST_AUTO_TEST_CASE(watch_changes_nothing_under_recover_either) {
  Setup setup{.rate = [](std::int64_t step) { return step < 100 ? 0.05 : 1.5; }};
  setup.options.watch = true;
  const Ending watched = train(setup, 2);
  setup.options = {.enabled = false};
  BOOST_TEST(watched.weights == train(setup, 2).weights, boost::test_tools::per_element());
  BOOST_TEST(watched.error > 10);
}

BOOST_AUTO_TEST_CASE(the_engine_alone_refuses_it) {
  SingleProcess alone;
  BOOST_TEST(throws_saying<InputError>("TorchGuard", [&] { Guard(alone, {.recover = true}); }));
}

BOOST_AUTO_TEST_CASE(the_limit_on_a_loss_widens_with_the_tail_and_not_with_one_outlier) {
  const auto limit_after = [](double exponent, double outlier) {
    SampleLimit limit;
    for (int i = 0; i < 5000; ++i)
      limit.learn(std::array{100 * std::pow(0.5 + (10 * jitter(i)), -exponent)});
    limit.learn(std::array{outlier});
    return limit.limit({});
  };
  BOOST_TEST(limit_after(0.1, 0) < 1e5);
  BOOST_TEST(limit_after(0.1, 2e4) < 2e5);
  // Of the next million such values, the largest is expected at 1e8.
  BOOST_TEST(limit_after(1, 0) > 1e8);
}

Exclusions from_lines(std::initializer_list<const char*> lines) {
  Exclusions record;
  for (const char* line : lines) record.add(line_from_json(parse_json(line, "a line")));
  return record;
}

BOOST_AUTO_TEST_CASE(a_return_supersedes_the_history_that_it_leaves) {
  const Exclusions record = from_lines(
      {R"({"type":"samples","batch":5,"samples":[{"index":7,"place":1,"of":4}],"kept":0.75})",
       R"({"type":"return","batch":40,"to_batch":16,"cap":0.5})",
       R"({"type":"cap","batch":60,"cap":1})", R"({"type":"skip","batch":61})",
       R"({"type":"exclude","first":62,"last":62})",
       R"({"type":"samples","batch":63,"samples":[{"index":9,"place":0,"of":4}],"kept":0.75})",
       R"({"type":"reached","batch":70})",
       R"({"type":"return","batch":80,"to_batch":48,"cap":0.25})"});
  BOOST_TEST((record.ranges() == std::vector<BatchRange>{{62, 62}}));
  BOOST_TEST(record.dropped_indices() == std::vector<std::int64_t>{7},
             boost::test_tools::per_element());
  BOOST_TEST(!record.cap_at(15));
  BOOST_TEST(record.cap_at(47).value_or(0) == 0.5);
  BOOST_TEST(record.cap_at(60).value_or(0) == 0.25);
  BOOST_TEST(record.covered_until() == 48);
}

BOOST_AUTO_TEST_CASE(a_guard_without_recover_refuses_a_cap_that_was_written_by_hand) {
  const ScratchFolder folder;
  put_file(folder.path() / exclusion_file_name, R"({"type":"header","version":3})"
                                                "\n"
                                                R"({"type":"cap","batch":0,"cap":0.1})"
                                                "\n");
  SingleProcess alone;
  BOOST_TEST(throws_saying<InputError>("option recover",
                                       [&] { Guard(alone, {.directory = folder.path()}); }));
}

BOOST_AUTO_TEST_CASE(a_bad_line_names_its_field) {
  for (const auto& [line, field] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"type":"return","batch":4,"to_batch":5})", "to_batch"},
           {R"({"type":"return","batch":4,"to_batch":0,"in_place":{"trained":[3]}})", "trained"},
           {R"({"type":"cap","batch":4,"cap":0})", "cap"},
           {R"({"type":"finding","batch":4,"cause":"weather"})", "not a cause"},
           {R"({"type":"samples","batch":4,"samples":[],"kept":1})", "samples"},
           {R"({"type":"samples","batch":4,"samples":[{"place":4,"of":4}],"kept":1})",
            "samples.of"},
           {R"({"type":"samples","batch":4,"samples":[{"rank":1,"place":0,"of":4}],"kept":1})",
            "samples.rank"},
           {R"({"type":"samples","batch":4,"samples":[{"place":0,"of":4}],"kept":0})", "kept"}}) {
    BOOST_TEST(throws_saying<InputError>(field, [&] { from_lines({line}); }));
  }
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
