// What a restart keeps of the log that it cuts back.

#include <random>
#include <string>
#include <tuple>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/logged_job.hpp"
#include "spikeguard/detail/run_folder.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(earlier_logs)

using namespace test;

struct Restarted {
  // Returns what the user was told.
  std::string train_from_scratch(std::int64_t end, double level = 2) {
    LoggedJob job(folder.path(), fast_disk);
    job.broken = {3};
    job.level = level;
    job.train_to(end);
    return job.told;
  }
  // Trains to batch 10, and returns the guard's state at batch 5.
  std::string train_past_a_checkpoint() {
    LoggedJob job(folder.path(), fast_disk);
    job.broken = {7};
    job.train_to(5);
    std::string state = job.guard->save();
    job.train_to(10);
    return state;
  }
  std::size_t copies() const { return real_files().list(folder / "earlier").size(); }
  std::string log() const { return get_file(folder / "metrics.csv"); }

  ScratchFolder folder;
  FaultyFiles fast_disk;
};

BOOST_FIXTURE_TEST_CASE(a_start_at_batch_0_keeps_the_old_log, Restarted) {
  train_from_scratch(10);
  BOOST_TEST(copies() == 0U);
  const std::string first = log();
  BOOST_TEST(train_from_scratch(6, 3).find("earlier/metrics-1.csv") != std::string::npos);
  const std::string second = log();
  LoggedJob opened_early(folder.path());
  opened_early.log.open();
  BOOST_TEST(get_file(folder / "earlier/metrics-1.csv") == first);
  BOOST_TEST(get_file(folder / "earlier/metrics-2.csv") == second);
  BOOST_TEST(logged_batches(folder / "metrics.csv").empty());
}

BOOST_FIXTURE_TEST_CASE(restarts_that_repeat_themselves_do_not_pile_up_copies, Restarted) {
  train_from_scratch(10);
  const std::string first = log();
  for (int start = 0; start < 30; ++start) train_from_scratch(1 + (start % 10));
  BOOST_TEST(copies() == 1U);
  for (int end = 11; end <= 30; ++end) train_from_scratch(end);
  // Only the first has the values of the batch that was skipped.
  BOOST_TEST(copies() == 2U);
  BOOST_TEST(get_file(folder / "earlier/metrics-1.csv") == first);
  BOOST_TEST(logged_batches(folder / "earlier/metrics-2.csv") == batches_before(29));
}

BOOST_FIXTURE_TEST_CASE(a_note_in_a_log_is_something_new, Restarted) {
  for (int start = 0; start < 2; ++start) train_from_scratch(5);
  const std::string noted = log() + "# the good one\n";
  put_file(folder / "metrics.csv", noted);
  train_from_scratch(5);
  BOOST_TEST(get_file(folder / "earlier/metrics-2.csv") == noted);
}

BOOST_FIXTURE_TEST_CASE(a_resume_keeps_a_copy_only_if_asked, Restarted) {
  const std::string state = train_past_a_checkpoint();
  for (const bool asked : {false, true}) {
    const std::string before = log();
    LoggedJob job(folder.path());
    job.jump_to(state);
    if (asked) job.log.keep_earlier_rows();
    job.train_to(9);
    BOOST_TEST(logged_batches(folder / "metrics.csv") == batches_before(9));
    BOOST_TEST(copies() == (asked ? 1U : 0U));
    if (asked) BOOST_TEST(get_file(folder / "earlier/metrics-1.csv") == before);
  }
}

BOOST_FIXTURE_TEST_CASE(a_rollback_to_batch_0_keeps_its_rows_and_no_copy_of_the_log, Restarted) {
  const std::string state = train_past_a_checkpoint();
  LoggedJob job(folder.path());
  const std::string at_start = job.guard->save();
  job.jump_to(state);
  for (int rollback = 0; rollback < 2; ++rollback) {
    job.guard->load(at_start);
    job.log.cut_back();
    job.train_to(4);
  }
  BOOST_TEST(logged_batches(folder / "metrics.csv") == batches_before(4));
  BOOST_TEST(!std::filesystem::exists(folder / "earlier/metrics-1.csv"));
  BOOST_TEST(logged_batches(folder / abandoned_rows_file(job.guard->rollbacks())) ==
             batches_before(4));
}

