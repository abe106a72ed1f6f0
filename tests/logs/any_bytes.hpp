#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>

#include "analysis/log_reader.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs::test {

inline void require_promise(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(promise);
}

inline void require_printable(std::string_view text) {
  require_promise(std::ranges::none_of(text, [](char c) { return c >= 0 && c < ' ' && c != '\n'; }),
                  "a message has no control character");
}

/// Reads any bytes as a log, and throws if the reader breaks a promise. `mode` picks the options.
/// Returns the number of rows, which is 0 for a log that is refused.
inline std::size_t read_any_bytes(std::string_view bytes, std::size_t mode) {
  static const int file = ::memfd_create("log", 0);
  require_promise(::ftruncate(file, 0) == 0 && ::pwrite(file, bytes.data(), bytes.size(), 0) >= 0,
                  "the log can be written");
  ReadOptions options{.on_note = require_printable};
  if (mode % 8 == 1) options.format = format_names()[mode / 8 % format_names().size()];
  if (mode % 8 == 2) options.pattern = R"((?P<step>\d+)\D+(?P<loss>[\d.]+))";
  if (mode % 8 == 3) options.wait_for_more = [] { return false; };
  if (mode % 8 == 4) options.signals = {"epoch"};
  if (mode % 8 == 5) options.where = {"step=20"};
  std::size_t rows = 0;
  try {
    LogReader reader("/proc/self/fd/" + std::to_string(file), options);
    const Columns& columns = reader.columns();
    const auto has_value = [&](const Values& values) {
      require_promise(values.signals.size() == columns.signals.size(), "a row has every signal");
      return values.loss || values.grad_norm ||
             std::ranges::any_of(values.signals, [](auto value) { return value.has_value(); });
    };
    for (Row row; reader.next(row); ++rows) {
      require_promise(row.ranks.size() == static_cast<std::size_t>(columns.ranks),
                      "a row has every rank");
      require_promise(has_value(row) || std::ranges::any_of(row.ranks, has_value),
                      "a row has a value");
    }
  } catch (const InputError& error) {
    require_printable(error.what());
    return 0;
  }
  return rows;
}

}  // namespace spikeguard::logs::test
