#pragma once

// The two scans among which a Scanner shares its views: of host memory, and of CUDA memory.

#include <cfenv>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "scan/tallying.hpp"
#include "spikeguard/scan.hpp"

namespace spikeguard::scanning {

/// The views that fall to one backend: those at `indices`. None is empty, and none a repeat.
struct Selection {
  std::span<const TensorView> views;
  std::span<const std::size_t> indices;
};

/// Puts this thread into the default floating-point mode while it lives. A program linked with
/// -ffast-math reads subnormal numbers as zero, and its threads need not agree on that.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_{};
};

/// The most that a CPU kernel takes at once. It stays in cache for the rare second look.
inline constexpr std::size_t piece_bytes = std::size_t{256} << 10;

/// Part of a tensor in host memory, at any address.
struct Piece {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  ScalarType type = ScalarType::fp32;
  /// The index of its view.
  std::size_t tensor = 0;
  SquareSum sum{};
};

/// The Highway targets that were compiled and that this CPU can run, best first.
std::vector<std::int64_t> cpu_targets();

/// Cuts tensors in host memory into pieces and shares those among OpenMP's threads. The cuts depend
/// on the sizes alone and the pieces are added in order, so no result depends on the threads.
class CpuScan {
 public:
  void set_threads(int threads) { threads_ = threads; }

  /// Adds each tensor's sum to the element of `sums` with its index.
  void scan(Selection tensors, std::span<SquareSum> sums);
  void zero_non_finite(Selection tensors);
  void scale(Selection tensors, double factor);
  /// To the views with the same indices. Returns whether all elements are finite.
  bool copy(Selection tensors, std::span<const TensorView> to);

 private:
  template <class Kernel>
  void for_each_piece(Selection tensors, Kernel kernel);
  void cut(Selection tensors);

  int threads_ = 1;
  std::vector<Piece> pieces_;
  /// A thread takes one task at a time: a full piece, or small ones that add up to as much.
  std::vector<std::size_t> task_starts_;
};

/// One block of GPU threads takes one chunk of one tensor.
inline constexpr unsigned chunk_bytes = 64 << 10;

/// The scan of tensors in CUDA memory. All work goes onto the streams that the views name. It
/// throws Error if CUDA fails. CMake builds cuda_scan.cu, or absent.cpp where there is no nvcc.
class CudaScan {
 public:
  /// Empty if the kernels were built, and every visible device and its driver can run them.
  static const std::string& obstacle();
  static bool available() { return obstacle().empty(); }
  /// Throws InputError, with the reason, if not.
  static std::unique_ptr<CudaScan> create();

  CudaScan() = default;
  CudaScan(const CudaScan&) = delete;
  CudaScan& operator=(const CudaScan&) = delete;
  virtual ~CudaScan() = default;

  /// Queues the scan, and the reading of each element of the `fetched` views.
  virtual void start(Selection tensors, Selection fetched) = 0;
  /// The two halves of a tally, for a scan that is on one stream. Neither waits.
  virtual void add_up(const TallyPlan& plan, std::span<const detail::Term> terms, double* sums) = 0;
  virtual void judge(const detail::Forecast& forecast, const double* sums, float* is_held) = 0;
  /// Waits for the results, which come in one copy. It stores each sum under the index of its view,
  /// and the values where they would lie if those of all views, selected or not, were in a row.
  virtual void finish(std::span<SquareSum> sums, std::span<double> values) = 0;
  virtual detail::Tally tally() const = 0;

  virtual void zero_non_finite(Selection tensors) = 0;
  virtual void scale(Selection tensors, double factor) = 0;
};

}  // namespace spikeguard::scanning
