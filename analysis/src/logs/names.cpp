#include "logs/names.hpp"

#include <fmt/format.h>

#include "logs/limits.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {

NameId Names::id(std::string_view text) {
  if (const auto known = find(text)) return *known;
  if (size() == limits::names) {
    throw InputError(fmt::format("it has more than the limit of {} names", limits::names));
  }
  text = text.substr(0, limits::name_bytes);
  names_.push_back({std::string(text), meaning_of(text)});
  return ids_[names_.back().text] = size() - 1;
}

std::optional<NameId> Names::find(std::string_view text) const {
  const auto found = ids_.find(text.substr(0, limits::name_bytes));
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

}  // namespace spikeguard::logs
