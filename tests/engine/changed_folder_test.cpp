// What people and their editors do to a run's folder while the run is going.

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <string>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/logged_job.hpp"
#include "record/exclusion_file.hpp"
#include "record/metrics_file.hpp"
#include "storage/pinned_folder.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(changed_folders)

using namespace test;
namespace fs = std::filesystem;

class InFolder {
 public:
  explicit InFolder(const fs::path& folder) { fs::current_path(folder); }
  InFolder(const InFolder&) = delete;
  InFolder& operator=(const InFolder&) = delete;
  ~InFolder() {
    std::error_code ignored;
    fs::current_path(before_, ignored);
  }

 private:
  fs::path before_ = fs::current_path();
};

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

// A run that has skipped batch 2 and stands before batch 5, and will skip batch 7.
struct LiveRun {
  LiveRun() {
    job.emplace(run, real_files(), true);
    job->broken = {2, 7};
    job->train_to(5);
  }
  static void check_is_whole(const fs::path& place) {
    BOOST_TEST(batches_on_record(place) == "2 7");
    BOOST_TEST(logged_batches(place / "metrics.csv") == batches_before(10));
  }

  ScratchFolder folder;
  fs::path run = folder / "run";
  fs::path record = run / "excluded_batches.jsonl";
  fs::path metrics = run / "metrics.csv";
  std::optional<LoggedJob> job;
};

BOOST_AUTO_TEST_CASE(a_relative_folder_stays_the_same_when_the_working_folder_changes) {
  for (const char* name : {"run", "run/", "./a/../run", ".", "../start/run"}) {
    BOOST_TEST_INFO_SCOPE(name);
    const ScratchFolder folder;
    fs::create_directory(folder / "start");
    fs::create_directories(folder / "other/place");
    const InFolder at_start(folder / "start");
    LoggedJob job(name);
    const fs::path run = fs::canonical(name);
    fs::current_path(folder / "other/place");
    job.broken = {2, 7};
    job.train_to(10);
    GuardInternals::record(*job.guard).files().replace(fs::path(name) / "mine", "text");
    LiveRun::check_is_whole(run);
    BOOST_TEST(get_file(run / "mine") == "text");
    BOOST_TEST(fs::equivalent(GuardInternals::record(*job.guard).folder(), run));
    BOOST_TEST(fs::is_empty(folder / "other/place"));
  }
}

BOOST_AUTO_TEST_CASE(paths_outside_the_folder_are_left_as_they_are) {
  const ScratchFolder folder;
  PinnedFolder pinned(folder / "run", real_files());
  fs::create_directory(folder / "run2");
  fs::rename(folder / "run", folder / "moved");
  pinned.replace(folder / "run2/a", "outside");
  pinned.replace(folder / "run/a", "inside");
  BOOST_TEST(get_file(folder / "run2/a") == "outside");
  BOOST_TEST(get_file(folder / "moved/a") == "inside");
}

BOOST_FIXTURE_TEST_CASE(a_renamed_folder_is_followed_and_its_old_name_is_free, LiveRun) {
  fs::rename(run, folder / "moved");
  LoggedJob next(run);
  next.train_to(3);
  job->train_to(10);
  check_is_whole(folder / "moved");
  BOOST_TEST(job->says("the run's folder is now"));
  BOOST_TEST(!job->says("written again"));
  BOOST_TEST(throws_saying<InputError>("is locked", [&] { LoggedJob{folder / "moved"}; }));
  job.reset();
  BOOST_TEST(!fs::exists(folder / "moved/excluded_batches.jsonl.lock"));
  BOOST_TEST(logged_batches(metrics) == batches_before(3));
  BOOST_TEST(batches_on_record(run).empty());
}