BOOST_AUTO_TEST_CASE(abandoned_rows_are_kept_whole_or_their_loss_is_told_and_the_run_goes_on) {
  for (const Fault fault : {Fault::error, Fault::full_disk}) {
    for (int operation = 0;; ++operation) {
      const ScratchFolder folder;
      FaultyFiles files;
      LoggedJob job(folder.path(), files);
      job.train_to(3);
      const std::string state = job.guard->save();
      job.train_to(6);
      job.guard->load(state);
      files.fail(fault, operation);
      job.log.cut_back();
      const bool has_failed = files.failed();
      files.fail(fault, -1);
      job.train_to(8);
      BOOST_TEST(logged_batches(folder / "metrics.csv") == batches_before(8));
      const auto kept = folder / abandoned_rows_file(job.guard->rollbacks());
      if (std::filesystem::exists(kept)) {
        BOOST_TEST(logged_batches(kept) == "3 4 5");
        BOOST_TEST(parse_metrics(get_file(kept), kept).lines.front().has_version);
      } else {
        BOOST_TEST(job.says("will lack the batches that were abandoned"));
      }
      if (!has_failed) break;
    }
  }
}

BOOST_AUTO_TEST_CASE(the_events_of_a_row_are_read_back_as_they_were_written) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    Verdict verdict{.dropped_samples = static_cast<std::int64_t>(random() % 3)};
    for (auto count = random() % 4; count > 0; --count) {
      const bool is_transient = random() % 4 == 0;
      verdict.events.push_back({.kind = static_cast<EventKind>(random() % 4),
                                .signal = random() % 2 == 0 ? "loss" : "my signal: z",
                                .action = static_cast<Action>(is_transient ? 0 : random() % 6),
                                .transient = is_transient});
    }
    const bool is_announced = random() % 2 == 0;
    const ShortEvents read = parse_short_events(events_in_short(verdict, is_announced));
    const auto words = [](const Event& each) {
      return std::tuple(each.signal, each.kind, each.action, each.transient);
    };
    BOOST_TEST(std::ranges::equal(read.events, verdict.events, {}, words, words));
    BOOST_TEST(read.is_announced == is_announced);
  }
}

BOOST_AUTO_TEST_CASE(no_fault_loses_the_old_log) {
  const std::string old_log = "batch,step,loss,events,spikeguard_format\n0,1,9,,1\n1,2,8,,\n";
  at_every_file_operation([&](const ScratchFolder& folder, FaultyFiles& files, Fault) {
    put_file(folder / "metrics.csv", old_log);
    try {
      LoggedJob(folder.path(), files).train_to(2);
    } catch (const Error&) {
      BOOST_TEST(files.failed());
    }
    FaultyFiles restarted;
    LoggedJob(folder.path(), restarted).train_to(1);
    BOOST_TEST(get_file(folder / "earlier/metrics-1.csv") == old_log);
  });
}

BOOST_FIXTURE_TEST_CASE(the_row_of_a_skip_on_record_says_why, Restarted) {
  const std::string state = train_past_a_checkpoint();
  const auto record = folder / "excluded_batches.jsonl";
  put_file(record, get_file(record) + "{\"type\":\"skip\",\"batch\":8}\n" +
                       "{\"type\":\"exclude\",\"first\":9,\"last\":9}\n");
  LoggedJob job(folder.path());
  job.jump_to(state);
  job.train_to(10);
  std::string rows = log().substr(log().find("\n7,"));
  std::erase(rows, ',');
  BOOST_TEST(rows == "\n7nanexcluded: loss non_finite\n8excluded\n9excluded\n");
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
