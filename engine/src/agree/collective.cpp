#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/communicator.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/json.hpp"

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

void Communicator::sum_floats(std::span<float> values) {
  if (size() == 1) return;
  constexpr std::size_t piece_length = 1 << 20;  // bounds the copy in doubles
  std::vector<double> wide;
  for (std::size_t at = 0; at < values.size(); at += piece_length) {
    const auto piece = values.subspan(at, std::min(piece_length, values.size() - at));
    wide.assign(piece.begin(), piece.end());
    sum(wide);
    std::ranges::transform(wide, piece.begin(), [](double x) { return static_cast<float>(x); });
  }
}

bool Communicator::sum_cuda_floats(std::span<float> /*values*/) { return false; }

std::string Communicator::broadcast(std::string bytes) {
  if (rank() != 0) bytes.clear();
  return std::move(all_gather(bytes).front());
}

std::vector<std::string> Communicator::gather(std::string_view bytes) {
  auto parts = all_gather(bytes);
  if (rank() != 0) parts.clear();
  return parts;
}

std::string Communicator::scatter(const std::vector<std::string>& parts) {
  const auto lengths = detail::share_part_lengths(*this, parts);
  std::string joined;
  if (rank() == 0) {
    for (const auto& part : parts) joined += part;
  }
  const auto own = lengths.begin() + rank();
  const std::size_t start = std::accumulate(lengths.begin(), own, std::size_t{0});
  return broadcast(std::move(joined)).substr(start, *own);
}

namespace detail {

std::vector<std::size_t> share_part_lengths(Communicator& communicator,
                                            const std::vector<std::string>& parts) {
  const auto ranks = static_cast<std::size_t>(communicator.size());
  std::vector<double> values(ranks + 1);  // the lengths, then their count
  if (communicator.rank() == 0) {
    for (std::size_t i = 0; i < ranks && i < parts.size(); ++i) {
      values[i] = static_cast<double>(parts[i].size());
    }
    values.back() = static_cast<double>(parts.size());
  }
  communicator.sum(values);
  const auto count = static_cast<std::size_t>(values.back());
  if (count != ranks) {
    throw Error("scatter needs one part for each of " + std::to_string(ranks) +
                " ranks, but rank 0 has " + std::to_string(count));
  }
  return {values.begin(), values.end() - 1};
}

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

void report(const Communicator& communicator, const GuardOptions& options, std::string_view text) {
  if (communicator.rank() != 0) return;
  if (options.log) {
    options.log(text);
  } else {
    std::fputs(("spikeguard: " + std::string(text) + "\n").c_str(), stderr);
  }
}

}  // namespace detail
}  // namespace spikeguard
