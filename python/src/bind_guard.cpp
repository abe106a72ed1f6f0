#include <memory>
#include <utility>

#include <nanobind/stl/filesystem.h>

#include "guard_backends.hpp"
#include "spikeguard/detail/options.hpp"

// The guarded run and its options. All of it runs with the interpreter's lock held.
namespace spikeguard::python {
namespace {

// A base class, so that these are made before the run that uses them.
struct Backends {
  Backends(nb::object given_communicator, nb::handle given_adapter, nb::handle given_store)
      : adapter(given_adapter), store(given_store.is_none() ? nullptr : store_of(given_store)) {
    if (given_communicator.is_none()) {
      communicator = std::make_unique<SingleProcess>();
    } else {
      communicator = std::make_unique<PythonCommunicator>(std::move(given_communicator));
    }
  }

  std::unique_ptr<Communicator> communicator;
  PythonAdapter adapter;
  std::unique_ptr<CheckpointStore> store;
};

// From a `Saving` of _torch/saving.py.
detail::RunSettings settings_from(nb::handle saving, CheckpointStore* store, bool tensorboard) {
  return {.checkpoint_every = nb::cast<std::int64_t>(saving.attr("checkpoint_every")),
          .keep_checkpoints = nb::cast<int>(saving.attr("keep_checkpoints")),
          .owns_checkpoints = nb::cast<bool>(saving.attr("has_checkpoints")),
          .store = store,
          .store_keeps_all = nb::cast<bool>(saving.attr("is_distributed")),
          .snapshot_every = nb::cast<std::int64_t>(saving.attr("snapshot_every")),
          .snapshot_memory = nb::cast<std::optional<std::uint64_t>>(saving.attr("snapshot_memory")),
          .tensorboard = tensorboard};
}

// The function stays with the adapter, where Python can collect a cycle through it.
GuardOptions with_on_event(GuardOptions options, nb::handle adapter) {
  if (adapter.attr("on_event").is_none()) return options;
  options.on_event = [adapter](const Event& event) {
    try {
      adapter.attr("announce")(event_fields(event));
    } catch (const nb::python_error& error) {
      throw Error(nb::cast<std::string>(error.type().attr("__name__")) + ": " +
                  nb::str(error.value()).c_str());
    }
  };
  return options;
}

struct PythonRun : Backends, detail::GuardedRun {
  PythonRun(nb::object given_communicator, nb::handle given_adapter, const GuardOptions& options,
            nb::handle saving, nb::handle given_store, bool tensorboard)
      : Backends(std::move(given_communicator), given_adapter, given_store),
        GuardedRun(*communicator, adapter, with_on_event(options, given_adapter),
                   settings_from(saving, store.get(), tensorboard)) {}
};

nb::object step_run(PythonRun& run, nb::handle pass) {
  if (pass.is_none()) return to_verdict(run.step());
  return to_verdict(run.step([pass](bool probed) { return nb::cast<std::string>(pass(probed)); }));
}

DataOrder data_order_from(const Fields& fields) {
  fields.allow_only({"seed", "global_batch_size", "data_size"});
  DataOrder order;
  fields.read("seed", order.seed);
  fields.read("global_batch_size", order.global_batch_size);
  fields.read("data_size", order.data_size);
  return order;
}

detail::Claim claim_named(std::string_view name) {
  return name == "next_batch" ? detail::Claim::has_next_batch : detail::Claim::has_same_gradients;
}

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
  if (fields.has("data_order")) options.data_order = data_order_from(fields.object("data_order"));
  options.log = [](std::string_view text) {
    nb::module_::import_("spikeguard._errors").attr("report")(to_text(text));
  };
  return options;
}

void bind_options(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<GuardOptions>(module, "GuardOptions")
      .def_ro("recover", &GuardOptions::recover)
      .def("may_intervene", &detail::may_intervene)
      .def("reads_gradients", &detail::reads_gradients)
      .def("asks_for_rollback", &detail::asks_for_rollback)
      .def("signals", [](const GuardOptions& self) {
        std::vector<std::string> names;
        names.reserve(self.signals.size());
        for (const auto& [name, signal] : self.signals) names.push_back(name);
        return names;
      });
  module.def("run_options", &run_options, "config"_a.none(), "json"_a, "run"_a,
             "directory"_a.none(), "excluded"_a.none());
}

}  // namespace

