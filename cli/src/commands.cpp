#include "commands.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <system_error>
#include <thread>

#include <fmt/format.h>

#include "spikeguard/detail/export.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::cli {
namespace {

using analysis::counted;

// Without --config or --preset, the flags apply to the run's own options.
analysis::OptionsOf options_of(const ReplayFlags& given) {
  return [&given](const analysis::LoggedRun& logged) {
    ReplayFlags flags = given;
    if (const auto own = logged.options_file(); own && !flags.config && !flags.preset) {
      flags.config = own->string();
      note("Using the run's own options, from " + printable(own->string()));
    }
    GuardOptions options = flags.options(logged.further_signals());
    const std::optional<analysis::OwnRun>& own = logged.series().own;
    options.recover =
        options.recover || flags.recover || (own && own->options && own->options->recover);
    return options;
  };
}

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
  if (command.json) {
    for (std::size_t i = first; i < replay.events.size(); ++i) {
      print(dump_json(analysis::event_json(replay.events[i])) + '\n');
    }
  } else {
    const analysis::Table table = analysis::newest_events(series, replay, first);
    if (first == 0) print(title_line(table));
    for (const analysis::Cells& cells : table.rows) print(table_line(table, cells));
  }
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
  analysis::LoggedRun logged(command.log, read);
  analysis::Replayer replayer(logged.series(), options_of(command.guard)(logged));
  const analysis::Replay& replay = replayer.result();
  while (follow_interrupted == 0 && replay_exit_code(command, replay) == exit_done &&
         logged.read_row()) {
    last_row = Clock::now();
    const std::size_t known = replay.events.size();
    replayer.catch_up();
    if (replay.events.size() > known) print_new_events(command, logged.series(), replay, known);
  }
  const std::string summary = analysis::replay_summary(logged.series(), replay);
  command.json ? note(summary) : print(summary + '\n');
  return replay_exit_code(command, replay);
}

// Each word is RANGES or LOG:RANGES.
std::vector<analysis::BadSteps> parse_bad_steps(const TuneCommand& command) {
  std::vector<analysis::BadSteps> all;
  for (std::string_view word : command.bad) {
    std::optional<std::size_t> log;
    if (const std::size_t colon = word.rfind(':'); colon != std::string_view::npos) {
      const auto named = std::ranges::find(command.logs, word.substr(0, colon));
      if (named == command.logs.end()) {
        throw InputError(fmt::format("--bad names '{}', which is not one of the logs",
                                     excerpt(word.substr(0, colon))));
      }
      log = static_cast<std::size_t>(named - command.logs.begin());
      word.remove_prefix(colon + 1);
    }
    for (const BatchRange range : analysis::parse_ranges(word)) all.push_back({log, range});
  }
  return all;
}

void print_tuning(const analysis::Tuning& tuning) {
  for (const analysis::SignalTuning& signal : tuning.signals) {
    print(fmt::format("\n{}\n{}", printable(signal.signal), table_text(trade_off_table(signal))));
  }
  print(fmt::format("\nSuggested for {}:\n", counted(tuning.ranks, "rank")));
  for (const analysis::SignalTuning& signal : tuning.signals) {
    print(wrapped(fmt::format("  {}: {}", printable(signal.signal), choice_summary(signal)), 4));
  }
  print(wrapped(analysis::replayed_summary(tuning), 0));
  if (!tuning.warnings.empty()) print("\n");
  for (const std::string& warning : tuning.warnings) print(wrapped("Note: " + warning, 2));
  print('\n' + wrapped(analysis::tuning_verdict(tuning), 0));
}

void print_next_steps(const std::string& out) {
  print(fmt::format(
      "\nWrote {}. To guard a run with it:\n"
      "  trainer  spikeguard-train --out run --steps 1000 --config {}\n"
      "  Python   guard = spikeguard.Guard(model, optimizer, config={}), then guard.step(loss)\n"
      "  C++      spikeguard::GuardOptions options; options.load({});\n",
      printable(out), analysis::shell_word(out), dump_json(out), dump_json(out)));
}

void print_story(const analysis::Story& story) {
  print(wrapped(story.opening, 0));
  for (const analysis::Episode& episode : story.main_episodes()) {
    print('\n' + wrapped("- " + episode.text(), 2));
  }
  if (!story.closing.empty()) print('\n' + wrapped(story.closing, 0));
  if (!story.next_steps.empty()) print("\nWhat you can do next:\n");
  for (const auto& [why, command] : story.next_steps) {
    print(wrapped("- " + why, 2) + (command.empty() ? "" : "    " + command + '\n'));
  }
}

void print_table(std::string_view title, analysis::Table table, std::size_t most_rows) {
  if (table.rows.empty()) return;
  const std::size_t left_out = table.rows.size() - std::min(table.rows.size(), most_rows);
  table.rows.resize(table.rows.size() - left_out);
  print(fmt::format("\n{}\n{}", title, table_text(table)));
  if (left_out > 0) print(fmt::format("... and {} more\n", analysis::with_commas(left_out)));
}

void print_record(const std::filesystem::path& file, const ExclusionRecord& record) {
  constexpr std::size_t most_rows = 20;
  const Exclusions& exclusions = record.exclusions;
  print_table("Dropped samples:", analysis::sample_table(exclusions), most_rows);
  print_table("Events that point at one rank:", analysis::rank_table(exclusions), most_rows);
  for (const std::string& sentence : analysis::recurrence_sentences(exclusions)) {
    print(sentence + '\n');
  }
  std::string title = "\nThe record: " + printable(file.string());
  for (const auto& [key, member] : data_order_fields) {
    if (record.order.*member) title += fmt::format(", {} {}", key, *(record.order.*member));
  }
  const analysis::Table table = analysis::exclusion_table(exclusions);
  print(title + '\n' + (table.rows.empty() ? "" : table_text(table) + '\n'));
  print(analysis::exclusion_summary(exclusions) + '\n');
}

