#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace spikeguard {

/// Which direction is good: `min` for a loss, `max` for an accuracy.
enum class Mode { min, max };

/// `adaptive` is spikeguard's rule; `lightning` is that of Lightning's SpikeDetection.
enum class Rule { adaptive, lightning };

enum class EventKind { spike, non_finite, drift, level_shift };

struct DetectorOptions {
  /// How many recent values the spread is measured over.
  int window = 1024;
  /// How far past the expected value a spike is, in standard deviations.
  double threshold = 6.0;
  /// How many values are seen before a finite one can be flagged.
  int warmup = 4;
  /// Whether every NaN or infinity is an event. If not, only an infinity in the bad direction is.
  bool finite_only = true;
  Mode mode = Mode::min;
  /// A spike must also be this far from the expected value...
  std::optional<double> atol;
  /// ...and this share of it away. Unset: 4% at the default threshold.
  std::optional<double> rtol;
  Rule rule = Rule::adaptive;

  /// Lightning's rule with Lightning's defaults.
  static DetectorOptions lightning();

  bool operator==(const DetectorOptions&) const = default;
};

/// What a detector makes of one value.
struct Judgement {
  /// Empty for an ordinary value.
  std::optional<EventKind> event;
  /// The prediction from earlier values; NaN when there are none. For a drift, the level it left.
  double expected = 0;
  /// The value past which an event begins; infinite in the bad direction during warmup.
  double limit = 0;
  /// The smallest `threshold` under which this value would have passed.
  double score = 0;
  /// For a drift or level shift, how many values ago it began.
  std::int64_t age = 0;
};

/// A running mean and variance detector for one signal; docs/detector.md gives the rule.
///
/// A plain value: it copies, compares, saves and loads. It allocates only when it is built,
/// copied or loaded, and is not thread-safe.
class Detector {
 public:
  /// `ranks` says how many such detectors judge each batch side by side; the limit widens with
  /// it, so that their false alarms together stay rare. Throws InputError for a bad option.
  explicit Detector(const DetectorOptions& options = {}, int ranks = 1);
  Detector(const Detector& other);
  Detector(Detector&& other) noexcept;
  Detector& operator=(const Detector& other);
  Detector& operator=(Detector&& other) noexcept;
  ~Detector();

  /// Judges a value against the earlier ones, and changes nothing.
  Judgement judge(double value) const;
  /// Judges a value, then learns from it.
  Judgement update(double value);

  const DetectorOptions& options() const;

  /// What has been learnt, as versioned JSON text.
  std::string save() const;
  /// Takes over saved state and keeps its own options, so that a retuned run goes on from what was
  /// learnt. Throws InputError and stays as it was if the text cannot be used.
  void load(std::string_view state);

  bool operator==(const Detector& other) const;

 private:
  friend class SignalScorer;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace spikeguard