void bind_guard(nb::module_& module) {
  using namespace nb::literals;
  bind_options(module);
  nb::class_<PythonRun>(module, "GuardedRun")
      .def(nb::init<nb::object, nb::handle, const GuardOptions&, nb::handle, nb::handle, bool>(),
           "communicator"_a.none(), "adapter"_a, "options"_a, "saving"_a, "store"_a.none(),
           "tensorboard"_a)
      .def("start", &PythonRun::start)
      .def("next_epoch", &PythonRun::next_epoch)
      .def("begin_loop", &PythonRun::begin_loop)
      .def("next_batch",
           [](PythonRun& self, nb::handle loop) {
             PythonCursor cursor(loop);
             return self.next_batch(cursor);
           })
      .def("note_data_order",
           [](PythonRun& self, std::string_view order) {
             self.note_data_order(data_order_from(Fields(parse_json(order, "the data order"))));
           })
      .def("finish_epochs", &PythonRun::finish_epochs)
      .def("finish", &PythonRun::finish)
      .def("note_exit", &PythonRun::note_exit, nb::arg().none())
      .def("save_checkpoint", &PythonRun::save_checkpoint)
      .def("folder", &PythonRun::folder)
      .def("stopped", &PythonRun::stopped)
      .def("open_batch", &PythonRun::open_batch)
      .def("batch_is_open", &PythonRun::batch_is_open)
      .def("leaves_out_next", &PythonRun::leaves_out_next)
      .def("counts_as_step",
           [](const PythonRun& self, std::int64_t excluded_batch) {
             return self.counts_as_step({.batch = excluded_batch, .excluded = true});
           })
      .def("excluded_so_far", &PythonRun::excluded_so_far)
      .def("returns", [](const PythonRun& self) { return self.guard().rollbacks(); })
      .def("why_outdated", [](const PythonRun& self,
                              std::string_view state) { return self.guard().why_outdated(state); })
      .def("drop",
           [](PythonRun& self, std::string_view reason) { return to_verdict(self.drop(reason)); })
      .def("pass_over", [](PythonRun& self) { return to_verdict(self.pass_over()); })
      .def(
          "check",
          [](PythonRun& self, nb::handle runner) {
            PythonBatch batch(runner);
            return to_verdict(self.check(runner.is_none() ? nullptr : &batch));
          },
          "rerun"_a = nb::none())
      .def("step", &step_run, "run_pass"_a.none())
      .def("run",
           [](PythonRun& self, nb::handle runner) {
             PythonBatch batch(runner);
             return to_verdict(self.step(batch));
           })
      .def("discard_batch", &PythonRun::discard_batch)
      .def("meet", [](PythonRun& self) { self.guard().meet(); })
      .def("average_pass", &PythonRun::average_pass)
      .def("claim", [](PythonRun& self, std::string_view name,
                       bool holds) { self.claim(claim_named(name), holds); })
      .def("take_claim", [](PythonRun& self,
                            std::string_view name) { return self.take_claim(claim_named(name)); })
      .def("log", &PythonRun::log)
      .def("sync_log", &PythonRun::sync_log)
      .def("tell", &PythonRun::tell)
      .def("require_finite_state", &PythonRun::require_finite_state)
      .def("non_finite_state", &PythonRun::non_finite_state)
      .def("withdraw_exemptions", &PythonRun::withdraw_exemptions)
      .def("load_state", &PythonRun::load_state)
      .def("save_state", [](const PythonRun& self) { return self.guard().save(); })
      .def("position",
           [](const PythonRun& self) {
             const Position& at = self.guard().position();
             return nb::make_tuple(at.batch, at.step, at.epoch, at.batch_in_epoch);
           })
      .def("end_epoch", [](PythonRun& self) { self.guard().end_epoch(); })
      .def("announce_change", [](PythonRun& self) { self.guard().announce_change(); })
      .def("request_stop", [](PythonRun& self) { self.guard().request_stop(); })
      .def("fail", [](PythonRun& self, std::string_view message) { self.guard().fail(message); })
      .def("leave", [](PythonRun& self) { self.guard().leave(); });
}

}  // namespace spikeguard::python
