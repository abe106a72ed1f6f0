#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "logs/vocabulary.hpp"

namespace spikeguard::logs {

using NameId = std::size_t;

struct Name {
  std::string text;
  Meaning meaning;
  /// How many values it has had, and the fewest characters that one of them took.
  std::int64_t values = 0;
  std::size_t narrowest = std::numeric_limits<std::size_t>::max();
};

/// Every name in a log, numbered in order of appearance, so that each is analysed once.
class Names {
 public:
  /// Adds the name if it is new. Throws InputError past the limit.
  NameId id(std::string_view text);
  std::optional<NameId> find(std::string_view text) const;

  Name& operator[](NameId id) { return names_[id]; }
  const Name& operator[](NameId id) const { return names_[id]; }
  std::size_t size() const { return names_.size(); }

 private:
  std::deque<Name> names_;
  std::unordered_map<std::string_view, NameId> ids_;
};

}  // namespace spikeguard::logs
