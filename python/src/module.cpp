#include <exception>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::python {
namespace {

void set_python_error(const char* name, const Error& error, const Verdict* verdict = nullptr) {
  const nb::object type = nb::module_::import_("spikeguard._errors").attr(name);
  const nb::object raised = type(to_text(error.what()));
  if (verdict != nullptr) raised.attr("verdict") = to_verdict(*verdict);
  PyErr_SetObject(type.ptr(), raised.ptr());
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    set_python_error("InputError", error);
  } catch (const RankFailure& error) {
    set_python_error("RankFailure", error);
  } catch (const TrainingSpikeException& error) {
    set_python_error("TrainingSpikeException", error, &error.verdict());
  } catch (const Error& error) {
    set_python_error("Error", error);
  }
}

}  // namespace

nb::str to_text(std::string_view text) {
  PyObject* decoded =
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::dict event_fields(const Event& event) {
  nb::dict fields;
  fields["kind"] = to_string(event.kind);
  fields["signal"] = to_text(event.signal);
  fields["action"] = to_string(event.action);
  fields["batch"] = event.batch;
  fields["since_batch"] = event.since_batch;
  fields["value"] = event.value;
  fields["expected"] = event.expected;
  fields["limit"] = event.limit;
  fields["ranks"] = event.ranks;
  fields["host"] = to_text(event.host);
  fields["micro_batch"] = event.micro_batch;
  fields["parameters"] = to_text(event.parameters);
  fields["origin"] = to_text(event.origin);
  fields["transient"] = event.transient;
  fields["remedy"] = to_text(event.remedy);
  fields["cause"] = event.cause ? nb::cast(to_string(*event.cause)) : nb::none();
  fields["dropped_samples"] = event.dropped_samples;
  fields["message"] = to_text(describe(event));
  return fields;
}

nb::object to_verdict(const Verdict& verdict) {
  nb::list events;
  for (const Event& event : verdict.events) events.append(event_fields(event));
  nb::dict fields;
  fields["batch"] = verdict.batch;
  fields["applied"] = verdict.applied;
  fields["action"] = to_string(verdict.action);
  fields["events"] = events;
  fields["loss"] = verdict.loss;
  fields["grad_norm"] = verdict.grad_norm;
  fields["lr_scale"] = verdict.lr_scale;
  fields["excluded"] = verdict.excluded;
  fields["overflow"] = verdict.overflow;
  fields["stop"] = verdict.stop == Stop::none ? nb::none() : nb::cast(to_string(verdict.stop));
  fields["rollback"] = nb::none();
  if (const auto& rollback = verdict.rollback) {
    fields["rollback"] = nb::make_tuple(rollback->to_batch, rollback->excluded.first,
                                        rollback->excluded.last, rollback->attempt);
  }
  fields["reason"] = to_text(verdict.reason);
  fields["cause"] = verdict.cause ? nb::cast(to_string(*verdict.cause)) : nb::none();
  fields["dropped_samples"] = verdict.dropped_samples;
  return nb::module_::import_("spikeguard._verdict").attr("verdict_from")(fields);
}

GuardOptions options_from(const std::optional<std::filesystem::path>& config,
                          std::string_view json) {
  GuardOptions options;
  if (config) options.load(*config);
  read_options(parse_json(json, "the options"), options);
  return options;
}

}  // namespace spikeguard::python

NB_MODULE(_engine, module) {
  using namespace spikeguard::python;
  // A training script's objects often outlive the interpreter's last collection.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  module.attr("version") = SPIKEGUARD_VERSION;
  module.def("replace_file", &spikeguard::replace_file);
  module.def("sync_name", &spikeguard::sync_name, nb::call_guard<nb::gil_scoped_release>());
  module.def("printable", [](const nb::str& text) {
    const nb::bytes bytes(text.attr("encode")("utf-8", "backslashreplace"));
    return spikeguard::printable({bytes.c_str(), bytes.size()});
  });
  module.def("read_text", [](const std::filesystem::path& file) {
    return to_text(spikeguard::read_text_file(file));
  });
  bind_analysis(module);
  bind_detector(module);
  bind_guard(module);
  bind_state(module);
}
