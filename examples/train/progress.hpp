#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "settings.hpp"
#include "spikeguard/anomaly.hpp"
#include "spikeguard/guard.hpp"
#include "spikeguard/monitors.hpp"

// What spikeguard-train tells its user.
namespace example {

struct Outcome {
  std::filesystem::path folder;
  spikeguard::Position position;
  spikeguard::Stop stop = spikeguard::Stop::none;
  int rollbacks = 0;
  std::optional<double> val_loss;
  std::optional<spikeguard::ActivationPeak> largest_activation;
  int ranks = 1;
  std::uint64_t weights_hash = 0;
  std::optional<spikeguard::RecoverySummary> recovery;
};

void print_step(const Settings& settings, std::int64_t step, const spikeguard::Verdict& verdict,
                double learning_rate, std::optional<double> val_loss);
void remove_summary(const Settings& settings);
/// Writes summary.json, and prints the same in a line.
void sum_up(const Outcome& outcome);
void print_reproduction(const std::string& recorded, int rank, std::span<const double> losses,
                        const std::optional<spikeguard::Finding>& finding);

}  // namespace example
