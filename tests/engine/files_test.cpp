#include "storage/files.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(file_operations)

using namespace test;

// Returns the wait status of a child process that exits with 0 if `body` returns true.
template <class Body>
int status_of_child(Body body) {
  const pid_t child = ::fork();
  if (child == 0) {
    try {
      ::_exit(body() ? 0 : 1);
    } catch (...) {
      ::_exit(2);
    }
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  return status;
}

BOOST_AUTO_TEST_CASE(a_file_grows_shrinks_and_reads_in_parts) {
  const ScratchFolder folder;
  const auto file = real_files().open(folder / "a");
  file->append("hello world");
  file->truncate(6);
  file->append(std::string(600'000, 'x'));
  file->sync();
  BOOST_TEST(file->size() == 600'006U);
  BOOST_CHECK(get_file(folder / "a") == "hello " + std::string(600'000, 'x'));
  BOOST_TEST(real_files().read_part(folder / "a", 4, 3) == "o x");
  BOOST_TEST(real_files().read_part(folder / "a", 600'005, 9) == "x");
  BOOST_TEST(real_files().read_part(folder / "a", 700'000, 9).empty());
}

BOOST_AUTO_TEST_CASE(folders_are_made_and_listed) {
  const ScratchFolder folder;
  BOOST_TEST(real_files().list(folder / "a/b").empty());
  real_files().create_folders(folder / "a/b/");
  real_files().create_folders(folder / "a/b");
  for (const char* name : {"a/b/2", "a/b/3", "a/b/1"}) put_file(folder / name, "");
  real_files().remove(folder / "a/b/3");
  real_files().remove(folder / "a/b/3");
  BOOST_CHECK(real_files().list(folder / "a/b") == std::vector<std::string>({"1", "2"}));
}

BOOST_AUTO_TEST_CASE(errors_name_the_path_and_the_reason) {
  const ScratchFolder folder;
  Files& files = real_files();
  put_file(folder / "plain", "");
  BOOST_TEST(throws_saying<Error>("a\\x1b: No such file", [&] { files.read(folder / "a\x1b"); }));
  BOOST_TEST(throws_saying<Error>("Is a directory", [&] { files.read(folder.path()); }));
  BOOST_TEST(throws_saying<Error>("Is a directory", [&] { files.open(folder.path()); }));
  BOOST_TEST(throws_saying<Error>("not a regular file", [&] { files.open("/dev/null"); }));
  BOOST_TEST(throws_saying<Error>("Not a directory", [&] { files.list(folder / "plain"); }));
  BOOST_TEST(throws_saying<Error>("plain/run: Not a directory",
                                  [&] { files.create_folders(folder / "plain/run"); }));
}

BOOST_AUTO_TEST_CASE(a_bare_file_name_is_in_the_current_folder) {
  const ScratchFolder folder;
  BOOST_TEST(0 == status_of_child([&] {
               std::filesystem::current_path(folder.path());
               real_files().create_folders("");
               real_files().replace("bare", "text");
               const bool listed = real_files().list("") == std::vector<std::string>{"bare"};
               const auto file = real_files().open("bare");
               std::filesystem::current_path("/");
               return listed && !file->was_replaced();
             }));
  BOOST_TEST(get_file(folder / "bare") == "text");
}

BOOST_AUTO_TEST_CASE(a_short_write_from_the_system_is_an_error) {
  const ScratchFolder folder;
  put_file(folder / "a", "old");
  BOOST_TEST(0 == status_of_child([&] {
               const rlimit ten_bytes{10, 10};
               ::setrlimit(RLIMIT_FSIZE, &ten_bytes);
               std::signal(SIGXFSZ, SIG_IGN);
               return static_cast<bool>(throws_saying<Error>("File too large", [&] {
                 real_files().replace(folder / "a", "more than ten bytes");
               }));
             }));
  BOOST_TEST(get_file(folder / "a") == "old");
  BOOST_TEST(real_files().list(folder.path()).size() == 1U);
}

BOOST_AUTO_TEST_CASE(a_signal_does_not_end_a_read) {
  BOOST_TEST(0 == status_of_child([] {
               static std::array<int, 2> ends;
               // Without SA_RESTART, so that the waiting read returns EINTR.
               struct sigaction fill_pipe = {};
               fill_pipe.sa_handler = [](int) {
                 if (::write(ends[1], "late", 4) == 4) ::close(ends[1]);
               };
               if (::pipe(ends.data()) != 0) return false;
               ::sigaction(SIGALRM, &fill_pipe, nullptr);
               ::ualarm(50'000, 0);
               return real_files().read("/dev/fd/" + std::to_string(ends[0])) == "late";
             }));
}

BOOST_AUTO_TEST_CASE(a_descriptor_is_closed_on_exec) {
  const ScratchFolder folder;
  // A new descriptor gets the lowest number that is free.
  const int number = ::open("/dev/null", O_RDONLY);
  ::close(number);
  const auto file = real_files().open(folder / "a");
  BOOST_TEST(::fcntl(number, F_GETFD) == FD_CLOEXEC);
}

BOOST_AUTO_TEST_CASE(a_lock_outlasts_readers_and_children_of_its_process) {
  const ScratchFolder folder;
  const auto is_locked = [&] {
    return real_files().open(folder / "a")->try_lock() == Lock::held_by_another;
  };
  auto file = real_files().open(folder / "a");
  BOOST_CHECK(file->try_lock() == Lock::taken);
  get_file(folder / "a");
  BOOST_TEST(0 == status_of_child([&] {
               file.reset();
               return is_locked();
             }));
  BOOST_TEST(is_locked());
  file.reset();
  BOOST_TEST(!is_locked());
}

BOOST_AUTO_TEST_CASE(a_worker_that_outlives_a_killed_run_does_not_keep_its_lock) {
  const ScratchFolder folder;
  std::array<int, 2> started{};
  std::array<int, 2> release{};
  BOOST_REQUIRE(::pipe(started.data()) == 0 && ::pipe(release.data()) == 0);
  const int status = status_of_child([&] {
    const auto file = real_files().open(folder / "a");
    if (file->try_lock() != Lock::taken) return false;
    char byte = 0;
    if (::fork() == 0) {
      ::close(release[1]);
      return ::write(started[1], &byte, 1) == 1 && ::read(release[0], &byte, 1) == 0;
    }
    return ::read(started[0], &byte, 1) == 1 && std::raise(SIGKILL) == 0;
  });
  BOOST_TEST(WIFSIGNALED(status));
  BOOST_CHECK(real_files().open(folder / "a")->try_lock() == Lock::taken);
  for (const int end : {started[0], started[1], release[0], release[1]}) ::close(end);
}

BOOST_AUTO_TEST_CASE(replace_leaves_the_old_content_or_all_of_the_new) {
  at_every_file_operation([](const ScratchFolder& folder, FaultyFiles& files, Fault fault) {
    put_file(folder / "a", "old");
    put_file(folder / "a.partial", "left by an earlier crash");
    try {
      files.replace(folder / "a", std::array<std::string_view, 2>{"new ", "content"});
      files.crash(fault == Fault::power_cut_with_nuls ? fault : Fault::power_cut);
      BOOST_TEST(get_file(folder / "a") == "new content");
    } catch (const Error&) {
      BOOST_TEST((get_file(folder / "a") == "old" || get_file(folder / "a") == "new content"));
      BOOST_TEST((is_crash(fault) || !std::filesystem::exists(folder / "a.partial")));
    }
  });
}

// The fault tests prove nothing unless a missing sync shows.
BOOST_AUTO_TEST_CASE(a_simulated_power_cut_loses_what_was_not_synced) {
  for (const Fault fault : {Fault::power_cut, Fault::power_cut_with_nuls}) {
    const ScratchFolder folder;
    FaultyFiles files;
    const auto file = files.open(folder / "a");
    file->append("safe");
    file->sync();
    files.sync_name(folder / "a");
    file->append("xx");
    files.open(folder / "unnamed")->sync();
    files.crash(fault);
    const bool nuls = fault == Fault::power_cut_with_nuls;
    BOOST_TEST(get_file(folder / "a") == "safe" + std::string(nuls ? 2 : 0, '\0'));
    BOOST_TEST(std::filesystem::exists(folder / "unnamed") == nuls);
    BOOST_CHECK_THROW(file->sync(), Error);
  }
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
