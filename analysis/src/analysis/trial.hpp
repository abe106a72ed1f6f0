#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "analysis/known_faults.hpp"
#include "analysis/tune.hpp"

namespace spikeguard::analysis {

/// The end of each log is not fitted on.
inline constexpr double held_out_share = 0.3;

/// One signal of some logs, split into fitted and held-out steps, on which settings are tried.
class Trial {
 public:
  /// The logs and the faults must outlive this.
  Trial(std::span<const Series> logs, const KnownFaults& faults, std::string signal, int ranks);

  const std::string& signal() const { return signal_; }
  std::size_t fitted_steps() const { return fitted_steps_; }
  std::size_t held_out_steps() const { return held_out_steps_; }
  /// The most ranks that one column of the logs has to stand for.
  double ranks_per_column() const;

  /// Runs the engine's detectors over the logs. Many threads may call it at once.
  Setting run(const DetectorOptions& options) const;

 private:
  struct Part {
    std::size_t log = 0;
    const Column* mean = nullptr;
    // What the ranks' own detectors are run on; nothing for one rank.
    std::vector<const Column*> own;
    // The healthy rows that have a value. The first `fitted` of them are fitted on.
    std::vector<std::size_t> healthy;
    std::size_t fitted = 0;
    // A few of them, evenly spaced, at which the distance to the limit is taken.
    std::vector<std::size_t> sampled;
    double median_size = 0;
  };

  // How many alarms each row stands for; `margins` gets the distance to the limit at sampled rows.
  std::vector<double> alarms_in(const Part& part, const DetectorOptions& options,
                                std::vector<double>& margins) const;

  std::span<const Series> logs_;
  const KnownFaults* faults_;
  std::string signal_;
  int ranks_;
  std::vector<Part> parts_;
  std::size_t fitted_steps_ = 0;
  std::size_t held_out_steps_ = 0;
};

}  // namespace spikeguard::analysis
