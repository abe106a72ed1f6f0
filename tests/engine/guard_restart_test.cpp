#include <limits>
#include <random>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/policy_trials.hpp"
#include "record/exclusion_file.hpp"

BOOST_AUTO_TEST_SUITE(guard_restart)

using namespace spikeguard;
using namespace spikeguard::test;

std::string record_of(const ToyRun& run) {
  return get_file(run.options.directory / exclusion_file_name);
}

void append_line(const ToyRun& run, const std::string& line) {
  put_file(run.options.directory / exclusion_file_name, record_of(run) + line + "\n");
}

int below(int bound, std::mt19937& random) { return static_cast<int>(random() % bound); }

// Spikes and NaNs on single ranks, an update that spoils the model, and a change of data.
auto random_trouble(unsigned seed) {
  std::mt19937 random(seed);
  std::map<std::pair<std::int64_t, int>, double> faults;
  for (int i = 0; i < 6; ++i) {
    const std::int64_t batch = 10 + below(90, random);
    faults[{batch, below(2, random)}] = i % 2 == 0 ? not_a_number : 5;
  }
  const std::int64_t spoils = 30 + below(30, random);
  const std::int64_t changes = 60 + below(60, random);
  return [=](std::int64_t batch, int rank, const Trained& model) {
    const auto fault = faults.find({batch, rank});
    return (fault == faults.end() ? 0 : fault->second) + (has_trained(model, spoils) ? 4 : 0) +
           (batch >= changes ? 2 : 0);
  };
}

// A run that dies at these batches, and one from scratch with the record, must end as an unbroken
// one does. Returns what that one trained on.
Trained check_restarts(const std::function<ToyRun(const std::string&)>& make,
                       const Batches& deaths) {
  ToyRun unbroken = make("unbroken");
  unbroken.run();
  ToyRun broken = make("broken");
  for (const std::int64_t batch : deaths) {
    broken.dies_at = batch;
    broken.run();
  }
  broken.run();
  ToyRun repeated = make("repeated");
  repeated.options.excluded = unbroken.options.directory;
  repeated.run();
  for (const ToyRun* run : {&broken, &repeated}) {
    BOOST_TEST(run->trained == unbroken.trained);
    BOOST_TEST(run->final_state == unbroken.final_state);
    BOOST_TEST(record_of(*run) == record_of(unbroken));
  }
  return unbroken.trained;
}

BOOST_AUTO_TEST_CASE(any_restart_ends_as_the_unbroken_run_and_adds_nothing) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    const ScratchFolder folder;
    FaultyFiles fast_disk;
    const auto make = [&](const std::string& name) {
      return ToyRun{.options = {.directory = folder / name, .rollback = {.lr_scale = 0.5}},
                    .trouble = random_trouble(seed),
                    .files = &fast_disk};
    };
    std::mt19937 random(seed);
    Batches deaths;
    for (std::int64_t batch = 0; batch < 100; batch += 1 + below(20, random))
      deaths.push_back(batch);
    BOOST_TEST(check_restarts(make, deaths).back() > 105);
  }
}

BOOST_AUTO_TEST_CASE(a_restart_takes_the_same_decisions_whatever_the_run_has_met) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    std::mt19937 random(seed);
    const auto among = [&](int low, int high) {
      return low + static_cast<int>(random() % (high - low));
    };
    const std::int64_t shard = among(5, 250);
    const std::int64_t spoils = among(30, 250);
    const std::size_t switched_on = among(30, 250);
    const double share = among(0, 12) / 100.0;
    const auto trouble = [=](std::int64_t batch, int rank, const Trained& model) {
      return (chance(batch, rank) < share ? 3 : 0) +
             (batch >= shard && batch < shard + 6 ? 1e5 : 0) +
             (has_trained(model, spoils) ? 60 : 0) + (model.size() >= switched_on ? 2 : 0) +
             (static_cast<double>(model.size()) / 400);
    };
    const ScratchFolder folder;
    FaultyFiles fast_disk;
    const auto make = [&](const std::string& name) {
      return ToyRun{.options = {.directory = folder / name},
                    .steps = 300,
                    .checkpoint_every = 25,
                    .trouble = trouble,
                    .files = &fast_disk};
    };
    Batches deaths;
    for (std::int64_t batch = 0; batch < 300; batch += among(1, 60)) deaths.push_back(batch);
    check_restarts(make, deaths);
  }
}

