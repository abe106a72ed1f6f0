#pragma once

// Times two pieces of work against each other, and prints results for run.py to collect.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

namespace spikeguard::bench {

using Work = std::function<void()>;

/// Medians: the seconds of one call of each, and the ratio of the two within a round.
struct Paired {
  double ours = 0;
  double peer = 0;
  double ratio = 0;
};

inline double median(std::vector<double> values) {
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>(values.size() / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

inline double seconds_per_call(const Work& work, int calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < calls; ++call) work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
}

/// A round times `calls` calls of each, back to back, so both meet the same load and clock speed.
/// They take turns to go first, and one round before the others is not counted.
inline Paired time_paired(const Work& ours, const Work& peer, int rounds, int calls = 1) {
  std::vector<double> our_times;
  std::vector<double> peer_times;
  std::vector<double> ratios;
  for (int round = 0; round <= rounds; ++round) {
    const bool we_lead = round % 2 == 0;
    const double first = seconds_per_call(we_lead ? ours : peer, calls);
    const double second = seconds_per_call(we_lead ? peer : ours, calls);
    if (round == 0) continue;
    our_times.push_back(we_lead ? first : second);
    peer_times.push_back(we_lead ? second : first);
    ratios.push_back(our_times.back() / peer_times.back());
  }
  return {median(our_times), median(peer_times), median(ratios)};
}

/// One line, with tabs: key, case, ours, peer, ours over peer.
inline void print_result(const std::string& key, const std::string& label, const Paired& result) {
  std::printf("%s\t%s\t%.6g\t%.6g\t%.6g\n", key.c_str(), label.c_str(), result.ours, result.peer,
              result.ratio);
  std::fflush(stdout);
}

/// Keeps the compiler from dropping the work that made a value.
template <class T>
void keep(const T& value) {
  asm volatile("" : : "g"(&value) : "memory");
}

}  // namespace spikeguard::bench
