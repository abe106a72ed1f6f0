#include <new>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "spikeguard/detail/lightning_rule.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard::python {
namespace {

DetectorOptions detector_options_from(std::string_view text) {
  const Json json = parse_json(text, "the options");
  const Fields fields(json);
  fields.allow_only(
      {"window", "threshold", "warmup", "finite_only", "mode", "atol", "rtol", "rule"});
  DetectorOptions options;
  read_detector_options(fields, options);
  return options;
}

nb::tuple judgement_fields(const Judgement& judgement) {
  std::optional<std::string_view> event;
  if (judgement.event) event = to_string(*judgement.event);
  return nb::make_tuple(event, judgement.expected, judgement.limit, judgement.score);
}

}  // namespace

void bind_detector(nb::module_& module) {
  nb::class_<Detector>(module, "Detector")
      .def("__init__",
           [](Detector* self, std::string_view options, int ranks) {
             new (self) Detector(detector_options_from(options), ranks);
           })
      .def("judge",
           [](const Detector& self, double value) { return judgement_fields(self.judge(value)); })
      .def("update",
           [](Detector& self, double value) { return judgement_fields(self.update(value)); })
      .def("save", &Detector::save)
      .def("load", &Detector::load);

  nb::class_<LightningRule>(module, "LightningRule")
      .def("__init__",
           [](LightningRule* self, std::string_view options) {
             new (self) LightningRule(detector_options_from(options));
           })
      .def("is_spike",
           [](const LightningRule& self, double value, std::int64_t index) {
             return self.judge(value, index).event.has_value();
           })
      .def("accept", &LightningRule::accept)
      .def("last", &LightningRule::last)
      .def("window", &LightningRule::window)
      .def("restore", [](LightningRule& self, double last, const std::vector<double>& window) {
        self.restore(last, window);
      });
}

}  // namespace spikeguard::python
