// The CUDA kernels against a reference in long double. The same checks run on a GPU and on the
// emulator. They use no library, so that a machine with nothing but nvcc can build them.

#include <cstdio>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "engine/cuda/device_tensor.hpp"
#include "scan/backends.hpp"

namespace spikeguard::testing {
namespace {

using scanning::SquareSum;
using Tensors = std::vector<DeviceTensor>;

struct Listed {
  explicit Listed(Tensors& tensors) : views(views_of(tensors)), indices(views.size()) {
    std::iota(indices.begin(), indices.end(), 0);
  }
  scanning::Selection all() const { return {views, indices}; }

  std::vector<TensorView> views;
  std::vector<std::size_t> indices;
};

class Checks {
 public:
  void every_length_and_alignment() {
    for (const ScalarType type : scalar_types) {
      const std::size_t chunk = scanning::chunk_bytes / scanning::element_bytes(type);
      Tensors tensors;
      for (std::size_t offset = 0; offset < 8; ++offset) {
        for (std::size_t size = 1; size < 26; ++size) add_random(tensors, type, size, offset);
        for (const std::size_t size : {chunk / 4 + 9, chunk - 1, chunk, chunk + 1}) {
          add_random(tensors, type, size, offset);
        }
      }
      expect_reference_sums(tensors);
    }
  }

