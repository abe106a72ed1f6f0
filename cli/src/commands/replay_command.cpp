#include <chrono>
#include <csignal>
#include <thread>

#include <fmt/format.h>

#include "analysis/replay.hpp"
#include "analysis/results_json.hpp"
#include "commands/commands.hpp"
#include "commands/log_source.hpp"
#include "flags/exit_code.hpp"
#include "terminal/event_table.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {
namespace {

volatile std::sig_atomic_t follow_interrupted = 0;

// While it lives, the first Ctrl-C ends the log, so that the summary is still printed.
class InterruptCatcher {
 public:
  InterruptCatcher() {
    follow_interrupted = 0;
    struct sigaction action = {};
    action.sa_handler = [](int) { follow_interrupted = 1; };
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    sigaction(SIGINT, &action, &previous_);
  }
  InterruptCatcher(const InterruptCatcher&) = delete;
  InterruptCatcher& operator=(const InterruptCatcher&) = delete;
  ~InterruptCatcher() { sigaction(SIGINT, &previous_, nullptr); }

 private:
  struct sigaction previous_ = {};
};

int replay_exit_code(const ReplayCommand& command, const analysis::Replay& replay) {
  return command.fail_on_event && !replay.events.empty() ? exit_stopped_by_guard : exit_done;
}

void print_new_events(const ReplayCommand& command, const analysis::Series& series,
                      const analysis::Replay& replay, std::size_t first) {
  Table table = event_table(series);
  for (std::size_t i = first; i < replay.events.size(); ++i) {
    if (command.json) {
      print(dump_json(analysis::event_json(replay.events[i])) + '\n');
    } else {
      if (i == 0) print(table.title_line());
      add_event(table, replay, replay.incidents.size() - 1, i);
    }
  }
  for (const Cells& cells : table.rows) print(table.line(cells));
  flush_output();
}

int follow_log(const ReplayCommand& command) {
  using Clock = std::chrono::steady_clock;
  const InterruptCatcher catcher;
  Clock::time_point last_row = Clock::now();
  logs::ReadOptions read = command.read;
  read.wait_for_more = [&] {
    const double idle = std::chrono::duration<double>(Clock::now() - last_row).count();
    if (command.idle_timeout && idle >= *command.idle_timeout) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return follow_interrupted == 0;
  };
  LogSource source(command.log, read);
  analysis::Replayer replayer(source.series(), source.options(command.guard));
  const analysis::Replay& replay = replayer.result();
  while (follow_interrupted == 0 && replay_exit_code(command, replay) == exit_done &&
         source.read_row()) {
    last_row = Clock::now();
    const std::size_t known = replay.events.size();
    replayer.catch_up();
    if (replay.events.size() > known) print_new_events(command, source.series(), replay, known);
  }
  const std::string summary = replay_summary(source.series(), replay);
  command.json ? note(summary) : print(summary + '\n');
  return replay_exit_code(command, replay);
}

}  // namespace

int ReplayCommand::run() const {
  if (idle_timeout && !(*idle_timeout >= 0)) {
    throw InputError(fmt::format("--idle-timeout is {}, but must be at least 0", *idle_timeout));
  }
  if (follow) return follow_log(*this);

  LogSource source(log, read);
  const GuardOptions options = source.options(guard);
  for (const std::string& gap : source.gaps()) note(gap);
  source.read_all();
  const analysis::Replay replay = analysis::replay(source.series(), options);
  if (json) {
    print(dump_json(analysis::replay_json(source.series(), replay)) + '\n');
    return replay_exit_code(*this, replay);
  }
  Table table = event_table(source.series());
  for (std::size_t i = 0; i < replay.incidents.size(); ++i) add_incident(table, replay, i, all);
  if (!table.rows.empty()) print(table.text() + '\n');
  print(replay_summary(source.series(), replay) + '\n');
  return replay_exit_code(*this, replay);
}

}  // namespace spikeguard::cli
