#include "recovery/saved_state.hpp"

#include <algorithm>
#include <vector>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

constexpr int guard_state_version = 1;

std::vector<BatchRange> ranges_before(const Exclusions& exclusions, std::int64_t batch) {
  return exclusions.ranges_in({0, batch - 1});
}

Json rollbacks_before(const Exclusions& exclusions, std::int64_t batch) {
  Json rollbacks = Json::array();
  for (const RollbackLine* line : exclusions.rollbacks()) {
    const Rollback& rollback = line->rollback;
    if (rollback.excluded.first >= batch) continue;
    rollbacks.push_back(Json::array(
        {rollback.excluded.first, rollback.excluded.last, rollback.lr_scale, rollback.lr_batches}));
  }
  return rollbacks;
}

// What tells one history from another: the returns and caps, and how many batches lost samples.
Json recoveries_before(const Exclusions& exclusions, std::int64_t batch) {
  using enum RecoveryLine::Kind;
  Json turns = Json::array();
  for (const auto kind : {go_back, cap}) {
    for (const RecoveryLine* line : exclusions.recoveries(kind, batch)) {
      turns.push_back({line->batch, line->event.batch, line->attempt, line->cap.value_or(0)});
    }
  }
  return {{"turns", turns}, {"thinned", exclusions.recoveries(samples, batch).size()}};
}

std::optional<std::string> unfollowed_recovery(const Fields& state, const Exclusions& exclusions) {
  const Json in_force = recoveries_before(exclusions, state.integer("batch"));
  const Json none = recoveries_before(exclusions, 0);
  const Fields followed = state.has("followed") ? state.object("followed") : Fields(none);
  const Json& known = followed.array("turns");
  for (const Json& turn : in_force["turns"]) {
    if (std::find(known.begin(), known.end(), turn) != known.end()) continue;
    return fmt::format("it does not follow the return or cap at batch {}", dump_json(turn[0]));
  }
  if (followed.integer("thinned") >= in_force["thinned"]) return std::nullopt;
  return "it has trained on samples that were dropped later";
}

std::vector<BatchRange> honoured_ranges(const Fields& state) {
  std::vector<BatchRange> ranges;
  for (const Json& pair : state.array("excluded")) {
    if (!pair.is_array() || pair.size() != 2 || !pair[0].is_number_integer() ||
        !pair[1].is_number_integer()) {
      state.refuse("excluded", "a list of ranges");
    }
    ranges.push_back({pair[0].get<std::int64_t>(), pair[1].get<std::int64_t>()});
  }
  return ranges;
}

// A line that was only deleted leaves no trace, so it takes an include line to outdate a state.
std::optional<std::int64_t> first_taken_back(const std::vector<BatchRange>& left_out,
                                             const Exclusions& exclusions) {
  for (const BatchRange range : left_out) {
    for (const BatchRange part : exclusions.ever_included().ranges_in(range)) {
      const std::int64_t batch = exclusions.trained_from(part.first);
      if (batch <= part.last) return batch;
    }
  }
  return std::nullopt;
}

// Excluding a rollback's batches again does not bring back its cut in the learning rate.
bool has_lost_its_cut(const Json& rollback, const Json& in_force, const Exclusions& exclusions) {
  return rollback.is_array() && rollback.size() == 4 && rollback[0].is_number_integer() &&
         rollback[2] != 1 && rollback[3] != 0 &&
         std::find(in_force.begin(), in_force.end(), rollback) == in_force.end() &&
         exclusions.ever_included().range_around(rollback[0].get<std::int64_t>());
}

}  // namespace

Json data_order_json(const DataOrder& order) {
  Json json = Json::object();
  if (order.seed) json["seed"] = *order.seed;
  if (order.global_batch_size) json["global_batch_size"] = *order.global_batch_size;
  if (order.data_size) json["data_size"] = *order.data_size;
  return json;
}

Json state_frame(int rank, int ranks, const DataOrder& order, const Position& position,
                 const Exclusions& exclusions) {
  Json excluded = Json::array();
  for (const BatchRange& range : ranges_before(exclusions, position.batch)) {
    excluded.push_back(Json::array({range.first, range.last}));
  }
  Json frame{{"version", guard_state_version},
             {"rank", rank},
             {"rank_count", ranks},
             {"data_order", data_order_json(order)},
             {"batch", position.batch},
             {"step", position.step},
             {"epoch", position.epoch},
             {"batch_in_epoch", position.batch_in_epoch},
             {"excluded", excluded},
             {"rollbacks", rollbacks_before(exclusions, position.batch)}};
  const Json followed = recoveries_before(exclusions, position.batch);
  if (followed != recoveries_before(exclusions, 0)) frame["followed"] = followed;
  return frame;
}

Json parse_state(std::string_view text) {
  Json json = parse_json(text, "the guard's state");
  Fields(json).version(guard_state_version);
  return json;
}

Position saved_position(const Fields& state) {
  const auto count = [&](std::string_view key) {
    if (state.integer(key) < 0) state.refuse(key, "at least 0");
    return state.integer(key);
  };
  return {count("batch"), count("step"), count("epoch"), count("batch_in_epoch")};
}

std::optional<DataOrder> saved_shown_order(const Fields& state) {
  if (!state.has("shown_order")) return std::nullopt;
  const Fields saved = state.object("shown_order");
  DataOrder order;
  for (const auto& [key, member] : data_order_fields) saved.read(key, order.*member);
  return order;
}

void require_saved_order(const Fields& state, const DataOrder& order) {
  const Fields saved = state.object("data_order");
  const Json present = data_order_json(order);
  for (const auto& item : present.items()) {
    if (!saved.has(item.key()) || saved.at(item.key()) == item.value()) continue;
    throw InputError(fmt::format("it was saved with {} {}, but this run has {}", item.key(),
                                 excerpt(dump_json(saved.at(item.key()))),
                                 dump_json(item.value())));
  }
}

std::optional<std::string> why_state_is_outdated(const Fields& state,
                                                 const Exclusions& exclusions) {
  const std::int64_t batch = saved_position(state).batch;
  const std::vector<BatchRange> honoured = honoured_ranges(state);
  for (const BatchRange& range : ranges_before(exclusions, batch)) {
    const auto cover = std::ranges::lower_bound(honoured, range.first, {}, &BatchRange::last);
    const bool starts_covered = cover != honoured.end() && cover->first <= range.first;
    if (starts_covered && cover->last >= range.last) continue;
    return fmt::format("it has trained on batch {}, which was excluded later",
                       starts_covered ? cover->last + 1 : range.first);
  }
  if (const auto included = first_taken_back(honoured, exclusions)) {
    return fmt::format("it has left out batch {}, which was included later", *included);
  }
  const Json& known = state.array("rollbacks");
  const Json in_force = rollbacks_before(exclusions, batch);
  for (const Json& rollback : known) {
    if (!has_lost_its_cut(rollback, in_force, exclusions)) continue;
    return fmt::format("it follows the rollback of batches {}-{}, which was taken back",
                       dump_json(rollback[0]), excerpt(dump_json(rollback[1])));
  }
  for (const Json& rollback : in_force) {
    if (std::find(known.begin(), known.end(), rollback) != known.end()) continue;
    return fmt::format("it does not follow the rollback that excluded batches {}-{}",
                       dump_json(rollback[0]), dump_json(rollback[1]));
  }
  return unfollowed_recovery(state, exclusions);
}

}  // namespace spikeguard
