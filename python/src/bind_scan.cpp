#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "tensor_views.hpp"

namespace spikeguard::python {
namespace {

std::vector<double> copy_of(std::span<const double> values) {
  return {values.begin(), values.end()};
}

nb::tuple scan_views(Scanner& scanner, const TensorViews& tensors, const TensorViews* scalars) {
  ScanResult result;
  {
    const nb::gil_scoped_release others_may_run;
    result = scanner.scan(tensors.views(),
                          scalars != nullptr ? scalars->views() : std::span<const TensorView>());
  }
  return nb::make_tuple(result.norm, result.non_finite, result.first_non_finite);
}

}  // namespace

void bind_scan(nb::module_& module) {
  using namespace nb::literals;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<TensorViews>(module, "Views")
      .def(nb::init<const nb::list&, nb::handle, const nb::tuple&, nb::handle,
                    const nb::callable&>(),
           "items"_a, "array_type"_a, "tensor_types"_a, "exchange"_a.none(), "stream_of"_a,
           nb::keep_alive<1, 2>())
      .def("refused", &TensorViews::refused);

  nb::class_<Scanner>(module, "Scanner")
      .def(nb::init<>())
      .def("set_threads", &Scanner::set_threads)
      .def("scan", &scan_views, "tensors"_a, "scalars"_a.none())
      .def("norms", [](const Scanner& self) { return copy_of(self.norms()); })
      .def("scalars", [](const Scanner& self) { return copy_of(self.scalars()); })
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
}

}  // namespace spikeguard::python
