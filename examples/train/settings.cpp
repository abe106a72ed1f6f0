#include "settings.hpp"

#include <cmath>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "cli/flags.hpp"
#include "spikeguard/detail/json.hpp"

namespace example {
namespace {

using spikeguard::InputError;

class FlagGroup {
 public:
  FlagGroup(CLI::App& app, const char* name) : app_(app), name_(name) {}

  template <class Value>
  CLI::Option* add(const char* flag, Value& value, const char* type, const char* help) {
    CLI::Option* option = app_.add_option(flag, value, help)->type_name(type)->group(name_);
    if constexpr (std::is_arithmetic_v<Value>) option->capture_default_str();
    return option;
  }
  void add(const char* flag, bool& value, const char* help) {
    app_.add_flag(flag, value, help)->group(name_);
  }

 private:
  CLI::App& app_;
  const char* name_;
};

void add_flags(CLI::App& app, Settings& s) {
  FlagGroup run(app, "The run");
  run.add("--out", s.out, "DIR", "The run's folder. The same command again resumes")->required();
  run.add("--steps", s.steps, "N", "How many updates to apply")->default_str("");
  run.add("--data", s.data, "FILE", "Any text; its last tenth is held out (default: the licence)");
  run.add("--seed", s.seed, "S", "Fixes the weights, the data order and the dropout");
  run.add("--inject", s.inject, "KIND@BATCH[:RANK]",
          "A fire drill: garbage, nan-loss, nan-grad, bad-update or transient. BATCH may be A-B");
  run.add("--checkpoint-every", s.checkpoint_every, "N",
          "Steps between checkpoints; 0: at the end");
  run.add("--keep-checkpoints", s.keep_checkpoints, "N", "How many of the newest to keep");
  run.add("--snapshot-every", s.snapshot_every, "N",
          "Steps between restore points in memory; 0: none");
  run.add("--snapshot-memory", s.snapshot_memory, "SIZE",
          "The most that those may take on a rank, such as 8GB")
      ->transform(CLI::AsSizeValue(false).description(""));
  run.add("--excluded", s.excluded, "FILE", "Take over another run's excluded batches");
  run.add("--no-guard", s.no_guard, "Judge nothing. Batches on record are still left out");
  run.add("--watch", s.watch, "Report what the guard would do, and train as with --no-guard");
  run.add("--recover", s.recover, "Find the cause of a trouble by experiment, and mend that");
  run.add("--lookback", s.lookback, "N",
          "Earlier batches that a raise (default 0) or a rollback (default 8) also excludes");
  run.add("--rollback-lr-scale", s.rollback_lr_scale, "X",
          "Multiply the learning rate by this for a while after a rollback");
  run.add("--deadline", s.deadline, "SECONDS", "How long to wait for a stalled rank; 0: for ever");
  s.guard.add_to(app);

  FlagGroup model(app, "Model and training");
  model.add("--width", s.width, "N", "A multiple of 4");
  model.add("--layers", s.layers, "N", "Transformer blocks");
  model.add("--context", s.context, "N", "Bytes per sample");
  model.add("--batch-size", s.batch_size, "N", "Samples per batch, of all ranks together");
  model.add("--accumulation", s.accumulation, "N", "Micro-batches per rank and batch");
  model.add("--lr", s.lr, "X", "The peak learning rate");
  model.add("--clip", s.clip, "X", "Clip the averaged gradient to this norm (default 1); 0: never");
  model.add("--bf16", s.bf16, "Run the forward pass in bfloat16");
  model.add("--threads", s.threads, "N", "CPU threads per rank");
  model.add("--val-every", s.val_every, "N", "Steps between validations; 0: at the end");
  model.add("--val-steps", s.val_steps, "N", "Batches per validation");

  FlagGroup seeing(app, "Logs and debugging");
  seeing.add("--print-every", s.print_every, "N", "Steps between lines of progress; 0: none");
  seeing.add("--no-tensorboard", s.no_tensorboard, "Write metrics.csv only");
  seeing.add("--log-ranks", s.log_ranks, "Log each rank's values, for `spikeguard replay`");
  seeing.add("--monitor-every", s.monitor_every, "N", "Log activation and parameter norms");
  seeing.add("--warn-activation", s.warn_activation, "X", "Warn of a monitored activation above X");
  seeing.add("--detect-anomaly", s.detect_anomaly,
             "Stop at the first NaN or infinity, and say where");
  seeing.add("--no-diagnosis", s.no_diagnosis, "Do not run a batch again after a NaN or infinity");
  seeing.add("--save-evidence", s.save_evidence, "Keep the last 3 refused batches for --reproduce");
  seeing.add("--reproduce", s.reproduce, "BATCH", "Run a batch from DIR's evidence, and not train");
}

void check_ranges(const Settings& s) {
  const auto at_least = [](const char* flag, auto value, int least) {
    if (value >= least && std::isfinite(static_cast<double>(value))) return;
    throw InputError(fmt::format("{} is {}, but must be at least {}", flag, value, least));
  };
  if (s.out.empty()) throw InputError("--out is empty");
  if (!s.reproduce) at_least("--steps", s.steps, 1);
  at_least("--width", s.width, 4);
  if (s.width % 4 != 0) throw InputError(fmt::format("--width {} is no multiple of 4", s.width));
  at_least("--layers", s.layers, 1);
  at_least("--context", s.context, 1);
  at_least("--batch-size", s.batch_size, 1);
  at_least("--accumulation", s.accumulation, 1);
  at_least("--lr", s.lr, 0);
  at_least("--clip", s.clip.value_or(0), 0);
  at_least("--threads", s.threads, 1);
  at_least("--val-every", s.val_every, 0);
  at_least("--val-steps", s.val_steps, 1);
  at_least("--checkpoint-every", s.checkpoint_every, 0);
  at_least("--snapshot-every", s.snapshot_every, 0);
  at_least("--keep-checkpoints", s.keep_checkpoints, 1);
  at_least("--deadline", s.deadline, 0);
  at_least("--print-every", s.print_every, 0);
  at_least("--monitor-every", s.monitor_every, 0);
}

}  // namespace

Settings parse_settings(int argc, const char* const* argv) {
  Settings settings;
  CLI::App app("Trains a small byte-level transformer under the guard, alone or under mpirun.",
               "spikeguard-train");
  app.footer("Exit codes: 0 done, 1 failure, 2 bad usage or input, 3 stopped by the guard.");
  app.set_version_flag("--version", "spikeguard-train " SPIKEGUARD_VERSION "\n");
  add_flags(app, settings);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return {.help = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return {.help = version.what()};
  } catch (const CLI::ParseError& error) {
    throw InputError(spikeguard::without_program(error.what(), app.get_name()) + " (see --help)");
  }
  if (!settings.reproduce && app.count("--steps") == 0) {
    throw InputError("--steps is required (see --help)");
  }
  if (settings.data.empty() && app.count("--data") > 0) throw InputError("--data is empty");
  check_ranges(settings);
  return settings;
}

spikeguard::GuardOptions guard_options(const Settings& settings) {
  spikeguard::GuardOptions options = settings.guard.options();
  options.directory = settings.out;
  options.excluded = settings.excluded;
  options.enabled = !settings.no_guard;
  options.watch = options.watch || settings.watch;
  options.recover = options.recover || settings.recover;
  options.max_grad_norm = settings.clip.value_or(options.max_grad_norm.value_or(1));
  if (options.max_grad_norm == 0) options.max_grad_norm.reset();
  if (settings.lookback) options.lookback = options.rollback.lookback = *settings.lookback;
  if (settings.rollback_lr_scale) options.rollback.lr_scale = *settings.rollback_lr_scale;
  return options;
}

std::string shared_settings(const Settings& settings) {
  return spikeguard::dump_json({{"--steps", settings.steps},
                                {"--seed", settings.seed},
                                {"--lr", settings.lr},
                                {"--context", settings.context},
                                {"--batch-size", settings.batch_size},
                                {"--reproduce", settings.reproduce.value_or(-1)}});
}

}  // namespace example