  void more_chunks_than_threads_in_a_block() {
    Tensors tensors;
    add_random(tensors, ScalarType::bf16, 3, 1);
    add_random(tensors, ScalarType::fp64, std::size_t{260} * scanning::chunk_bytes / 8 + 5, 1);
    add_random(tensors, ScalarType::fp16, 100'001, 3);
    const std::vector<SquareSum> first = expect_reference_sums(tensors);
    const std::vector<SquareSum> again = sums_of(tensors);
    for (std::size_t i = 0; i < first.size(); ++i) {
      expect(first[i].medium == again[i].medium, "a second scan gives the same bits");
    }
  }

  void non_finite_elements_at_every_place() {
    for (const ScalarType type : scalar_types) {
      Tensors tensors;
      for (std::size_t place = 0; place < 43; ++place) {
        TestTensor values(type, 43, place % 2 == 0 ? 0.5 : 0);
        values.set(place, non_finite_values[place % 3]);
        tensors.emplace_back(values, stream_, 1);
      }
      TestTensor scattered = TestTensor(type, 70'000).randomize(random_);
      for (std::size_t i = 0; i < scattered.size(); i += 997) scattered.set(i, NAN);
      tensors.emplace_back(scattered, stream_, 3);
      tensors.emplace_back(TestTensor(type, 40'000, INFINITY), stream_);
      expect_reference_sums(tensors);

      scan_->zero_non_finite(Listed(tensors).all());
      expect_changed(tensors, [](double value) { return std::isfinite(value) ? value : 0; });
    }
  }

  void no_overflow_and_no_underflow() {
    Tensors tensors;
    const auto add = [&](ScalarType type, std::initializer_list<double> values) {
      for (const double value : values) {
        tensors.emplace_back(TestTensor(type, 5000, value), stream_, 1);
      }
    };
    for (const ScalarType type : {ScalarType::fp32, ScalarType::bf16}) {
      add(type, {1e20, 3e38, 4e18, 1e-20, 1e-23, 1e-30, 1e-40, 1.5e-45, 0.0, -0.0});
    }
    add(ScalarType::fp16, {300, 65504, 6e-8, -0.0});
    add(ScalarType::fp64, {1e200, 1e306, 1e140, 1e-140, 1e-160, 1e-200, 1e-310, 5e-324, -0.0});
    for (int round = 0; round < 200; ++round) {
      const ScalarType type = scalar_types[random_() % 4];
      const int exponent = static_cast<int>(random_() % 2000) - 1040;
      const double spread = std::ldexp(1, type == ScalarType::fp64 ? exponent : exponent / 7);
      tensors.emplace_back(TestTensor(type, 1 + random_() % 700).randomize(random_, spread),
                           stream_, random_() % 8);
    }
    expect_reference_sums(tensors);
  }

  void scaling_rounds_to_nearest() {
    for (const float factor : {0.3F, 1.0F, 1e-9F, 0.0F, -3.0F}) {
      Tensors tensors;
      for (const ScalarType type : scalar_types) {
        TestTensor values = TestTensor(type, 33'003).randomize(random_, 6e4);
        for (const std::size_t place : {0, 100, 101, 33'002}) {
          values.set(place, non_finite_values[place % 3]);
        }
        tensors.emplace_back(values, stream_, 1);
      }
      scan_->scale(Listed(tensors).all(), factor);
      expect_changed(tensors, [factor](double value) { return value * factor; });
    }
    Tensors huge;
    huge.emplace_back(TestTensor(ScalarType::fp32, 1000, 3e38), stream_);
    scan_->scale(Listed(huge).all(), 1e-46);
    expect_changed(huge, [](double value) { return value * 1e-46; });
  }

  void scalars_come_back_as_they_are() {
    for (const std::size_t tensor_count : {0, 2}) {
      Tensors tensors;
      while (tensors.size() < tensor_count) add_random(tensors, ScalarType::fp32, 20'000, 0);
      Tensors scalars;
      for (const ScalarType type : scalar_types) {
        scalars.emplace_back(TestTensor(type, 1, -0.1), stream_, 1);
        scalars.emplace_back(TestTensor(type, 1, INFINITY), stream_);
      }
      std::vector<SquareSum> sums(tensors.size());
      std::vector<double> values(scalars.size());
      scan_->start(Listed(tensors).all(), Listed(scalars).all());
      scan_->finish(sums, values);
      for (std::size_t i = 0; i < scalars.size(); ++i) {
        expect(values[i] == scalars[i].original.get(0), "scalar " + std::to_string(i));
      }
      for (std::size_t i = 0; i < tensors.size(); ++i) expect_sum(sums[i], tensors[i]);
    }
  }

  // The host runs the same source, so this shows that the device rounds as it does.
  void a_tally_has_the_hosts_bits() {
    using namespace detail;
    for (int round = 0; round < 40; ++round) {
      Tensors tensors;
      for (int i = 0; i < 9; ++i) add_random(tensors, scalar_types[i % 4], 1 + random_() % 999, 1);
      Tensors fetched;
      for (const std::size_t size : {1, 1, 1, 300}) add_random(fetched, ScalarType::fp32, size, 0);
      const std::vector<Term> terms{
          {0, {.place = 0}, {0.3}}, {0, {.place = 1}, {0.7}}, {2, {.place = 2}, {3}}};
      const Range wide{-1e9, 1e9};
      scanning::TallyPlan plan{.forecast = {.signals = 3,
                                            .own = {wide, wide, wide},
                                            .mean = {wide, round % 4 == 1 ? Range() : wide, wide},
                                            .sample = round % 4 == 2 ? Range{0, 1e9} : wide,
                                            .max_norm = 0.5,
                                            .may_pass = true},
                               .groups = {{{4, Placement::sharded, 3}, {5, Placement::replicated}}},
                               .group_count = 2,
                               .terms = terms.size(),
                               .first_sample = 3,
                               .values = 303};
      DeviceTensor sums(TestTensor(ScalarType::fp64, plan.forecast.slots()), stream_);
      DeviceTensor is_held(TestTensor(ScalarType::fp32, 1, 7), stream_);
      auto* slots = static_cast<double*>(sums.view().data);
      scan_->start(Listed(tensors).all(), Listed(fetched).all());
      scan_->add_up(plan, terms, slots);
      scan_->judge(plan.forecast, slots, static_cast<float*>(is_held.view().data));
      std::vector<SquareSum> squares(tensors.size());
      std::vector<double> values(plan.values);
      scan_->finish(squares, values);

      SlotValues own{};
      Tally expected;
      scanning::add_up_tally(plan, terms.data(), squares.data(), values.data(), own.data());
      scanning::judge_tally(plan.forecast, own.data(), expected);
      const Tally found = scan_->tally();
      const bool passes = round % 4 == 0 || round % 4 == 3;
      expect(values.back() == fetched.back().original.get(299), "the last sample's loss");
      expect(std::equal(own.data(), own.data() + plan.forecast.slots(), found.sums.data()), "sums");
      expect(found.has_passed == passes && found.clip_factor == expected.clip_factor, "a tally");
      expect(is_held.holds(TestTensor(ScalarType::fp32, 1, passes ? 0 : 1)), "the flag");
      for (DeviceTensor& tensor : tensors) {
        const double norm = std::sqrt(static_cast<double>(tensor.original.squares()));
        const double after = sums_of_one(tensor).norm();
        expect(passes ? after < 0.9 && std::abs(after / norm / found.clip_factor - 1) < 0.01
                      : tensor.holds(tensor.original),
               "clipping of " + describe(tensor));
      }
    }
  }

  void many_lists_are_queued_before_any_has_run() {
    const TestStream other;
    std::vector<Tensors> lists(40);
    for (std::size_t i = 0; i < lists.size(); ++i) {
      // A growing list, so that the working memory is replaced with work still queued.
      for (std::size_t count = i == 30 ? 1100 : 2; count > 0; --count) {
        lists[i].emplace_back(TestTensor(ScalarType::fp32, 9, 3), count % 2 ? stream_ : other);
      }
    }
    scan_ = scanning::CudaScan::create();
    for (Tensors& list : lists) scan_->scale(Listed(list).all(), 0.5);
    for (Tensors& list : lists) expect_changed(list, [](double value) { return value / 2; });
  }

  int failures() const { return failures_; }

 private:
  void add_random(Tensors& tensors, ScalarType type, std::size_t size, std::size_t offset) {
    tensors.emplace_back(TestTensor(type, size).randomize(random_), stream_, offset);
  }

  std::vector<SquareSum> sums_of(Tensors& tensors) {
    std::vector<SquareSum> sums(tensors.size());
    scan_->start(Listed(tensors).all(), {});
    scan_->finish(sums, {});
    return sums;
  }

  SquareSum sums_of_one(DeviceTensor& tensor) {
    const TensorView view = tensor.view();
    const std::size_t index = 0;
    SquareSum sum{};
    scan_->start({{&view, 1}, {&index, 1}}, {});
    scan_->finish({&sum, 1}, {});
    return sum;
  }

  void expect(bool holds, const std::string& what) {
    if (!holds && ++failures_ <= 20) std::printf("  wrong: %s\n", what.c_str());
  }

  static std::string describe(DeviceTensor& tensor) {
    const TensorView view = tensor.view();
    return std::to_string(view.size) + " elements of type " +
           std::to_string(static_cast<int>(view.type)) + ", " +
           std::to_string(reinterpret_cast<std::uintptr_t>(view.data) % 16) + " bytes off";
  }

  void expect_sum(const SquareSum& sum, DeviceTensor& tensor) {
    expect(is_norm_of(sum.norm(), tensor.original.squares()), "norm of " + describe(tensor));
    expect(sum.non_finite == tensor.original.non_finite(), "count in " + describe(tensor));
  }

  std::vector<SquareSum> expect_reference_sums(Tensors& tensors) {
    std::vector<SquareSum> sums = sums_of(tensors);
    for (std::size_t i = 0; i < sums.size(); ++i) expect_sum(sums[i], tensors[i]);
    return sums;
  }

  template <class Change>
  void expect_changed(Tensors& tensors, Change change) {
    for (DeviceTensor& tensor : tensors) {
      TestTensor expected = tensor.original;
      for (std::size_t i = 0; i < expected.size(); ++i) expected.set(i, change(expected.get(i)));
      expect(tensor.holds(expected), "values of " + describe(tensor));
    }
  }

  std::unique_ptr<scanning::CudaScan> scan_ = scanning::CudaScan::create();
  TestStream stream_;
  std::mt19937_64 random_{1};
  int failures_ = 0;
};

bool run_checks() {
  Checks checks;
  const auto run = [&](const char* name, void (Checks::*check)()) {
    const int before = checks.failures();
    (checks.*check)();
    std::printf("%s  %s\n", checks.failures() == before ? "ok    " : "FAILED", name);
  };
  run("every length and alignment", &Checks::every_length_and_alignment);
  run("a large tensor, twice", &Checks::more_chunks_than_threads_in_a_block);
  run("NaN and infinity are counted and zeroed", &Checks::non_finite_elements_at_every_place);
  run("no overflow and no underflow", &Checks::no_overflow_and_no_underflow);
  run("scaling", &Checks::scaling_rounds_to_nearest);
  run("scalars", &Checks::scalars_come_back_as_they_are);
  run("a tally, and its clipping", &Checks::a_tally_has_the_hosts_bits);
  run("queued work on two streams", &Checks::many_lists_are_queued_before_any_has_run);
  return checks.failures() == 0;
}

}  // namespace
}  // namespace spikeguard::testing

int main() {
  constexpr int no_gpu = 77;
  try {
    return spikeguard::testing::run_checks() ? 0 : 1;
  } catch (const std::exception& error) {
    std::printf("%s\n", error.what());
    return spikeguard::scanning::CudaScan::available() ? 1 : no_gpu;
  }
}