BOOST_AUTO_TEST_CASE(a_fault_at_any_file_operation_ends_all_ranks_and_loses_nothing) {
  const auto make = [](const ScratchFolder& folder, Files& files) {
    return ToyRun{.options = {.directory = folder / "run", .rollback = {.lookback = 2}},
                  .steps = 24,
                  .checkpoint_every = 8,
                  .trouble =
                      [](std::int64_t batch, int rank, const Trained& model) {
                        if (batch == 5 && rank == 1) return not_a_number;
                        return has_trained(model, 19) ? 40.0 : 0.0;
                      },
                  .files = &files};
  };
  const ScratchFolder reference_folder;
  ToyRun reference = make(reference_folder, real_files());
  reference.run();
  BOOST_TEST_REQUIRE(says(reference, "rollback, attempt 1"));

  const int operations =
      at_every_file_operation([&](const ScratchFolder& folder, FaultyFiles& files, Fault) {
        try {
          make(folder, files).run();
        } catch (const Error&) {
          BOOST_TEST(files.failed());
        }
        FaultyFiles healthy;
        ToyRun restarted = make(folder, healthy);
        restarted.run();
        BOOST_TEST(restarted.trained == reference.trained);
        BOOST_TEST(record_of(restarted) == record_of(reference));
      });
  BOOST_TEST(operations > 30);
}

BOOST_AUTO_TEST_CASE(batches_excluded_by_hand_are_left_out_from_any_restart) {
  for (const std::int64_t restart : {4, 8, 12}) {
    const ScratchFolder folder;
    ToyRun run{.options = {.directory = folder.path()}, .steps = 12, .checkpoint_every = 1};
    run.dies_at = 0;
    run.run();
    append_line(run, R"({"type": "exclude", "first": 3, "last": 5})");
    append_line(run, R"({"type": "exclude", "first": 12, "last": 12})");
    run.dies_at = restart;
    run.run();
    run.run();
    BOOST_TEST(run.trained == (Trained{0, 1, 2, 6, 7, 8, 9, 10, 11, 13, 14, 15}));
  }
}

BOOST_AUTO_TEST_CASE(a_checkpoint_that_trained_on_a_batch_excluded_later_is_passed_over) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .steps = 45};
  run.run();
  append_line(run, R"({"type": "exclude", "first": 33, "last": 33})");
  run.run();
  BOOST_TEST((says(run, "resuming at step 30") && !has_trained(run.trained, 33)));
  append_line(run, R"({"type": "exclude", "first": 1, "last": 1})");
  run.run();
  BOOST_TEST((says(run, "no checkpoint fits") && !has_trained(run.trained, 1)));
}

ExtendedRecord include_in(const ToyRun& run, BatchRange range) {
  return include_by_hand(run.options.directory, {range}, "", [](const std::string&) {});
}

ExtendedRecord exclude_in(const ToyRun& run, BatchRange range) {
  return exclude_by_hand(run.options.directory, {{range}}, [](const std::string&) {});
}

BOOST_AUTO_TEST_CASE(a_checkpoint_that_left_out_an_included_batch_is_passed_over) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .steps = 45};
  exclude_in(run, {33, 35});
  run.run();
  const Setback setback = include_in(run, {35, 99}).setback.value();
  BOOST_CHECK(setback.newest == 43 && setback.start == 30 && setback.start_if_reversed == 43);
  run.run();
  BOOST_TEST(says(run, "it has left out batch 35, which was included later"));
  BOOST_TEST((says(run, "resuming at step 30") && has_trained(run.trained, 35)));

  // A line that is only deleted does not send the run back.
  put_file(exclusion_path(folder.path()), R"({"type":"header","version":1})");
  run.run();
  BOOST_TEST((says(run, "resuming at step 40") && !has_trained(run.trained, 33)));
}

BOOST_AUTO_TEST_CASE(excluding_a_rollbacks_batches_again_does_not_bring_back_its_cut) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path(), .rollback = {.lr_scale = 0.5}}, .steps = 55};
  run.trouble = [](std::int64_t, int, const Trained& model) {
    return has_trained(model, 50) ? 3 : 0;
  };
  run.run();
  BOOST_TEST(run.lr_scales[55] == 0.5);
  const Setback setback = include_in(run, {0, 99}).setback.value();
  BOOST_CHECK(setback.start == 40 && setback.start_if_reversed == 40);
  exclude_in(run, {43, 54});
  run.run();
  BOOST_TEST(says(run, "the rollback of batches 43-54, which was taken back"));
  BOOST_TEST(run.lr_scales[55] == 1);
}

