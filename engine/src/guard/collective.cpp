#include "spikeguard/detail/adapter.hpp"

#include <algorithm>
#include <exception>

#include <fmt/format.h>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

// An outcome travels as its text followed by one of these.
constexpr char outcome_done = 'd';
constexpr char outcome_bad_input = 'i';
constexpr char outcome_failed = 'f';

std::string outcome_of(const std::function<std::string()>& work) {
  try {
    return work() + outcome_done;
  } catch (const InputError& error) {
    return std::string(error.what()) + outcome_bad_input;
  } catch (const std::exception& error) {
    return std::string(error.what()) + outcome_failed;
  }
}

std::string result_of(std::string outcome, const std::string& error_prefix = {}) {
  const char kind = outcome.back();
  outcome.pop_back();
  if (kind == outcome_bad_input) throw InputError(error_prefix + outcome);
  if (kind == outcome_failed) throw Error(error_prefix + outcome);
  return outcome;
}

void require_same_fields(const Json& mine, const Json& reference, const std::string& name) {
  if (mine == reference) return;
  if (mine.is_object() && reference.is_object()) {
    for (const Json* side : {&reference, &mine}) {
      for (const auto& item : side->items()) {
        require_same_fields(mine.value(item.key(), Json()), reference.value(item.key(), Json()),
                            name.empty() ? item.key() : name + "." + item.key());
      }
    }
    return;
  }
  throw InputError(
      fmt::format("the option {} is {}, but {} on rank 0; all ranks need the same options",
                  printable(name), excerpt(dump_json(mine)), excerpt(dump_json(reference))));
}

}  // namespace

void on_every_rank(Communicator& communicator, const std::function<void()>& work) {
  const auto outcomes = communicator.all_gather(outcome_of([&] {
    work();
    return std::string();
  }));
  const bool unanimous =
      std::ranges::all_of(outcomes, [&](const auto& outcome) { return outcome == outcomes[0]; });
  for (std::size_t rank = 0; rank < outcomes.size(); ++rank) {
    if (outcomes[rank].back() == outcome_done) continue;
    result_of(outcomes[rank], unanimous ? "" : fmt::format("rank {}: ", rank));
  }
}

std::string on_rank_zero(Communicator& communicator, const std::function<std::string()>& work) {
  return result_of(communicator.broadcast(communicator.rank() == 0 ? outcome_of(work) : ""));
}

void require_same_options(Communicator& communicator, std::string_view json) {
  const std::string reference = communicator.broadcast(std::string(json));
  on_every_rank(communicator, [&] {
    require_same_fields(parse_json(json, "the options"), parse_json(reference, "the options"), "");
  });
}

}  // namespace spikeguard
