#pragma once

#include <string>
#include <string_view>

namespace spikeguard::logs {

/// JSON as logs have it, made into JSON as parsers want it.
struct JsonText {
  /// The values at the start of the text, as the elements of one array. NaN and infinity are
  /// quoted, and the brackets that a cut left open are closed after the last whole element.
  std::string array;
  bool cut_off = false;
  /// Where something other than an object or an array follows them, or the size of the text.
  std::size_t end = 0;
};

/// Throws InputError if the nesting passes the limit.
JsonText tidy_json(std::string_view text);

}  // namespace spikeguard::logs
