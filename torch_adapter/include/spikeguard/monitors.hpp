#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace c10 {
struct IValue;
}
namespace torch::nn {
class Module;
}

namespace spikeguard {

struct MonitorOptions {
  /// Measure every so many steps; 0 for never.
  std::int64_t every = 0;
  /// `act/<module>`, the mean over tokens of the L2 norm of the module's input along its last
  /// dimension, and `act_max`, the largest absolute value that enters or leaves a module.
  bool activations = true;
  /// `norm/<parameter>`, the mean L2 norm along the last dimension.
  bool parameter_norms = true;
  /// `norm/<buffer>`, likewise.
  bool buffers = false;
  /// `grad/<parameter>`, the L2 norm of the whole gradient.
  bool gradient_norms = true;
  /// An `act_max` above this gives a warning.
  double warn_above = 1000;
};

/// The largest finite absolute activation, and the module that it entered or left.
struct ActivationPeak {
  double value = 0;
  std::string module;
};

/// This rank's measurements of one batch.
struct MonitorReport {
  /// By name. What has no floating-point value, such as an embedding's input, is left out.
  std::vector<std::pair<std::string, double>> values;
  std::optional<ActivationPeak> peak;
  /// One line if `peak` is above `warn_above`, else empty.
  std::string warning;
};

/// Measures activations, parameters and gradients of an unchanged model. It changes no result and
/// draws no random number. Not collective and not thread-safe; the model must outlive it.
class Monitors {
 public:
  /// Measures the activations of the forward passes that this thread runs while it lives.
  class Watch {
   public:
    /// Forgets the activations of earlier watches. One at a time, and `monitors` must outlive it.
    explicit Watch(Monitors& monitors);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    Monitors& monitors_;
  };

  /// Throws InputError, naming the field, for an option that cannot be used.
  Monitors(const torch::nn::Module& model, MonitorOptions options);
  Monitors(const Monitors&) = delete;
  Monitors& operator=(const Monitors&) = delete;
  ~Monitors();

  bool due(std::int64_t step) const;
  /// Every name that a report can hold, apart from those given to `add`.
  std::vector<std::string> names() const;

  /// Measures a value of your choice as `act/<name>`, during a watch; otherwise does nothing.
  /// Tuples, lists and dictionaries give `act/<name>[0]` and `act/<name>.<key>`.
  void add(std::string_view name, const c10::IValue& value);

  /// The activations since the last watch began, and the parameters and gradients as they are now:
  /// call it after `backward`, before the gradients are clipped or cleared. Waits for the GPU.
  MonitorReport report();

  /// The largest peak of all reports.
  const std::optional<ActivationPeak>& largest() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace spikeguard
