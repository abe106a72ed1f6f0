#include "spikeguard/communicator.hpp"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

#include "guard/scatter_parts.hpp"

namespace spikeguard {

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
  const auto lengths = share_part_lengths(*this, parts);
  std::string joined;
  if (rank() == 0) {
    for (const auto& part : parts) joined += part;
  }
  const auto own = lengths.begin() + rank();
  const std::size_t start = std::accumulate(lengths.begin(), own, std::size_t{0});
  return broadcast(std::move(joined)).substr(start, *own);
}

}  // namespace spikeguard
