#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace spikeguard {

struct JsonFlaw {
  /// Goes after the text's name, as in "is not valid JSON (...)".
  std::string message;
  /// The text is sound as far as it goes. A typing error fails before the end.
  bool ends_early = false;
};

/// The first reason not to parse `text`: bad syntax, a repeated key, or deep nesting.
std::optional<JsonFlaw> find_json_flaw(std::string_view text);

}  // namespace spikeguard
