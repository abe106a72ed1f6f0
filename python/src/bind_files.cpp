#include <utility>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "record/exclusion_file.hpp"
#include "record/run_log.hpp"
#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::python {
namespace {

using FirstAndLast = std::pair<std::int64_t, std::int64_t>;

nb::tuple read_exclusion_file(const std::filesystem::path& path) {
  const ExclusionRecord record = read_exclusions(exclusion_path(path));
  std::vector<FirstAndLast> ranges;
  for (const BatchRange range : record.exclusions.ranges()) {
    ranges.emplace_back(range.first, range.last);
  }
  std::vector<std::string> lines;
  for (std::size_t index = 0; index < record.exclusions.lines().size(); ++index) {
    if (record.exclusions.is_superseded(index)) continue;
    lines.push_back(dump_json(line_to_json(record.exclusions.lines()[index])));
  }
  return nb::make_tuple(ranges, lines, record.warnings);
}

void exclude_ranges(const std::filesystem::path& path, const std::vector<FirstAndLast>& ranges,
                    const std::string& note) {
  std::vector<ExclusionLine> lines;
  lines.reserve(ranges.size());
  for (const auto& [first, last] : ranges) {
    // Read back as a line of the file would be, which checks the range.
    lines.push_back(line_from_json(line_to_json(ExcludeLine{{first, last}, note})));
  }
  ExclusionFile(exclusion_path(path), {}).append(lines);
}

void write_row(RunLog& log, std::int64_t batch, std::optional<std::int64_t> step,
               std::vector<std::pair<std::string, double>> values, std::string events) {
  log.write({batch, step, std::move(values), std::move(events)});
}

}  // namespace

void bind_files(nb::module_& module) {
  using namespace nb::literals;
  module.def("read_exclusions", &read_exclusion_file);
  module.def("exclude", &exclude_ranges);
  module.def("replace_file", [](const std::filesystem::path& file, std::string_view text) {
    real_files().replace(file, text);
  });
  module.def("read_text", [](const std::filesystem::path& file) {
    return to_text(to_plain_utf8(real_files().read(file)));
  });
  nb::class_<RunLog>(module, "RunLog")
      .def(nb::init<const std::filesystem::path&, std::int64_t, bool>())
      .def("write", &write_row, "batch"_a, "step"_a.none(), "values"_a, "events"_a)
      .def("sync", &RunLog::sync);
}

}  // namespace spikeguard::python
