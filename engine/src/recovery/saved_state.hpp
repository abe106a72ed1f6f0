#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/record.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

/// The parts of a guard's saved state that say where it stood, and under which data and record.
Json state_frame(int rank, int ranks, const DataOrder& order, const Position& position,
                 const Exclusions& exclusions);

Json data_order_json(const DataOrder& order);

/// Each of these throws InputError for a state that is damaged or too new.
Json parse_state(std::string_view text);
Position saved_position(const Fields& state);
/// What the run's first loader showed of its order.
std::optional<DataOrder> saved_shown_order(const Fields& state);
/// Also throws, naming the field, if the state was saved under another order.
void require_saved_order(const Fields& state, const DataOrder& order);
std::optional<std::string> why_state_is_outdated(const Fields& state, const Exclusions& exclusions);

}  // namespace spikeguard
