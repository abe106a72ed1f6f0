#include <utility>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "record/run_log.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::python {
namespace {

void write_row(RunLog& log, std::int64_t batch, std::optional<std::int64_t> step,
               std::vector<std::pair<std::string, double>> values, std::string events) {
  log.write({batch, step, std::move(values), std::move(events)});
}

}  // namespace

void bind_files(nb::module_& module) {
  using namespace nb::literals;
  module.def("replace_file", &replace_file);
  module.def("read_text",
             [](const std::filesystem::path& file) { return to_text(read_text_file(file)); });
  nb::class_<RunLog>(module, "RunLog")
      .def(nb::init<const std::filesystem::path&, std::int64_t, bool>())
      .def("write", &write_row, "batch"_a, "step"_a.none(), "values"_a, "events"_a)
      .def("sync", &RunLog::sync);
}

}  // namespace spikeguard::python
