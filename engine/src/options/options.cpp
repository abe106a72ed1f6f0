#include "spikeguard/detail/options.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <span>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

constexpr int options_version = 1;

// Each in the order of its enum. Stored files hold these names, so none may change.
constexpr auto action_spellings =
    std::to_array<std::string_view>({"observe", "clip", "zero", "skip", "rollback", "raise"});
constexpr auto event_kind_spellings =
    std::to_array<std::string_view>({"spike", "non_finite", "drift", "level_shift"});
constexpr auto stop_spellings =
    std::to_array<std::string_view>({"none", "end_of_data", "uneven_data", "requested"});

constexpr auto cause_spellings =
    std::to_array<std::string_view>({"hardware", "samples", "data", "state", "recipe"});

template <class Enum>
Enum enum_from_spelling(std::string_view name, std::span<const std::string_view> spellings,
                        std::string_view what) {
  const auto found = std::ranges::find(spellings, name);
  if (found != spellings.end()) return static_cast<Enum>(found - spellings.begin());
  throw InputError(fmt::format("\"{}\" is not {}; there are {}", excerpt(name), what,
                               fmt::join(spellings, ", ")));
}

template <class T>
void require_option(bool holds, std::string_view name, const T& value, std::string_view rule) {
  if (!holds) throw InputError(fmt::format("{} is {}, but must be {}", name, value, rule));
}

void require_action(std::optional<Action> action, const std::string& name,
                    std::initializer_list<Action> allowed) {
  if (!action || std::ranges::find(allowed, *action) != allowed.end()) return;
  std::vector<std::string_view> names;
  for (const Action each : allowed) names.push_back(to_string(each));
  require_option(false, name, to_string(*action), fmt::format("one of {}", fmt::join(names, ", ")));
}

void validate_signal(const Signal& signal) {
  using enum Action;
  const std::string prefix = printable(signal.prefix);
  validate(signal.options.detector, prefix);
  if (signal.name == grad_norm_name) {
    require_action(signal.options.on_spike, prefix + "on_spike",
                   {observe, clip, skip, rollback, raise});
  } else {
    require_action(signal.options.on_spike, prefix + "on_spike", {observe, skip, rollback, raise});
  }
  require_action(signal.options.on_drift, prefix + "on_drift", {observe, rollback, raise});
  require_action(signal.options.on_level_shift, prefix + "on_level_shift",
                 {observe, rollback, raise});
}

Json action_to_json(std::optional<Action> action) {
  return action ? Json(to_string(*action)) : Json();
}

Json signal_to_json(const SignalOptions& signal) {
  Json json = detector_options_to_json(signal.detector);
  json["on_spike"] = action_to_json(signal.on_spike);
  json["on_drift"] = action_to_json(signal.on_drift);
  json["on_level_shift"] = action_to_json(signal.on_level_shift);
  return json;
}

Action action_field(const Fields& fields, std::string_view key) {
  const std::string name = fields.text(key);
  try {
    return parse_action(name);
  } catch (const InputError&) {
    fields.refuse(key, "an action: observe, clip, zero, skip, rollback or raise");
  }
}

void read_action(const Fields& fields, std::string_view key, std::optional<Action>& target) {
  if (fields.has(key)) {
    target = action_field(fields, key);
  } else if (fields.json().contains(key)) {
    target.reset();
  }
}

void read_signal(const Fields& fields, SignalOptions& signal) {
  fields.allow_only({"window", "threshold", "warmup", "finite_only", "mode", "atol", "rtol", "rule",
                     "on_spike", "on_drift", "on_level_shift"});
  read_detector_options(fields, signal.detector);
  read_action(fields, "on_spike", signal.on_spike);
  read_action(fields, "on_level_shift", signal.on_level_shift);
  if (fields.has("on_drift")) signal.on_drift = action_field(fields, "on_drift");
}

void read_budget(const Fields& fields, SkipBudget& budget) {
  fields.allow_only({"in_a_row", "share", "window"});
  fields.read("in_a_row", budget.in_a_row);
  fields.read("share", budget.share);
  fields.read("window", budget.window);
}

