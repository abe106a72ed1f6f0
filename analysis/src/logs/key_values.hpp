#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "logs/names.hpp"

namespace spikeguard::logs {

/// A number in a line of text, with the words before it.
struct KeyValue {
  std::string key;  ///< empty if no word stands before it
  double value = 0;
  std::string_view word;  ///< in place of a number, for a key such as "run"
  std::size_t begin = 0;  ///< where the number stands
  std::size_t end = 0;
  Phase phase = Phase::unsaid;   ///< as the line has said so far: "Validation: loss 2.5"
  bool whole = false;            ///< written without decimals
  std::optional<double> out_of;  ///< the 200 of "50/200"
};

/// The one rule for every trainer's console: a number is named by the words before it. Takes time
/// in proportion to the line.
std::vector<KeyValue> find_key_values(std::string_view line);

}  // namespace spikeguard::logs
