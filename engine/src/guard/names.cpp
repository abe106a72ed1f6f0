#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "guard/options_json.hpp"
#include "spikeguard/verdict.hpp"
#include "support/text.hpp"

namespace spikeguard {
namespace {

// Each in the order of its enum. Stored files hold these names, so none may change.
constexpr auto action_spellings =
    std::to_array<std::string_view>({"observe", "clip", "zero", "skip", "rollback", "raise"});
constexpr auto event_kind_spellings =
    std::to_array<std::string_view>({"spike", "non_finite", "drift", "level_shift"});
constexpr auto stop_spellings =
    std::to_array<std::string_view>({"none", "end_of_data", "uneven_data", "requested"});

template <class Enum>
Enum enum_from_spelling(std::string_view name, std::span<const std::string_view> spellings,
                        std::string_view what) {
  const auto found = std::ranges::find(spellings, name);
  if (found != spellings.end()) return static_cast<Enum>(found - spellings.begin());
  throw InputError(fmt::format("\"{}\" is not {}; there are {}", excerpt(name), what,
                               fmt::join(spellings, ", ")));
}

}  // namespace

std::string_view to_string(Action action) {
  return action_spellings.at(static_cast<std::size_t>(action));
}

std::string_view to_string(EventKind kind) {
  return event_kind_spellings.at(static_cast<std::size_t>(kind));
}

std::string_view to_string(Stop stop) { return stop_spellings.at(static_cast<std::size_t>(stop)); }

Action parse_action(std::string_view name) {
  return enum_from_spelling<Action>(name, action_spellings, "an action");
}

EventKind parse_event_kind(std::string_view name) {
  return enum_from_spelling<EventKind>(name, event_kind_spellings, "a kind of event");
}

}  // namespace spikeguard