// On a network file system, that is so after another host has renamed it.
BOOST_FIXTURE_TEST_CASE(a_folder_whose_new_name_cannot_be_looked_up_is_followed, LiveRun) {
  const InFolder at_start(folder.path());
  const std::string long_name(200, 'x');
  for (int depth = 0; depth < 25; ++depth) {
    fs::create_directory(long_name);
    fs::current_path(long_name);
  }
  fs::rename(run, "moved");
  job->train_to(10);
  BOOST_TEST(!fs::exists(run));
  fs::rename("moved", run);
  check_is_whole(run);
}

BOOST_FIXTURE_TEST_CASE(a_deleted_folder_is_made_again, LiveRun) {
  fs::remove_all(run);
  job->train_to(10);
  check_is_whole(run);
  BOOST_TEST(job->says("was deleted during the run"));
  BOOST_TEST(!fs::is_empty(run / "tensorboard"));
  BOOST_TEST(throws_saying<InputError>("is locked", [&] { LoggedJob{run}; }));
}

BOOST_FIXTURE_TEST_CASE(a_folder_that_is_put_back_from_a_copy_is_brought_up_to_date, LiveRun) {
  fs::copy(run, folder / "copy", fs::copy_options::recursive);
  job->train_to(9);
  fs::remove_all(run);
  fs::rename(folder / "copy", run);
  job->train_to(10);
  check_is_whole(run);
}

BOOST_FIXTURE_TEST_CASE(a_folder_that_is_deleted_after_the_last_batch_stays_deleted, LiveRun) {
  fs::remove_all(run);
  job.reset();
  BOOST_TEST(!fs::exists(run));
}

BOOST_FIXTURE_TEST_CASE(a_deleted_record_is_written_again_at_the_next_skip, LiveRun) {
  fs::remove(record);
  job->train_to(10);
  check_is_whole(run);
  BOOST_TEST(job->says("had lost 1 of the lines"));
}

BOOST_FIXTURE_TEST_CASE(the_record_is_secured_on_request_on_leaving_and_at_the_end, LiveRun) {
  const std::string whole = get_file(record);
  // The same size and the same file, so only its content tells.
  put_file(record, replaced(whole, "skip", "skio"));
  GuardInternals::record(*job->guard).secure();
  BOOST_TEST(get_file(record) == whole);
  fs::remove(record);
  job->guard->leave();
  BOOST_TEST(get_file(record) == whole);
  job.emplace(run);
  fs::remove(record);
  job.reset();
  BOOST_TEST(get_file(record) == whole);
}

BOOST_FIXTURE_TEST_CASE(a_record_that_cannot_be_repaired_is_an_error_but_not_on_leaving, LiveRun) {
  fs::remove(record);
  fs::create_directory(record);
  BOOST_TEST(throws_saying<Error>("Is a directory",
                                  [&] { GuardInternals::record(*job->guard).secure(); }));
  job->guard->leave();
  BOOST_TEST(job->says("could not be checked at the end"));
}

