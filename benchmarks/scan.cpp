// The scan of LibTorch tensors, beside a plain read and the two usual checks.

#include <cmath>
#include <set>
#include <stdexcept>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>

#include "gradients/tensor_scanner.hpp"
#include "paired.hpp"
#include "plain_read.hpp"
#include "workloads.hpp"

namespace spikeguard::bench {
namespace {

using Tensors = std::vector<at::Tensor>;

Tensors random_gradients(const std::vector<std::int64_t>& sizes) {
  const at::Generator random = at::detail::createCPUGenerator(1);
  Tensors gradients;
  for (const std::int64_t size : sizes) gradients.push_back(at::randn({size}, random).mul_(1e-3));
  return gradients;
}

Tensors copied_as(const Tensors& tensors, at::ScalarType type) {
  Tensors copies;
  for (const at::Tensor& tensor : tensors) copies.push_back(tensor.to(type, false, true));
  return copies;
}

double reference_norm(const Tensors& tensors) {
  double squares = 0;
  for (const at::Tensor& tensor : tensors) {
    squares += tensor.to(at::kDouble).square_().sum().item<double>();
  }
  return std::sqrt(squares);
}

double foreach_norm(const Tensors& tensors) {
  return at::stack(at::_foreach_norm(tensors)).norm().item<double>();
}

void require_finite(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.isfinite().all().item<bool>()) throw std::runtime_error("a gradient is not finite");
  }
}

Paired against_read(const Tensors& tensors, int rounds, int calls = 1) {
  PlainRead read;
  for (const at::Tensor& tensor : tensors) {
    read.add({static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
  TensorScanner scanner;
  return time_paired([&] { scanner.scan(tensors); }, [&] { read.run(at::get_num_threads()); },
                     rounds, calls);
}

Paired against(const Work& peer, const Tensors& tensors, int rounds, int calls = 1) {
  TensorScanner scanner;
  return time_paired([&] { scanner.scan(tensors); }, peer, rounds, calls);
}

class ScanBenchmark {
 public:
  void measure(const std::string& name, at::ScalarType type) const {
    const Tensors model = copied_as(model_, type);
    const Tensors small = copied_as(small_, type);
    const Tensors cached = copied_as(cached_, type);
    std::set<double> norms;
    for (const int threads : std::set{1, all_threads_}) {
      at::set_num_threads(threads);
      const std::string label =
          name + ", " + std::to_string(threads) + (threads == 1 ? " thread" : " threads");
      print_result("scan_vs_read", label, against_read(model, 41));
      print_result("scan_vs_isfinite", label, against([&] { require_finite(model); }, model, 5));
      print_result("scan_vs_foreach_norm", label, against([&] { foreach_norm(model); }, model, 15));
      print_result("small_vs_foreach_norm", label,
                   against([&] { foreach_norm(small); }, small, 31));
      print_result("cached_vs_foreach_norm", label,
                   against([&] { foreach_norm(cached); }, cached, 31, 20));
      print_result("cached_vs_read", label, against_read(cached, 31, 20));
      norms.insert(TensorScanner().scan(model).norm);
    }
    if (norms.size() != 1) throw std::runtime_error("the norm depends on the thread count");
    const double exact = reference_norm(model);
    const double ours = std::abs(*norms.begin() / exact - 1);
    const double peer = std::abs(foreach_norm(model) / exact - 1);
    print_result("norm_error", name, {ours, peer, ours / peer});
  }

  // Both sides read the same bytes, so the cache favours neither.
  void measure_tenfold() const {
    std::vector<Tensors> models;
    Tensors all;
    while (models.size() < 10) {
      const Tensors& model = models.emplace_back(copied_as(model_, at::kBFloat16));
      all.insert(all.end(), model.begin(), model.end());
    }
    TensorScanner scanner;
    const auto one_by_one = [&] {
      for (const Tensors& model : models) scanner.scan(model);
    };
    print_result("tenfold_model", "1.24 billion bf16", against(one_by_one, all, 15));
  }

 private:
  int all_threads_ = at::get_num_threads();
  Tensors model_ = random_gradients(gpt2_sizes());
  Tensors small_ = random_gradients(std::vector<std::int64_t>(10'000, 256));
  Tensors cached_ = random_gradients(std::vector<std::int64_t>(16, 65'536));
};

}  // namespace
}  // namespace spikeguard::bench

int main() try {
  const spikeguard::bench::ScanBenchmark benchmark;
  benchmark.measure("fp32", at::kFloat);
  benchmark.measure("bf16", at::kBFloat16);
  benchmark.measure("fp16", at::kHalf);
  benchmark.measure_tenfold();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
