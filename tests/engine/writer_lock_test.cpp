#include "storage/writer_lock.hpp"

#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/logged_job.hpp"
#include "record/exclusion_file.hpp"
#include "support/thread_job.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(writer_locks)

using namespace test;
namespace fs = std::filesystem;

struct LockedFolder {
  bool keeps_writers_out() const {
    const auto ignore = [](const std::string&) {};
    const std::vector<ExcludeLine> lines{{{90, 91}}};
    return throws_saying<InputError>("is locked", [&] { LoggedJob{folder.path()}; }) &&
           throws_saying<InputError>("is locked",
                                     [&] { exclude_by_hand(folder.path(), lines, ignore); }) &&
           throws_saying<InputError>("is locked",
                                     [&] { include_by_hand(folder.path(), {{0, 9}}, "", ignore); });
  }

  ScratchFolder folder;
  fs::path record = folder / "excluded_batches.jsonl";
  fs::path lock = folder / "excluded_batches.jsonl.lock";
};

BOOST_FIXTURE_TEST_CASE(an_editors_save_lets_no_second_writer_in, LockedFolder) {
  {
    const LoggedJob job(folder.path());
    real_files().replace(record, get_file(record));
    BOOST_TEST(keeps_writers_out());
    fs::remove(record);
    BOOST_TEST(keeps_writers_out());
  }
  BOOST_TEST(!fs::exists(lock));
}

BOOST_FIXTURE_TEST_CASE(a_lock_file_that_a_killed_run_left_keeps_nobody_out, LockedFolder) {
  for (const char* left : {"", "process 1 on another-host, since 1\n"}) {
    put_file(lock, left);
    const LoggedJob job(folder.path());
    BOOST_TEST(job.told.empty());
    BOOST_TEST(keeps_writers_out());
  }
}

BOOST_FIXTURE_TEST_CASE(a_deleted_lock_file_is_made_again, LockedFolder) {
  const LoggedJob job(folder.path());
  fs::remove(lock);
  GuardInternals::record(*job.guard).secure();
  BOOST_TEST(throws_saying<InputError>("is locked", [&] { WriterLock(record, real_files()); }));
}

BOOST_FIXTURE_TEST_CASE(the_first_release_and_this_one_keep_each_other_out, LockedFolder) {
  {
    const auto of_first_release = real_files().open(record);
    BOOST_CHECK(of_first_release->try_lock() == Lock::taken);
    BOOST_TEST(keeps_writers_out());
    BOOST_TEST(!fs::exists(lock));
  }
  const LoggedJob job(folder.path());
  BOOST_CHECK(real_files().open(record)->try_lock() == Lock::held_by_another);
}

BOOST_FIXTURE_TEST_CASE(writers_that_come_and_go_never_hold_it_together, LockedFolder) {
  std::atomic<int> holders = 0;
  std::atomic<int> turns = 0;
  std::atomic<bool> overlapped = false;
  const auto contend = [&] {
    while (turns < 200) {
      try {
        const WriterLock held(record, real_files());
        if (++holders > 1) overlapped = true;
        std::this_thread::yield();
        --holders;
        ++turns;
      } catch (const InputError&) {
        std::this_thread::yield();
      }
    }
  };
  std::array threads{std::thread(contend), std::thread(contend), std::thread(contend)};
  for (std::thread& thread : threads) thread.join();
  BOOST_TEST(!overlapped);
}

BOOST_FIXTURE_TEST_CASE(where_locks_are_mandatory_no_locked_file_is_read, LockedFolder) {
  FaultyFiles smb;
  smb.make_locks_mandatory();
  LoggedJob job(folder.path(), smb);
  job.broken = {1, 3};
  job.train_to(2);
  fs::remove(record);
  job.train_to(4);
  GuardInternals::record(*job.guard).secure();
  BOOST_TEST(smb.read(record) == get_file(record));
  BOOST_TEST(batches_on_record(folder.path()) == "1 3");
  BOOST_TEST(keeps_writers_out());
}