void read_rollback_options(const Fields& fields, RollbackOptions& rollback) {
  fields.allow_only({"lookback", "max_attempts", "probation", "lr_scale", "lr_batches"});
  fields.read("lookback", rollback.lookback);
  fields.read("max_attempts", rollback.max_attempts);
  fields.read("probation", rollback.probation);
  fields.read("lr_scale", rollback.lr_scale);
  fields.read("lr_batches", rollback.lr_batches);
}

void read_recovery_options(const Fields& fields, RecoveryOptions& recovery) {
  fields.allow_only({"budget", "max_attempts", "signal"});
  fields.read("budget", recovery.budget);
  fields.read("max_attempts", recovery.max_attempts);
  fields.read("signal", recovery.signal);
}

void apply_lightning_preset(GuardOptions& options) {
  options.loss = {.detector = DetectorOptions::lightning(), .on_spike = Action::raise};
  options.grad_norm.on_spike = Action::observe;
  options.lookback = 1;
}

}  // namespace

std::string_view to_string(Action action) {
  return action_spellings.at(static_cast<std::size_t>(action));
}

std::string_view to_string(Cause cause) {
  return cause_spellings.at(static_cast<std::size_t>(cause));
}

std::string_view to_string(EventKind kind) {
  return event_kind_spellings.at(static_cast<std::size_t>(kind));
}

std::string_view to_string(Stop stop) { return stop_spellings.at(static_cast<std::size_t>(stop)); }

Action parse_action(std::string_view name) {
  return enum_from_spelling<Action>(name, action_spellings, "an action");
}

Cause parse_cause(std::string_view name) {
  return enum_from_spelling<Cause>(name, cause_spellings, "a cause");
}

EventKind parse_event_kind(std::string_view name) {
  return enum_from_spelling<EventKind>(name, event_kind_spellings, "a kind of event");
}

std::vector<Signal> signals_of(const GuardOptions& options) {
  std::vector<Signal> signals{{std::string(loss_name), "loss.", options.loss},
                              {std::string(grad_norm_name), "grad_norm.", options.grad_norm}};
  for (const auto& [name, signal] : options.signals) {
    signals.push_back({name, "signals." + name + ".", signal});
  }
  return signals;
}

bool detail::asks_for_rollback(const GuardOptions& options) {
  return options.on_non_finite_gradient == Action::rollback ||
         std::ranges::any_of(signals_of(options), [](const Signal& signal) {
           const SignalOptions& actions = signal.options;
           return actions.on_spike == Action::rollback || actions.on_drift == Action::rollback ||
                  actions.on_level_shift == Action::rollback;
         });
}

void validate(const GuardOptions& options) {
  for (const auto& [name, signal] : options.signals) {
    if (name.empty() || name == loss_name || name == grad_norm_name || name == weights_name) {
      throw InputError(fmt::format("signals cannot have one named \"{}\"", name));
    }
  }
  for (const Signal& signal : signals_of(options)) validate_signal(signal);
  require_action(options.on_non_finite_gradient, "on_non_finite_gradient",
                 {Action::zero, Action::skip, Action::rollback, Action::raise});
  if (const auto norm = options.max_grad_norm) {
    require_option(*norm > 0 && std::isfinite(*norm), "max_grad_norm", *norm, "finite and above 0");
  }
  const auto at_least = [](int least, std::string_view name, int value) {
    require_option(value >= least, name, value, fmt::format("at least {}", least));
  };
  const auto is_share = [](std::string_view name, double value) {
    require_option(value > 0 && value <= 1, name, value, "above 0 and at most 1");
  };
  at_least(0, "lookback", options.lookback);
  at_least(0, "budget.in_a_row", options.budget.in_a_row);
  is_share("budget.share", options.budget.share);
  at_least(1, "budget.window", options.budget.window);
  at_least(0, "rollback.lookback", options.rollback.lookback);
  at_least(1, "rollback.max_attempts", options.rollback.max_attempts);
  at_least(0, "rollback.probation", options.rollback.probation);
  is_share("rollback.lr_scale", options.rollback.lr_scale);
  at_least(0, "rollback.lr_batches", options.rollback.lr_batches);
  const RecoveryOptions& recovery = options.recovery;
  require_option(recovery.budget >= 0 && std::isfinite(recovery.budget), "recovery.budget",
                 recovery.budget, "finite and at least 0");
  at_least(1, "recovery.max_attempts", recovery.max_attempts);
  require_option(recovery.signal.empty() || options.signals.contains(recovery.signal),
                 "recovery.signal", excerpt(recovery.signal), "named in the option signals");
}

