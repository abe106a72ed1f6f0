#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/errors.hpp"

namespace c10 {
struct IValue;
}
namespace torch::nn {
class Module;
}

namespace spikeguard {

/// Where a NaN or an infinity was born.
struct Finding {
  /// In an operator, in either direction; in what the model was given or holds; or, where nothing
  /// earlier is known, in a value that was checked.
  enum class Source { forward, backward, input, parameter, buffer, output, loss };

  Source source = Source::forward;
  /// The forward operator, such as "aten::log", or a custom Function. Where the source is no
  /// operator, the one that first read the value, if any did.
  std::string op;
  /// The autograd node, such as "LogBackward0", in the backward pass.
  std::string node;
  /// A module's path, or a NamedScope; empty for the model itself.
  std::string module;
  /// Whether `op` ran in `module`. If not, it ran after it; or before any, where that is empty.
  bool exact = false;
  /// Inside a NamedScope, the module within it that ran last, if any did.
  std::string after;
  /// The input, parameter, buffer or output, such as "batch.audio[1]".
  std::string key;
  /// Which of the operator's or node's outputs, counted from 0.
  int output = 0;
  std::vector<std::int64_t> shape;
  std::int64_t nans = 0;
  std::int64_t infinities = 0;
  /// The first few elements that are NaN or, where none is, infinite.
  std::vector<std::vector<std::int64_t>> indices;
  /// What else is known, such as the operator that turned this infinity into NaN.
  std::string note;
};

/// One line, safe for a terminal.
std::string describe(const Finding& finding);

/// What a DetectAnomaly that stops throws.
class AnomalyError : public Error {
 public:
  explicit AnomalyError(Finding finding);
  const Finding& finding() const { return *finding_; }

 private:
  std::shared_ptr<const Finding> finding_;
};

struct AnomalyOptions {
  /// Throw AnomalyError from the next `check_` call, or from `backward`. Off, only record.
  bool stop = true;
  /// Called inside the operator that is blamed, perhaps on an autograd thread: the place for a
  /// breakpoint. It is called again if the model discards those values and others follow.
  std::function<void(const Finding&)> on_finding;
};

/// While it lives, checks every operator that this thread runs, and every backward pass that this
/// thread starts. It changes no result and draws no random number. It waits for the GPU after each
/// operator. Destroy it on the thread that made it; the model must outlive it.
///
/// An infinity that may be a mask is blamed only once it does harm, and a NaN or infinity that the
/// model throws away itself (`where`, `masked_fill`, `nan_to_num`) is not blamed.
class DetectAnomaly {
 public:
  explicit DetectAnomaly(const torch::nn::Module& model, AnomalyOptions options = {});
  DetectAnomaly(const DetectAnomaly&) = delete;
  DetectAnomaly& operator=(const DetectAnomaly&) = delete;
  /// Never throws. A finding that was to stop the run and never could goes to standard error.
  ~DetectAnomaly();

  /// Declares what the forward pass is about to read, so that a fault in it is blamed by key. This
  /// and `check_output` take a tensor, or tuples, lists and dictionaries of them to any depth.
  void check_input(const c10::IValue& value, std::string_view key = "batch");
  /// A NaN or an infinity in it is a fault; -inf that was put there as a mask is not.
  void check_output(const c10::IValue& value, std::string_view key = "output");
  /// Any NaN or infinity in it is a fault. `loss.backward()` checks the same.
  void check_loss(const c10::IValue& loss);

  std::optional<Finding> finding() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Says where the operators in its lifetime run, for those that use no parameter. While no probe
/// or monitor is on, it costs one thread-local read.
///
///     spikeguard::NamedScope scope(*this);            // blocks.2.attn
///     spikeguard::NamedScope scope(*this, "scores");  // blocks.2.attn.scores
///     spikeguard::NamedScope scope("loss");           // added to the enclosing scope's name
class NamedScope {
 public:
  explicit NamedScope(const torch::nn::Module& module, std::string_view label = {});
  explicit NamedScope(std::string_view label);
  NamedScope(const NamedScope&) = delete;
  NamedScope& operator=(const NamedScope&) = delete;
  ~NamedScope();

 private:
  std::uint64_t id_;
};

}  // namespace spikeguard
