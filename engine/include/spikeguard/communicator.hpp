#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace spikeguard {

/// How the ranks of a job reach each other. Every call but `rank` and `size` is collective: all
/// ranks make it, in the same order. A backend needs only the four pure functions.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Replaces each value by its sum over the ranks. All ranks must get the same bits.
  virtual void sum(std::span<double> values) = 0;
  /// Every rank's bytes, in rank order, on every rank.
  virtual std::vector<std::string> all_gather(std::string_view bytes) = 0;

  /// The same as `sum`, for gradients.
  virtual void sum_floats(std::span<float> values);
  /// The same for CUDA memory, or false on every rank if the backend cannot read it.
  virtual bool sum_cuda_floats(std::span<float> values);
  /// Rank 0's bytes, on every rank.
  virtual std::string broadcast(std::string bytes);
  /// Every rank's bytes on rank 0, and nothing on the others.
  virtual std::vector<std::string> gather(std::string_view bytes);
  /// Hands each rank its element of rank 0's `parts`.
  virtual std::string scatter(const std::vector<std::string>& parts);
};

/// A job of one process.
class SingleProcess final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void sum(std::span<double> /*values*/) override {}
  std::vector<std::string> all_gather(std::string_view bytes) override {
    return {std::string(bytes)};
  }
};

}  // namespace spikeguard