Json options_to_json(const GuardOptions& options) {
  Json signals = Json::object();
  for (const auto& [name, signal] : options.signals) signals[name] = signal_to_json(signal);
  const SkipBudget& budget = options.budget;
  const RollbackOptions& rollback = options.rollback;
  return {{"version", options_version},
          {"loss", signal_to_json(options.loss)},
          {"grad_norm", signal_to_json(options.grad_norm)},
          {"signals", signals},
          {"on_non_finite_gradient", to_string(options.on_non_finite_gradient)},
          {"max_grad_norm", options.max_grad_norm ? json_number(*options.max_grad_norm) : Json()},
          {"lookback", options.lookback},
          {"budget",
           {{"in_a_row", budget.in_a_row}, {"share", budget.share}, {"window", budget.window}}},
          {"rollback",
           {{"lookback", rollback.lookback},
            {"max_attempts", rollback.max_attempts},
            {"probation", rollback.probation},
            {"lr_scale", rollback.lr_scale},
            {"lr_batches", rollback.lr_batches}}}};
}

void read_options(const Json& json, GuardOptions& options) {
  const Fields fields(json);
  // A file written by hand may leave the version out.
  if (fields.has("version")) fields.version(options_version);
  fields.allow_only({"version", "preset", "on_spike", "loss", "grad_norm", "signals",
                     "on_non_finite_gradient", "max_grad_norm", "lookback", "budget", "rollback",
                     "watch", "recover", "recovery"});
  GuardOptions result = options;
  if (fields.has("preset")) {
    if (fields.text("preset") != "lightning") fields.refuse("preset", "\"lightning\"");
    apply_lightning_preset(result);
  }
  if (fields.has("on_spike")) result.set_on_spike(action_field(fields, "on_spike"));
  if (fields.has("loss")) read_signal(fields.object("loss"), result.loss);
  if (fields.has("grad_norm")) read_signal(fields.object("grad_norm"), result.grad_norm);
  if (fields.has("signals")) {
    const Fields signals = fields.object("signals");
    for (const auto& item : signals.json().items()) {
      read_signal(signals.object(item.key()), result.signals[item.key()]);
    }
  }
  if (fields.has("on_non_finite_gradient")) {
    result.on_non_finite_gradient = action_field(fields, "on_non_finite_gradient");
  }
  fields.read("max_grad_norm", result.max_grad_norm);
  fields.read("lookback", result.lookback);
  fields.read("watch", result.watch);
  fields.read("recover", result.recover);
  if (fields.has("recovery")) read_recovery_options(fields.object("recovery"), result.recovery);
  if (fields.has("budget")) read_budget(fields.object("budget"), result.budget);
  if (fields.has("rollback")) read_rollback_options(fields.object("rollback"), result.rollback);
  validate(result);
  options = std::move(result);
}

std::string options_file_text(const GuardOptions& options) {
  return dump_json(options_to_json(options), 2) + "\n";
}

GuardOptions GuardOptions::lightning() {
  GuardOptions options;
  apply_lightning_preset(options);
  return options;
}

void GuardOptions::set_on_spike(Action action) {
  using enum Action;
  require_action(action, "on_spike", {observe, zero, skip, rollback, raise});
  if (action != zero) loss.on_spike = action;
  if (action != observe) on_non_finite_gradient = action;
}

void GuardOptions::load(const std::filesystem::path& file) {
  const std::string text = read_text_file(file);
  try {
    read_options(parse_json(text, "it"), *this);
  } catch (const InputError& error) {
    throw InputError(fmt::format("options file {}: {}", printable(file.string()), error.what()));
  }
}

}  // namespace spikeguard