void print_change(const std::string& what, const std::string& path, const ExtendedRecord& done) {
  print(fmt::format("{}\n{}\n", what, analysis::exclusion_summary(done.exclusions)));
  if (const auto setback = analysis::setback_note(path, done)) note(*setback);
}

}  // namespace

int ConvertCommand::run() const {
  logs::LogReader reader(log, read);
  logs::write_converted(reader, std::cout);
  return exit_done;
}

int ReplayCommand::run() const {
  if (idle_timeout && !(*idle_timeout >= 0)) {
    throw InputError(fmt::format("--idle-timeout is {}, but must be at least 0", *idle_timeout));
  }
  if (follow) return follow_log(*this);

  analysis::LoggedRun logged(log, read);
  const GuardOptions options = options_of(guard)(logged);
  logged.read_all();
  for (const std::string& caveat : logged.caveats()) note(caveat);
  const analysis::Replay replay = analysis::replay(logged.series(), options);
  if (json) {
    print(dump_json(analysis::replay_json(logged.series(), replay)) + '\n');
  } else {
    const analysis::Table table = analysis::event_table(logged.series(), replay, all);
    if (!table.rows.empty()) print(table_text(table) + '\n');
    print(wrapped(analysis::replay_summary(logged.series(), replay), 0));
  }
  return replay_exit_code(*this, replay);
}

int TuneCommand::run() const {
  const analysis::OutputFile file("--out", out, logs);
  analysis::TuneRequest full = request;
  full.bad = parse_bad_steps(*this);
  full.options = guard.options(read.signals);
  full.options.recover = full.options.recover || guard.recover;
  const analysis::Tuning tuning =
      analysis::tune_logs(logs, read, options_of(guard), full, count_excluded);
  file.write(analysis::tuned_options_text(tuning));
  if (json) {
    print(dump_json(analysis::tuning_json(tuning)) + '\n');
  } else {
    print_tuning(tuning);
    print_next_steps(out);
  }
  return exit_done;
}

int ReportCommand::run() const {
  const analysis::OutputFile file("--out", out,
                                  {log, request.excluded.value_or(""), guard.config.value_or("")});
  const analysis::Report report = analysis::report_log(log, read, options_of(guard), request);
  file.write(report.page);
  print_story(report.story);
  print('\n' + wrapped(report.summary, 0));
  print(fmt::format("Wrote {}. Open it in a browser; it needs no network.\n", printable(out)));
  return exit_done;
}

int InspectCommand::run() const {
  if (samples) {
    print(analysis::samples_csv(analysis::read_record(path, note).exclusions));
    return exit_done;
  }
  const analysis::Series run = analysis::read_recorded_run(path, note);
  const analysis::Story story = analysis::story_of_run(run);
  if (json) {
    Json object = analysis::record_json(run.own->record);
    object["story"] = analysis::story_json(story);
    print(dump_json(object) + '\n');
  } else {
    print_story(story);
    print_record(exclusion_path(path), run.own->record);
  }
  return exit_done;
}

int ExcludeCommand::run() const {
  if (ranges.empty() && !lightning.file) {
    throw InputError(
        "nothing to exclude: give a RANGE, such as 120 or 340-360, or --from-lightning");
  }
  const ExtendedRecord done =
      exclude_by_hand(path, analysis::lines_to_exclude(ranges, lightning, note), cli::note);
  print_change(
      fmt::format("Added {} to {}{}.", counted(count_batches(done.changed), "batch", "batches"),
                  done.is_new ? "the new file " : "", printable(done.file.string())),
      path, done);
  return exit_done;
}

int IncludeCommand::run() const {
  if (ranges.empty()) throw InputError("nothing to include: give a RANGE, such as 120 or 340-360");
  std::vector<BatchRange> wanted;
  for (const std::string& word : ranges) {
    std::ranges::copy(analysis::parse_ranges(word), std::back_inserter(wanted));
  }
  const ExtendedRecord done = include_by_hand(path, wanted, note, cli::note);
  print_change(analysis::inclusion_sentence(done), path, done);
  return exit_done;
}

int ExportCommand::run() const {
  detail::names_safetensors(out);
  const std::string checkpoint = detail::checkpoint_to_export(path, note);
  if (!detail::only_pytorch_reads(checkpoint)) {
    const std::size_t count = detail::export_weights(checkpoint, out);
    print(fmt::format("Wrote {} tensors of {} to {}.\n", count, printable(checkpoint),
                      printable(out)));
    return exit_done;
  }
  const char* given = std::getenv("SPIKEGUARD_PYTHON");
  const char* python = given != nullptr ? given : "python3";
  note(fmt::format(
      "Only PyTorch reads this checkpoint, so {} has to have the packages torch and spikeguard",
      printable(python)));
  ::execlp(python, python, "-m", "spikeguard._export", checkpoint.c_str(), out.c_str(), nullptr);
  throw Error(fmt::format("cannot run {}: {}; set SPIKEGUARD_PYTHON to a Python that can",
                          printable(python), std::generic_category().message(errno)));
}

}  // namespace spikeguard::cli