BOOST_FIXTURE_TEST_CASE(a_forked_child_that_ends_leaves_the_folder_alone, LiveRun) {
  fs::remove(record);
  const pid_t child = ::fork();
  if (child == 0) {
    job.reset();
    ::_exit(0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  BOOST_TEST(status == 0);
  BOOST_TEST(!fs::exists(record));
  BOOST_TEST(fs::exists(run / "excluded_batches.jsonl.lock"));
}

BOOST_FIXTURE_TEST_CASE(a_typo_in_the_record_is_set_aside_and_the_run_goes_on, LiveRun) {
  const std::string typo = get_file(record) + "{\"type\":\"exclude\",\"first\":40,last:50}\n";
  real_files().replace(record, typo);
  job->train_to(10);
  check_is_whole(run);
  BOOST_TEST(get_file(run / "earlier/excluded_batches-1.jsonl") == typo);
  BOOST_TEST(job->says("line 3"));
  BOOST_TEST(job->says("earlier/excluded_batches-1.jsonl"));
}

BOOST_FIXTURE_TEST_CASE(a_record_saved_from_a_stale_buffer_keeps_both_sides, LiveRun) {
  const std::string buffer = get_file(record) + "{\"type\":\"exclude\",\"first\":40,\"last\":50}\n";
  job->train_to(10);
  put_file(record, buffer);
  GuardInternals::record(*job->guard).secure();
  BOOST_TEST(batches_on_record(run) == "2 40 7");
  BOOST_TEST(get_file(record).starts_with(buffer));
  BOOST_TEST(!fs::exists(run / "earlier"));
}

BOOST_AUTO_TEST_CASE(a_lost_line_returns_to_its_place_above_the_rollback_that_superseded_it) {
  const ScratchFolder folder;
  const fs::path file = exclusion_path(folder.path());
  put_file(file, "{\"type\":\"header\",\"version\":1,\"seed\":7}\n");
  const std::string header = get_file(file);
  ExclusionFile writer(file, {});
  writer.append(std::array<ExclusionLine, 1>{SkipLine{.event = {.batch = 30}}});
  const std::size_t above = get_file(file).size();
  writer.append(std::array<ExclusionLine, 2>{RollbackLine{.rollback = {.excluded = {20, 25}}},
                                             IncludeLine{{21, 21}}});
  const std::string whole = get_file(file);
  put_file(file, header + whole.substr(above));
  writer.secure();
  BOOST_TEST(get_file(file) == whole);
  BOOST_TEST(!read_exclusions(file).exclusions.contains(30));
  fs::remove(file);
  writer.secure();
  BOOST_TEST(get_file(file) == whole);
}

BOOST_AUTO_TEST_CASE(no_fault_in_a_repair_loses_the_edited_file_or_a_line) {
  const auto scenario = [](const ScratchFolder& folder, FaultyFiles& files, Fault fault) {
    const fs::path file = exclusion_path(folder.path());
    const std::string whole =
        "{\"type\":\"header\",\"version\":1}\n"
        "{\"type\":\"exclude\",\"first\":1,\"last\":2}\n";
    put_file(file, whole);
    std::optional<ExclusionFile> writer;
    try {
      writer.emplace(file, DataOrder{}, files);
      files.replace(file, whole + "typo\n");
    } catch (const Error&) {
      return;
    }
    try {
      writer->secure();
    } catch (const Error&) {
      if (!is_crash(fault)) writer->secure();
    }
    if (files.failed() && is_crash(fault) && get_file(file) == whole + "typo\n") return;
    BOOST_TEST(get_file(file) == whole);
    BOOST_TEST(get_file(folder / "earlier/excluded_batches-1.jsonl") == whole + "typo\n");
  };
  BOOST_TEST(at_every_file_operation(scenario) > 40);
}

BOOST_AUTO_TEST_CASE(a_log_that_an_editor_saves_loses_no_row) {
  for (const bool in_place : {false, true}) {
    for (const bool as_windows : {false, true}) {
      BOOST_TEST_INFO_SCOPE("in place " << in_place << ", as on Windows " << as_windows);
      LiveRun live;
      std::string buffer = as_windows ? "\xef\xbb\xbf" : "";
      for (const char each : get_file(live.metrics) + "# a note\n") {
        buffer += each == '\n' && as_windows ? std::string("\r\n") : std::string{each};
      }
      live.job->log.add("later_column", 1);
      live.job->train_to(8);
      const std::string before = get_file(live.metrics);
      if (in_place) {
        put_file(live.metrics, buffer);
      } else {
        real_files().replace(live.metrics, buffer);
      }
      live.job->train_to(10);
      BOOST_TEST(logged_batches(live.metrics) == "0 1 2 3 4 # a note 5 6 7 8 9");
      BOOST_TEST(replaced(get_file(live.metrics), "# a note\n", "").starts_with(before));
      BOOST_TEST(live.job->says("3 of its rows are written again"));
      BOOST_TEST(!fs::exists(live.run / "earlier"));
    }
  }
}

// A network file system may show the save only after more rows were appended.
BOOST_FIXTURE_TEST_CASE(rows_that_followed_a_stale_save_are_not_doubled, LiveRun) {
  const std::string buffer = get_file(metrics);
  job->log.add("later_column", 1);
  job->train_to(9);
  const std::string before = get_file(metrics);
  put_file(metrics, buffer + before.substr(before.find("\n8,") + 1));
  job->train_to(10);
  check_is_whole(run);
  BOOST_TEST(get_file(metrics).starts_with(before));
}

BOOST_FIXTURE_TEST_CASE(a_save_after_the_last_row_is_repaired_at_the_end, LiveRun) {
  const std::string buffer = get_file(metrics);
  job->train_to(10);
  put_file(metrics, buffer);
  job.reset();
  check_is_whole(run);
}

BOOST_FIXTURE_TEST_CASE(a_stale_buffer_does_not_bring_an_abandoned_history_back, LiveRun) {
  const std::string state = job->guard->save();
  job->train_to(7);
  const std::string buffer = get_file(metrics);
  job->jump_to(state);
  job->level = 2.01;
  job->train_to(9);
  const std::string before = get_file(metrics);
  put_file(metrics, buffer);
  job->train_to(10);
  BOOST_TEST(get_file(metrics).starts_with(before));
  BOOST_TEST(get_file(run / "earlier/metrics-1.csv") == buffer);
}

BOOST_FIXTURE_TEST_CASE(a_save_just_before_a_jump_back_loses_no_row, LiveRun) {
  const std::string buffer = get_file(metrics);
  job->train_to(8);
  const std::string state = job->guard->save();
  job->train_to(9);
  put_file(metrics, buffer);
  job->jump_to(state);
  job->train_to(10);
  check_is_whole(run);
}

BOOST_AUTO_TEST_CASE(a_log_saved_with_other_columns_is_set_aside) {
  for (const char* header : {"batch,step,mine,", "batch;step;"}) {
    LiveRun live;
    const std::string edited = replaced(get_file(live.metrics), "batch,step,", header);
    real_files().replace(live.metrics, edited);
    live.job->train_to(10);
    LiveRun::check_is_whole(live.run);
    BOOST_TEST(get_file(live.run / "earlier/metrics-1.csv") == edited);
  }
}

BOOST_FIXTURE_TEST_CASE(another_programs_log_is_left_alone_until_it_is_moved_away, LiveRun) {
  put_file(metrics, "epoch,loss\n");
  job->train_to(10);
  BOOST_TEST(get_file(metrics) == "epoch,loss\n");
  BOOST_TEST(job->says("Move it away"));
  fs::remove(metrics);
  job->log.catch_up();
  check_is_whole(run);
}

BOOST_FIXTURE_TEST_CASE(deleted_event_files_are_begun_again_at_a_checkpoint, LiveRun) {
  fs::remove_all(run / "tensorboard");
  job->log.sync();
  BOOST_TEST(real_files().list(run / "tensorboard").size() == 1U);
}

BOOST_AUTO_TEST_CASE(rows_beyond_the_memory_are_taken_from_the_saved_file) {
  const ScratchFolder folder;
  const fs::path file = folder / "metrics.csv";
  std::string told;
  MetricsFile log(file, real_files(), [&](std::string_view text) { told = text; }, 600);
  log.open_at(0);
  std::string buffer;
  for (std::int64_t batch = 0; batch < 20; ++batch) {
    if (batch == 17) buffer = get_file(file);
    log.write({batch, batch + 1, {{"loss", 2}}});
  }
  const std::string whole = get_file(file);
  put_file(file, buffer);
  log.open_at(20);
  BOOST_TEST(get_file(file) == whole);
  fs::remove(file);
  log.open_at(20);
  BOOST_TEST(logged_batches(file) == "16 17 18 19");
  BOOST_TEST(told.ends_with("those before batch 16 cannot be"));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