BOOST_AUTO_TEST_CASE(after_any_include_a_restart_ends_as_a_run_from_scratch) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    const ScratchFolder folder;
    FaultyFiles fast_disk;
    ToyRun run{.options = {.directory = folder / "run", .rollback = {.lr_scale = 0.5}},
               .trouble = random_trouble(seed),
               .files = &fast_disk};
    ToyRun scratch = run;
    run.run();
    const std::int64_t first = 25 + 5 * std::int64_t{seed};
    const ExtendedRecord done = include_in(run, {first, first + 30});
    run.reports.clear();
    run.run();
    if (done.setback) {
      const auto start = done.setback->start;
      BOOST_TEST(says(run, start ? ", batch " + std::to_string(*start) : "no checkpoint fits"));
    }
    scratch.options.directory = folder / "scratch";
    scratch.options.excluded = folder / "run";
    scratch.run();
    BOOST_TEST(scratch.trained == run.trained);
    BOOST_TEST(scratch.final_state == run.final_state);
    BOOST_TEST(record_of(scratch) == record_of(run));
  }
}

BOOST_AUTO_TEST_CASE(lines_that_are_taken_over_keep_their_meaning_and_come_once) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    FaultyFiles fast_disk;
    // So few batches that both files often have the same line.
    const auto write_lines = [&](const std::string& name) {
      const std::filesystem::path file = folder.path() / name / exclusion_file_name;
      std::vector<ExclusionLine> lines;
      for (int i = 0; i < 5; ++i) {
        const BatchRange range{below(2, random), 1 + below(2, random)};
        lines.push_back(below(2, random) == 0 ? ExclusionLine(ExcludeLine{range})
                                              : IncludeLine{range});
      }
      ExclusionFile(file, {}, fast_disk).append(lines);
      return read_exclusions(file).exclusions;
    };
    const Exclusions given = write_lines("given");
    const Exclusions own = write_lines("own");
    ToyRun run{.options = {.directory = folder / "own", .excluded = folder / "given"},
               .ranks = 1,
               .steps = 4,
               .checkpoint_every = 0,
               .files = &fast_disk};
    run.run();
    for (const std::int64_t batch : {0, 1, 2}) {
      if (given.contains(batch) && own.contains(batch))
        BOOST_TEST(!has_trained(run.trained, batch));
      if (given.was_included(batch) && own.was_included(batch)) {
        BOOST_TEST(has_trained(run.trained, batch));
      }
    }
    include_in(run, {0, 2});
    const std::string record = record_of(run);
    run.run();
    BOOST_TEST(run.trained == (Trained{0, 1, 2, 3}));
    BOOST_TEST(record_of(run) == record);
  }
}

BOOST_AUTO_TEST_CASE(a_second_run_adds_to_the_file_under_its_new_options) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .steps = 45};
  run.trouble = [](std::int64_t batch, int, const Trained&) {
    return batch == 25 || batch == 43 || batch == 70 ? 3 : 0;
  };
  run.dies_at = 42;
  run.run();
  run.run();
  BOOST_TEST((!has_trained(run.trained, 25) && !has_trained(run.trained, 43)));
  run.steps = 80;
  run.options.loss.detector.threshold = 1000;
  run.run();
  BOOST_TEST((!has_trained(run.trained, 43) && has_trained(run.trained, 70)));
}

BOOST_AUTO_TEST_CASE(another_rank_count_warms_up_and_another_order_is_refused) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path(), .data_order = {1, 32}}, .ranks = 4};
  run.dies_at = 55;
  run.run();
  run.ranks = 2;
  run.run();
  BOOST_TEST((says(run, "saved on 4 ranks") && run.trained.back() == 99));
  run.options.data_order = {2, 32};
  BOOST_TEST(throws_saying<InputError>("seed", [&] { run.run(); }));
  run.options.data_order = {1, 64};
  BOOST_TEST(throws_saying<InputError>("global_batch_size", [&] { run.run(); }));
}

BOOST_AUTO_TEST_CASE(a_line_that_returns_after_a_rollback_is_kept_twice) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .dies_at = 0};
  run.run();
  const std::string skip = R"({"type":"skip","batch":30,"reason":"non_finite","signal":"loss"})";
  append_line(run, skip);
  append_line(run, R"({"type":"rollback","first":20,"last":22,"to_batch":0,"attempt":1,)"
                   R"("batch":22,"reason":"spike","signal":"loss"})");
  append_line(run, skip);
  run.run();
  BOOST_TEST(!has_trained(run.trained, 30));
}

BOOST_AUTO_TEST_CASE(a_flipped_byte_costs_one_checkpoint_and_old_ones_are_pruned) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .steps = 95};
  run.run();
  const CheckpointFolder checkpoints(folder / "checkpoints");
  BOOST_TEST(checkpoints.batches() == (Trained{60, 70, 80, 90}));
  std::string bytes = get_file(checkpoints.path(90));
  bytes[bytes.size() / 2] ^= 1;
  put_file(checkpoints.path(90), bytes);
  run.run();
  BOOST_TEST((says(run, "resuming at step 80") && run.trained.size() == 95));
}

BOOST_AUTO_TEST_SUITE_END()
