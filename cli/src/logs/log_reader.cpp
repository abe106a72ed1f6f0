#include "logs/log_reader.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "spikeguard/errors.hpp"

namespace spikeguard::logs {

struct LogReader::Impl {
  std::ifstream file;
  std::vector<std::string> header;
  Columns columns{.format = "csv", .step = "step", .loss = "loss", .grad_norm = "grad_norm"};
  std::int64_t rows = 0;
  std::int64_t last_step = 0;

  bool read(std::vector<std::string>& cells) {
    std::string line;
    if (!std::getline(file, line)) return false;
    cells.clear();
    std::istringstream text(line);
    for (std::string cell; std::getline(text, cell, ',');) cells.push_back(cell);
    return true;
  }
};

std::vector<std::string> format_names() { return {"csv"}; }

LogReader::LogReader(const std::filesystem::path& path, ReadOptions options)
    : impl_(std::make_unique<Impl>()) {
  impl_->file.open(path);
  if (!options.loss.empty()) impl_->columns.loss = options.loss;
  if (!impl_->read(impl_->header)) throw InputError("cannot read " + path.string());
}

LogReader::~LogReader() = default;

const Columns& LogReader::columns() const { return impl_->columns; }

bool LogReader::next(Row& row) {
  for (std::vector<std::string> cells; impl_->read(cells);) {
    const auto value = [&](const std::string& name) -> std::optional<double> {
      const std::size_t at = std::ranges::find(impl_->header, name) - impl_->header.begin();
      if (at >= cells.size() || cells[at].empty()) return std::nullopt;
      return std::strtod(cells[at].c_str(), nullptr);
    };
    row = {{value(columns().loss), value(columns().grad_norm)}};
    if (!row.loss && !row.grad_norm) continue;
    row.step = static_cast<std::int64_t>(value("step").value_or(impl_->rows));
    row.restart = impl_->rows++ > 0 && row.step < impl_->last_step;
    impl_->last_step = row.step;
    return true;
  }
  return false;
}

}  // namespace spikeguard::logs
