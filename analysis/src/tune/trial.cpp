// Which steps of the logs are healthy, and what one setting flags in them.

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "tune/search.hpp"

namespace spikeguard::analysis {
namespace {

constexpr std::size_t most_samples = 2048;
// More ranks add time, and tell little that these do not.
constexpr std::size_t most_rank_columns = 16;

double median_of(std::vector<double>& values) {
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>(values.size() / 2);
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// Calls `take(row, judgement)` for each value of the column. A restart gets a fresh detector.
template <class Take>
void judge_column(const Series& log, const Column& column, const Detector& fresh, Take take) {
  Detector detector = fresh;
  auto restart = log.restarts.begin();
  for (std::size_t row = 0; row < column.size(); ++row) {
    if (restart != log.restarts.end() && *restart == row) {
      detector = fresh;
      ++restart;
    }
    if (column[row]) take(row, detector.update(*column[row]));
  }
}

}  // namespace

KnownFaults::KnownFaults(std::span<const Series> logs) : logs_(logs) {
  for (std::size_t log = 0; log < logs.size(); ++log) {
    healthy_.emplace_back(logs[log].rows(), true);
    // No threshold changes what becomes of these, and the guard keeps them from doing harm.
    const auto leave_out_non_finite = [this](const Column& column) {
      for (std::size_t row = 0; row < column.size(); ++row) {
        if (column[row] && !std::isfinite(*column[row])) healthy_.back()[row] = false;
      }
    };
    for (const SignalSeries& signal : logs[log].signals) {
      leave_out_non_finite(signal.values);
      std::ranges::for_each(signal.ranks, leave_out_non_finite);
    }
  }
}

std::vector<std::size_t> KnownFaults::rows_with(std::size_t log, BatchRange steps) const {
  const Series& series = logs_[log];
  std::vector<std::size_t> rows;
  // Between two restarts, the steps are in order.
  for (std::size_t part = 0; part <= series.restarts.size(); ++part) {
    const std::size_t begin = part > 0 ? series.restarts[part - 1] : 0;
    const std::size_t end = part < series.restarts.size() ? series.restarts[part] : series.rows();
    const std::int64_t* all = series.steps.data();
    auto row =
        static_cast<std::size_t>(std::lower_bound(all + begin, all + end, steps.first) - all);
    for (; row < end && all[row] <= steps.last; ++row) rows.push_back(row);
  }
  return rows;
}

bool KnownFaults::add(const BadSteps& bad) {
  const std::size_t after = bad.source == BadSteps::Source::user ? recovery_rows : 0;
  bool found = false;
  for (std::size_t log = 0; log < logs_.size(); ++log) {
    if (bad.log.value_or(log) != log) continue;
    std::vector<std::size_t> rows = rows_with(log, bad.steps);
    for (const std::size_t row : rows) {
      const std::size_t end = std::min(row + 1 + after, logs_[log].rows());
      for (std::size_t at = row; at < end; ++at) healthy_[log][at] = false;
    }
    found = found || !rows.empty();
    if (rows.empty() || bad.source == BadSteps::Source::ignored) continue;
    faults_.push_back({log, bad.steps, bad.source});
    rows_.push_back(std::move(rows));
  }
  return found;
}

Trial::Trial(std::span<const Series> logs, const KnownFaults& faults, std::string signal, int ranks)
    : logs_(logs), faults_(&faults), signal_(std::move(signal)), ranks_(ranks) {
  for (std::size_t log = 0; log < logs.size(); ++log) {
    const auto found = std::ranges::find(logs[log].signals, signal_, &SignalSeries::name);
    if (found == logs[log].signals.end()) continue;
    Part part{.log = log, .mean = &found->values};
    if (ranks > 1) {
      const std::size_t columns =
          std::min({found->ranks.size(), static_cast<std::size_t>(ranks), most_rank_columns});
      for (std::size_t i = 0; i < columns; ++i) {
        part.own.push_back(&found->ranks[i * found->ranks.size() / columns]);
      }
      if (part.own.empty()) part.own.push_back(part.mean);
    }
    for (std::size_t row = 0; row < logs[log].rows(); ++row) {
      if (found->values[row] && faults.is_healthy(log, row)) part.healthy.push_back(row);
    }
    const std::size_t count = part.healthy.size();
    part.fitted = count - static_cast<std::size_t>(held_out_share * static_cast<double>(count));
    std::vector<double> sizes;
    for (std::size_t i = 0; i < count; i += 1 + count / most_samples) {
      part.sampled.push_back(part.healthy[i]);
      sizes.push_back(std::abs(*found->values[part.healthy[i]]));
    }
    if (count > 0) part.median_size = median_of(sizes);
    fitted_steps_ += part.fitted;
    held_out_steps_ += count - part.fitted;
    parts_.push_back(std::move(part));
  }
}

double Trial::ranks_per_column() const {
  double most = 1;
  for (const Part& part : parts_) {
    if (!part.own.empty()) most = std::max(most, ranks_ / static_cast<double>(part.own.size()));
  }
  return most;
}

std::vector<double> Trial::alarms_in(const Part& part, const DetectorOptions& options,
                                     std::vector<double>& margins) const {
  const Series& log = logs_[part.log];
  std::vector<double> alarms(log.rows());
  auto sample = part.sampled.begin();
  judge_column(log, *part.mean, Detector(options), [&](std::size_t row, const Judgement& judged) {
    if (judged.event) alarms[row] = 1;
    if (sample == part.sampled.end() || *sample != row) return;
    ++sample;
    const double margin = std::abs(judged.limit - judged.expected);
    if (std::isfinite(margin)) margins.push_back(margin);
  });
  for (const Column* column : part.own) {
    // The ranks that are not in the log would raise such alarms too, at other steps.
    const double weight = ranks_ / static_cast<double>(part.own.size());
    judge_column(log, *column, Detector(options, ranks_),
                 [&](std::size_t row, const Judgement& judged) {
                   if (judged.event && judged.event != EventKind::drift) alarms[row] = weight;
                 });
  }
  return alarms;
}

Setting Trial::run(const DetectorOptions& options) const {
  const std::vector<BadSteps>& faults = faults_->faults();
  Setting setting{.window = options.window,
                  .threshold = options.threshold,
                  .caught = std::vector<bool>(faults.size())};
  // Logs differ in scale, so their margins meet in a geometric mean.
  double log_spike = 0;
  double log_size = 0;
  double weights = 0;
  for (const Part& part : parts_) {
    std::vector<double> margins;
    const std::vector<double> alarms = alarms_in(part, options, margins);
    for (std::size_t i = 0; i < part.healthy.size(); ++i) {
      (i < part.fitted ? setting.fitted_alarms : setting.held_out_alarms) +=
          alarms[part.healthy[i]];
    }
    for (std::size_t fault = 0; fault < faults.size(); ++fault) {
      if (faults[fault].log != part.log) continue;
      setting.caught[fault] = std::ranges::any_of(faults_->rows_of(fault),
                                                  [&](std::size_t row) { return alarms[row] > 0; });
    }
    if (margins.empty()) continue;
    const auto weight = static_cast<double>(part.healthy.size());
    log_spike += weight * std::log(median_of(margins));
    log_size += weight * std::log(part.median_size);
    weights += weight;
  }
  constexpr double blind = std::numeric_limits<double>::infinity();
  setting.spike = weights > 0 ? std::exp(log_spike / weights) : blind;
  setting.spike_share = setting.spike / std::exp(log_size / weights);
  return setting;
}

}  // namespace spikeguard::analysis