BOOST_FIXTURE_TEST_CASE(a_write_that_fails_on_a_replaced_file_goes_to_the_new_one, LockedFolder) {
  FaultyFiles nfs;
  ExclusionFile writer(record, {}, nfs);
  nfs.fail_next_append_after([&] { real_files().replace(record, get_file(record)); });
  writer.append(std::array<ExclusionLine, 1>{ExcludeLine{{4, 5}}});
  BOOST_TEST(batches_on_record(folder.path()) == "4");
}

BOOST_FIXTURE_TEST_CASE(a_run_that_another_host_took_over_writes_no_more, LockedFolder) {
  for (const bool notices_at_a_skip : {true, false}) {
    fs::remove(record);
    std::array<FaultyFiles, 2> hosts;
    for (FaultyFiles& host : hosts) host.keep_locks_local();
    std::optional<LoggedJob> old(std::in_place, folder.path(), hosts[0]);
    BOOST_TEST(old->says("mounted with localflock"));
    old->train_to(5);
    LoggedJob next(folder.path(), hosts[1]);
    next.train_to(2);
    if (notices_at_a_skip) old->broken = {5};
    BOOST_TEST(throws_saying<Error>("another run has taken over", [&] { old->train_to(7); }));
    BOOST_CHECK_THROW(GuardInternals::record(*old->guard).secure(), TakenOver);
    old.reset();
    BOOST_TEST(logged_batches(folder / "metrics.csv") == "0 1");
    BOOST_TEST(batches_on_record(folder.path()).empty());
    BOOST_TEST(fs::exists(lock));
  }
}

BOOST_FIXTURE_TEST_CASE(all_ranks_stop_when_a_new_run_has_the_folders_name, LockedFolder) {
  std::optional<LoggedJob> next;
  std::atomic<int> stopped = 0;
  run_ranks(2, [&](Communicator& communicator) {
    Guard guard(communicator, quietly({.directory = folder / "run"}));
    BatchLog log(guard, communicator, false, false);
    try {
      for (int batch = 0; batch < 6; ++batch) {
        if (batch == 3 && communicator.rank() == 0) {
          fs::remove_all(folder / "run");
          next.emplace(folder / "run").train_to(1);
        }
        log.begin_row(check_loss(guard, 2), 1);
        log.end_row();
      }
    } catch (const RankFailure& error) {
      if (std::string(error.what()).find("taken over") != std::string::npos) ++stopped;
    }
  });
  BOOST_TEST(stopped == 2);
  BOOST_TEST(logged_batches(folder / "run/metrics.csv") == "0");
}

BOOST_AUTO_TEST_CASE(the_mount_table_says_how_far_a_lock_reaches) {
  constexpr std::string_view table =
      "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
      "2 1 0:2 / /scratch rw shared:2 master:1 - lustre mds@tcp:/fs rw,localflock,lazystatfs\n"
      "3 2 0:3 / /scratch/shared rw - lustre mds@tcp:/fs rw,flock\n"
      "4 1 0:4 / /my\\040home rw - nfs4 server:/home rw,vers=4.2,local_lock=flock\n"
      "5 1 0:5 / /data rw - nfs server:/data rw,nolock,local_lock=all\n"
      "6 5 0:6 / /data rw - nfs4 server:/data rw,local_lock=none\n"
      "7 1 0:7 / /share rw - cifs //server/share rw,vers=3.1.1\n"
      "8 1 0:8 / /azure rw - smb3 //server/share rw,nobrl\n"
      "torn line";
  const auto option = [&](const char* path) { return find_mount_locks(table, path).local_option; };
  BOOST_TEST(option("/scratch") == "localflock");
  BOOST_TEST(option("/scratch/a/run") == "localflock");
  BOOST_TEST(option("/my home/run") == "local_lock=flock");
  BOOST_TEST(option("/azure/run") == "nobrl");
  for (const char* path : {"/scratch2/run", "/scratch/shared/run", "/data/run", "/share/run"}) {
    BOOST_TEST(option(path) == "");
  }
  BOOST_TEST(find_mount_locks(table, "/share/run").are_mandatory);
  BOOST_TEST(!find_mount_locks(table, "/azure/run").are_mandatory);
  BOOST_TEST(!find_mount_locks(table, "/data/run").are_mandatory);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
