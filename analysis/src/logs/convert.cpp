#include <cmath>
#include <iterator>
#include <ostream>

#include <fmt/format.h>

#include "analysis/log_reader.hpp"
#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

void append_cell(fmt::memory_buffer& line, const std::optional<double>& value) {
  line.push_back(',');
  if (!value) return;
  // The sign of a NaN means nothing, and not every reader takes "-nan".
  fmt::format_to(std::back_inserter(line), "{}", std::isnan(*value) ? std::abs(*value) : *value);
}

}  // namespace

void write_converted(LogReader& reader, std::ostream& out) {
  out << "step,loss,grad_norm";
  for (const std::string& signal : reader.columns().signals) out << ',' << csv_text(signal);
  out << '\n';
  fmt::memory_buffer line;
  for (Row row; out && reader.next(row); line.clear()) {
    fmt::format_to(std::back_inserter(line), "{}", row.step);
    append_cell(line, row.loss);
    append_cell(line, row.grad_norm);
    for (const auto& value : row.signals) append_cell(line, value);
    line.push_back('\n');
    out.write(line.data(), static_cast<std::streamsize>(line.size()));
  }
  if (!out.flush()) throw Error("cannot write the converted log");
}

}  // namespace spikeguard::logs
