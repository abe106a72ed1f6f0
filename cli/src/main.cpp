// The `spikeguard` command: its flags and its help.

#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <memory>

#include <CLI/CLI.hpp>

#include "commands.hpp"

namespace spikeguard {
namespace {

constexpr const char* log_help =
    "A training log as it is (CSV, JSON, JSON Lines, TensorBoard, console output, a column of "
    "numbers), a run's folder, or - for standard input";
constexpr const char* record_help = "An excluded-batches file, or a run's folder";

// Text under the options, whose line breaks every version of CLI11 must keep.
class HelpFormatter final : public CLI::Formatter {
 public:
  std::string make_help(const CLI::App* app, std::string name,
                        CLI::AppFormatMode mode) const override {
    std::string help = CLI::Formatter::make_help(app, std::move(name), mode);
    const auto epilogue = epilogues.find(app);
    if (epilogue == epilogues.end()) return help;
    help.erase(help.find_last_not_of(" \n") + 1);
    return help + "\n\n" + epilogue->second;
  }

  std::map<const CLI::App*, std::string> epilogues;
};

// A flag that may be repeated, and never swallows the words after its one value.
template <class T>
CLI::Option* add_repeated(CLI::App& app, const char* name, std::vector<T>& values,
                          const char* help) {
  return app.add_option(name, values, help)->allow_extra_args(false);
}

void add_read_flags(CLI::App& app, logs::ReadOptions& read) {
  const std::string group = "Reading the log (what is left out is worked out from its content)";
  const auto add = [&](const char* name, std::string& value, const char* type, const auto& help) {
    app.add_option(name, value, help)->type_name(type)->group(group);
  };
  add("--loss", read.loss, "NAME", "The column with the training loss, or none");
  add("--grad-norm", read.grad_norm, "NAME", "The column with the gradient norm, or none");
  add("--step", read.step, "NAME", "The column with the step, or none to count rows");
  add_repeated(app, "--signal", read.signals, "A further column to take; may be repeated")
      ->type_name("NAME")
      ->group(group);
  add_repeated(app, "--where", read.where,
               "Of several runs or kinds of line, read this one, or all; may be repeated")
      ->type_name("NAME=VALUE")
      ->group(group);
  add("--pattern", read.pattern, "REGEX",
      "Named groups are the columns, as in 'it (?P<step>\\d+) L=(?P<loss>\\S+)'");
  add("--format", read.format, "NAME", "One of " + CLI::detail::join(logs::format_names(), ", "));
}

void add_guard_flags(CLI::App& app, cli::ReplayFlags& flags, bool with_searched = true) {
  app.add_flag("--recover", flags.recover,
               "Judge as the option recover does, and say where it would have experimented");
  flags.add_to(app, with_searched);
}

std::string add_flags(CLI::App& app, cli::TuneCommand& command) {
  analysis::TuneRequest& request = command.request;
  app.add_option("LOG", command.logs, log_help)->required()->type_name("");
  app.add_option("-o,--out", command.out, "The options file to write (default spikeguard.json)")
      ->type_name("FILE");
  app.add_option("--max-alarms", request.max_alarms,
                 "False alarms per 10,000 steps, for all signals together (default 5)")
      ->type_name("X");
  add_repeated(app, "--bad", command.bad,
               "Steps where the run really went wrong, such as 812 or 900-950,1200. They should be "
               "caught, and are no false alarms")
      ->type_name("[LOG:]STEPS");
  app.add_option("--ranks", request.ranks, "The rank count of the run to come (default: the log's)")
      ->type_name("N");
  app.add_flag("--count-excluded", command.count_excluded,
               "Count the batches that a guarded run skipped as false alarms, not as faults");
  add_repeated(app, "--windows", request.windows, "The windows to try (default 32 to 2048)")
      ->delimiter(',')
      ->type_name("N,N");
  add_repeated(app, "--thresholds", request.thresholds, "The thresholds to try (default 1 to 100)")
      ->delimiter(',')
      ->type_name("X,X");
  app.add_option("--threads", request.threads, "Default: all cores")->type_name("N");
  app.add_flag("--json", command.json, "Print every setting's result as JSON");
  add_read_flags(app, command.read);
  add_guard_flags(app, command.guard, false);
  return "It fits on the first 70% of each log, checks on the rest, and says how to use the file.\n"
         "\n"
         "  spikeguard tune my.log\n"
         "  spikeguard tune a.csv b.csv --max-alarms 2 --bad b.csv:4100-4180 --ranks 64\n"
         "  spikeguard replay my.log --config spikeguard.json\n"
         "  spikeguard-train --out run --steps 1000 --config spikeguard.json\n";
}

std::string add_flags(CLI::App& app, cli::ReplayCommand& command) {
  app.add_option("LOG", command.log, log_help)->required()->type_name("");
  app.add_flag("--json", command.json, "Print JSON; with --follow, one event per line");
  app.add_flag("--all", command.all, "Show every event of a long incident");
  CLI::Option* follow = app.add_flag("-f,--follow", command.follow,
                                     "Keep watching the log as it grows, until Ctrl-C");
  app.add_option("--idle-timeout", command.idle_timeout,
                 "Stop following after so long with no step")
      ->type_name("SECONDS")
      ->needs(follow);
  app.add_flag("--fail-on-event", command.fail_on_event,
               "Exit with code 3 if there is an event; with --follow, at the first one");
  add_read_flags(app, command.read);
  add_guard_flags(app, command.guard);
  return "A guarded run's own log is replayed with the options.json beside it.\n"
         "\n"
         "  spikeguard replay my.log --threshold 8\n"
         "  spikeguard replay slurm-1234.out --follow --fail-on-event\n";
}

std::string add_flags(CLI::App& app, cli::ReportCommand& command) {
  app.add_option("LOG", command.log, log_help)->required()->type_name("");
  app.add_option("-o,--out", command.out, "The page to write (default report.html)")
      ->type_name("FILE");
  app.add_option("--excluded", command.request.excluded,
                 "Exclusions to mark (default: the run's own)")
      ->type_name("PATH");
  app.add_option("--max-alarms", command.request.max_alarms,
                 "The trade-off's budget of false alarms per 10,000 steps (default 5)")
      ->type_name("X");
  app.add_flag("--no-tuning", command.request.no_tuning, "Leave the trade-off out");
  app.add_option("--plotly", command.request.plotly,
                 "A plotly.min.js to use in place of the built-in one")
      ->type_name("FILE");
  add_read_flags(app, command.read);
  add_guard_flags(app, command.guard);
  return "  spikeguard report run --out run.html\n";
}

std::string add_flags(CLI::App& app, cli::ConvertCommand& command) {
  app.add_option("LOG", command.log, log_help)->required()->type_name("");
  add_read_flags(app, command.read);
  return "  spikeguard convert trainer_state.json > curve.csv\n";
}

std::string add_flags(CLI::App& app, cli::InspectCommand& command) {
  app.add_option("PATH", command.path, record_help)->required()->type_name("");
  CLI::Option* json =
      app.add_flag("--json", command.json, "Print JSON, whose `batches` are the sorted indices");
  app.add_flag("--samples", command.samples, "Print only the dropped samples, as CSV")
      ->excludes(json);
  return "It changes nothing, so it is safe on a run that is still going.\n"
         "\n"
         "  spikeguard inspect run\n"
         "  spikeguard inspect run --samples > dropped_samples.csv\n";
}

void add_range_flags(CLI::App& app, std::vector<std::string>& ranges, std::string& note) {
  app.add_option("RANGE", ranges, "Batch indices from 0, as N or A-B with both ends")
      ->type_name("");
  app.add_option("--note", note, "Why; `inspect` shows it")->type_name("TEXT");
}

std::string add_flags(CLI::App& app, cli::ExcludeCommand& command) {
  app.add_option("PATH", command.path, std::string(record_help) + "; it is created if need be")
      ->required()
      ->type_name("");
  add_range_flags(app, command.ranges, command.note);
  const auto add = [&](const char* name, auto& value, const char* type, const char* help) {
    return app.add_option(name, value, help)->type_name(type)->group("Importing from Lightning");
  };
  CLI::Option* file = add("--from-lightning", command.lightning.file, "FILE",
                          "The skip_batches.json that SpikeDetection wrote");
  for (CLI::Option* needed :
       {add("--epoch", command.lightning.epoch, "N", "The epoch that it was written in, from 0"),
        add("--accumulate", command.lightning.accumulate, "N", "The accumulate_grad_batches")}) {
    file->needs(needed->needs(file));
  }
  add("--epoch-length", command.lightning.epoch_length, "N", "len(train_dataloader), after epoch 0")
      ->needs(file);
  return "The run must not be live. It leaves the batches out when it is started again.\n"
         "\n"
         "  spikeguard exclude run 120 340-360 --note 'bad shard'\n"
         "  spikeguard exclude run --from-lightning skip_batches.json --epoch 0 --accumulate 4\n";
}

std::string add_flags(CLI::App& app, cli::IncludeCommand& command) {
  app.add_option("PATH", command.path, record_help)->required()->type_name("");
  add_range_flags(app, command.ranges, command.note);
  return "The run must not be live. When it is started again, it goes back to before the batches.\n"
         "\n"
         "  spikeguard include run 30-50 --note 'the loss had a bug'\n";
}

std::string add_flags(CLI::App& app, cli::ExportCommand& command) {
  app.add_option("PATH", command.path,
                 "A checkpoint, or a run's folder for the one it would resume from")
      ->required()
      ->type_name("");
  app.add_option("OUT,-o,--out", command.out,
                 "A file that ends in .safetensors, or in .pt for torch.load")
      ->required()
      ->type_name("FILE");
  return "  spikeguard export run model.safetensors\n"
         "  spikeguard export run/checkpoints/checkpoint-000000001200.ckpt weights.pt\n";
}

int parse_and_run(std::vector<std::string> arguments) {
  CLI::App app("Try a spike rule on the logs you have, tune it, and see what a guarded run did.",
               "spikeguard");
  const auto formatter = std::make_shared<HelpFormatter>();
  app.formatter(formatter);
  app.set_version_flag("--version", "spikeguard " SPIKEGUARD_VERSION);
  app.require_subcommand(0, 1);
  formatter->epilogues[&app] =
      "Start with `spikeguard tune my.log`; `spikeguard COMMAND --help` tells more.\n"
      "Exit codes: 0 done, 1 failure, 2 bad usage or input, 3 stopped by the guard.\n";

  std::function<int()> chosen;
  const auto add = [&]<class Command>(const char* name, Command initial, const char* help) {
    const auto command = std::make_shared<Command>(std::move(initial));
    CLI::App* sub = app.add_subcommand(name, help);
    formatter->epilogues[sub] = add_flags(*sub, *command);
    sub->callback([&chosen, command] { chosen = [command] { return command->run(); }; });
  };
  add("tune", cli::TuneCommand{}, "Choose a window and a threshold from past logs");
  add("replay", cli::ReplayCommand{}, "Show what the guard would have done in a logged run");
  add("report", cli::ReportCommand{}, "Tell and draw a run in one HTML file that works offline");
  add("convert", cli::ConvertCommand{}, "Print a log as CSV: step,loss,grad_norm");
  add("inspect", cli::InspectCommand{}, "Tell how a run ended, what the guard did, and why");
  add("exclude", cli::ExcludeCommand{}, "Exclude batches by hand");
  add("include", cli::IncludeCommand{}, "Take exclusions back, so that the batches are trained on");
  add("export", cli::ExportCommand{},
      "Write the weights of a checkpoint as safetensors or for torch.load");

  try {
    std::ranges::reverse(arguments);
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> used = app.get_subcommands();
    throw InputError(without_program(error.what(), app.get_name()) + "\nSee `spikeguard " +
                     (used.empty() ? "" : used.front()->get_name() + " ") + "--help`.");
  }
  if (chosen) return chosen();
  std::cerr << app.help();
  return exit_bad_input;
}

}  // namespace
}  // namespace spikeguard

int main(int argc, char** argv) {
  return spikeguard::exit_code_of("spikeguard", [&] {
    const int code = spikeguard::parse_and_run({argv + 1, argv + argc});
    spikeguard::cli::flush_output();
    return code;
  });
}
