#include <cstdint>
#include <memory>
#include <utility>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "backends.hpp"
#include "bindings.hpp"
#include "recovery/checkpoints.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard::python {
namespace {

using OptionalPath = std::optional<std::filesystem::path>;

// `run` holds what an options file cannot: "data_order" and "enabled".
GuardOptions run_options(const OptionalPath& config, std::string_view json, std::string_view run,
                         const OptionalPath& directory, const OptionalPath& excluded) {
  GuardOptions options = options_from(config, json);
  options.directory = directory.value_or("");
  options.excluded = excluded.value_or("");
  const Json parsed = parse_json(run, "the options");
  const Fields fields(parsed);
  fields.read("enabled", options.enabled);
  if (fields.has("data_order")) {
    const Fields order = fields.object("data_order");
    order.allow_only({"seed", "global_batch_size", "data_size"});
    order.read("seed", options.data_order.seed);
    order.read("global_batch_size", options.data_order.global_batch_size);
    order.read("data_size", options.data_order.data_size);
  }
  options.log = [](std::string_view text) {
    nb::module_::import_("spikeguard._errors").attr("report")(to_text(text));
  };
  return options;
}

/// A guard with the communicator that must outlive it, and its checkpoints.
struct OwnedGuard {
  OwnedGuard(nb::object backend, const GuardOptions& options, std::int64_t every, int keep)
      : communicator(communicator_from(std::move(backend))),
        guard(*communicator, options),
        checkpoints(guard, *communicator, every, keep) {}

  std::unique_ptr<Communicator> communicator;
  Guard guard;
  Checkpoints checkpoints;
};

// `raise` is returned like any other verdict, so that Python can undo the batch first.
nb::object check_batch(OwnedGuard& self, nb::object gradients, bool can_retry, std::string origin,
                       bool scaler_can_back_off) {
  const auto lent = gradients.is_none() ? nullptr : gradients_from(std::move(gradients));
  try {
    const Verdict verdict = self.guard.check({.gradients = lent.get(),
                                              .can_retry = can_retry,
                                              .origin = std::move(origin),
                                              .scaler_can_back_off = scaler_can_back_off});
    if (verdict.retry) return nb::none();
    return verdict_fields(verdict);
  } catch (const TrainingSpikeException& raised) {
    nb::dict fields = verdict_fields(raised.verdict());
    fields["raised"] = to_text(raised.what());
    return fields;
  }
}

std::vector<std::pair<std::string, double>> logged_readings(const OwnedGuard& self) {
  std::vector<std::pair<std::string, double>> values;
  for (const Reading& reading : self.guard.readings()) {
    if (reading.value) values.emplace_back(reading.signal, *reading.value);
    if (reading.expected) values.emplace_back(reading.signal + "_expected", *reading.expected);
    if (reading.limit) values.emplace_back(reading.signal + "_limit", *reading.limit);
  }
  return values;
}

nb::object restored_fields(const std::optional<Restored>& restored) {
  if (!restored) return nb::none();
  return nb::make_tuple(to_bytes(restored->shared), to_bytes(restored->own), restored->rank_count);
}

void bind_options(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<GuardOptions>(module, "GuardOptions")
      .def("asks_for_rollback", &asks_for_rollback)
      .def("signals",
           [](const GuardOptions& self) {
             std::vector<std::string> names;
             names.reserve(self.signals.size());
             for (const auto& [name, signal] : self.signals) names.push_back(name);
             return names;
           })
      .def("to_json", [](const GuardOptions& self) { return dump_json(options_to_json(self), 2); });
  module.def("run_options", &run_options, "config"_a.none(), "json"_a, "run"_a,
             "directory"_a.none(), "excluded"_a.none());
}

}  // namespace

void bind_guard(nb::module_& module) {
  using namespace nb::literals;
  bind_options(module);
  nb::class_<OwnedGuard>(module, "Guard")
      .def(nb::init<nb::object, const GuardOptions&, std::int64_t, int>(), "communicator"_a.none(),
           "options"_a, "every"_a, "keep"_a)
      .def("position",
           [](const OwnedGuard& self) {
             const Position& at = self.guard.position();
             return nb::make_tuple(at.batch, at.step, at.epoch, at.batch_in_epoch);
           })
      .def("next_is_excluded",
           [](const OwnedGuard& self) {
             return self.guard.is_excluded(self.guard.position().batch);
           })
      .def("readings", &logged_readings)
      .def("observe", [](OwnedGuard& self, std::string_view signal, double value,
                         double weight) { self.guard.observe(signal, value, weight); })
      .def("check", &check_batch, "gradients"_a.none(), "can_retry"_a, "origin"_a,
           "scaler_can_back_off"_a)
      .def("pass_over", [](OwnedGuard& self) { return verdict_fields(self.guard.pass_over()); })
      .def("end_of_data", [](OwnedGuard& self) { return verdict_fields(self.guard.end_of_data()); })
      .def("end_epoch", [](OwnedGuard& self) { self.guard.end_epoch(); })
      .def("request_stop", [](OwnedGuard& self) { self.guard.request_stop(); })
      .def("fail", [](OwnedGuard& self, std::string_view message) { self.guard.fail(message); })
      .def("leave", [](OwnedGuard& self) { self.guard.leave(); })
      .def("meet", [](OwnedGuard& self) { self.guard.meet(); })
      .def("save", [](const OwnedGuard& self) { return self.guard.save(); })
      .def("load", [](OwnedGuard& self, std::string_view state) { self.guard.load(state); })
      .def("checkpoint_due", [](const OwnedGuard& self) { return self.checkpoints.due(); })
      .def("save_checkpoint",
           [](OwnedGuard& self, const nb::bytes& shared, const nb::bytes& own, bool finite) {
             self.checkpoints.save(view_of(shared), view_of(own), finite);
           })
      .def("resume", [](OwnedGuard& self) { return restored_fields(self.checkpoints.resume()); })
      .def("roll_back", [](OwnedGuard& self, std::int64_t to_batch) {
        return restored_fields(self.checkpoints.roll_back({.to_batch = to_batch}));
      });
}

}  // namespace spikeguard::python
