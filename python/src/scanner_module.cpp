// The extension spikeguard._scanner. It is apart from _engine because it needs an OpenMP runtime,
// and the loader settles which one when an extension is imported. _scan.py imports this at the
// first scan, when PyTorch has brought its own, and so the two share their threads.

#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "plain_bytes.hpp"
#include "spikeguard/detail/step_scan.hpp"
#include "spikeguard/detail/training_state.hpp"
#include "tensor_views.hpp"

namespace spikeguard::python {
namespace {

using detail::StepScan;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::vector<double> copy_of(std::span<const double> values) {
  return {values.begin(), values.end()};
}

auto tuple_of(const ScanResult& result) {
  return std::tuple(result.norm, result.non_finite, result.first_non_finite);
}

// A count of tensors, the number of their placement, and the copies of each element.
using Group = std::tuple<std::size_t, int, double>;
// A signal's number, then the number or the place of its value, and the same for its weight.
using Term = std::tuple<std::size_t, double, std::int64_t, double, std::int64_t>;

void start_step(StepScan& scan, const TensorViews& gradients, const std::vector<Group>& given,
                const TensorViews& fetched) {
  std::vector<detail::GradientGroup> groups;
  groups.reserve(given.size());
  for (const auto& [tensors, placement, copies] : given) {
    groups.push_back({tensors, static_cast<Placement>(placement), copies});
  }
  scan.start(gradients.views(), groups, fetched.views());
}

// `outputs` are the sums and the flag.
bool add_up(StepScan& scan, nb::handle forecast, const std::vector<Term>& given,
            std::size_t first_sample, const TensorViews& outputs) {
  std::vector<detail::Term> terms;
  terms.reserve(given.size());
  for (const auto& [signal, value, value_place, weight, weight_place] : given) {
    terms.push_back({signal, {value, value_place}, {weight, weight_place}});
  }
  return scan.add_up(from_bytes<detail::Forecast>(forecast), terms, first_sample,
                     outputs.views().front());
}

void bind_step_scan(nb::module_& module) {
  nb::class_<StepScan>(module, "StepScan")
      .def(nb::init<>())
      .def("set_threads", &StepScan::set_threads)
      .def("start", &start_step, WithoutGil())
      .def("add_up", &add_up)
      .def("judge",
           [](StepScan& self, const TensorViews& outputs) { self.judge(outputs.views().back()); })
      .def("finish", &StepScan::finish, WithoutGil())
      .def("result",
           [](const StepScan& self, int placement) {
             return tuple_of(self.result(static_cast<Placement>(placement)));
           })
      .def("values", [](const StepScan& self) { return copy_of(self.values()); })
      .def("tally",
           [](const StepScan& self) { return nb::bytes(&self.tally(), sizeof self.tally()); });
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const char* name = dynamic_cast<const InputError*>(&error) != nullptr ? "InputError" : "Error";
    PyErr_SetString(nb::module_::import_("spikeguard._errors").attr(name).ptr(), error.what());
  }
}

void bind_scanner(nb::module_& module) {
  using namespace nb::literals;
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);

  nb::class_<TensorViews>(module, "Views")
      .def(nb::init<const nb::list&, nb::handle, const nb::tuple&, nb::handle, nb::handle,
                    const nb::callable&>(),
           "items"_a, "array_type"_a, "tensor_types"_a, "distributed_type"_a.none(),
           "exchange"_a.none(), "stream_of"_a, nb::keep_alive<1, 2>())
      .def("refused", &TensorViews::refused);

  module.def("describe_slow_path", &detail::describe_slow_path);
  module.def(
      "copy_and_scan",
      [](const TensorViews& from, const TensorViews& to, int threads) {
        return detail::copy_and_scan(from.views(), to.views(), threads);
      },
      WithoutGil());

  nb::class_<Scanner>(module, "Scanner")
      .def(nb::init<>())
      .def("set_threads", &Scanner::set_threads)
      .def(
          "scan",
          [](Scanner& self, const TensorViews& tensors) {
            return tuple_of(self.scan(tensors.views()));
          },
          WithoutGil())
      .def("norms", [](const Scanner& self) { return copy_of(self.norms()); })
      .def(
          "zero_non_finite",
          [](Scanner& self, const TensorViews& tensors) { self.zero_non_finite(tensors.views()); },
          WithoutGil())
      .def(
          "scale",
          [](Scanner& self, const TensorViews& tensors, double factor) {
            self.scale(tensors.views(), factor);
          },
          WithoutGil());
  bind_step_scan(module);
}

}  // namespace
}  // namespace spikeguard::python

NB_MODULE(_scanner, module) { spikeguard::python::bind_scanner(module); }
