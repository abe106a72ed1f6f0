#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "engine/support/text_state.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/step_scan.hpp"
#include "support/plain_gradients.hpp"
#include "support/thread_job.hpp"

namespace spikeguard::test {

/// A whole adapter for a line that SGD fits to points, so that `recover` runs on the engine alone.
class ToyLearner final : detail::Adapter, detail::Cursor, detail::BatchRunner, detail::Tallier {
 public:
  struct Point {
    double x = 0;
    double y = 0;
    std::int64_t index = 0;
  };
  struct Setup {
    GuardOptions options = {.recover = true};
    detail::RunSettings settings = {};
    std::int64_t batches = 120;
    std::int64_t rows = 8;
    bool per_sample = true;
    /// The data cannot be read again, and `rate` goes by the batch.
    bool in_place = false;
    /// The toy runs each pass and step by itself, as a framework's trainer does.
    bool is_a_trainer = false;
    /// The host stands in for a device that goes ahead of the verdicts.
    bool tallies = false;
    /// The run dies when it has drawn so many batches.
    std::int64_t dies_after = -1;
    std::function<double(std::int64_t step)> rate = [](auto) { return 0.05; };
    std::function<void(Point&, std::int64_t batch)> spoil = [](auto&&...) {};
    /// Added to each guess of this rank.
    std::function<double(std::int64_t batch, int rank)> fault = [](auto&&...) { return 0.0; };
  };

  ToyLearner(Communicator& communicator, const Setup& setup)
      : setup_(setup),
        communicator_(communicator),
        gradients_(communicator, {{0, 0}}),
        run_(communicator, *this, quietly(setup.options, &told), setup.settings) {
    state_.before_save = [this] { state_.texts["weights"] = packed(); };
    state_.after_load = [this] { unpack(state_.texts["weights"]); };
    run_.start();
  }

  void go() {
    run_.begin_loop();
    while (std::ssize(verdicts) != setup_.dies_after && run_.next_batch(*this)) {
      detail::BatchRunner& batch = *this;
      if (!setup_.is_a_trainer) {
        verdicts.push_back(run_.step(batch));
        continue;
      }
      train(std::array{detail::Part()}, false);
      if (verdicts.emplace_back(run_.check(&batch)).applied) step(verdicts.back().lr_scale, {});
      clear_gradients();
    }
  }
  /// The points lie about y = 2x + 1.
  double error() const { return std::hypot(weights[0] - 2, weights[1] - 1); }

  std::vector<double> weights{0.1, 0.1};
  std::vector<Verdict> verdicts;
  std::string told;
  int steps_ahead = 0;
  std::string learnt() const { return run_.guard().save(); }

 private:
  std::string packed() const { return {reinterpret_cast<const char*>(weights.data()), 16}; }
  void unpack(const std::string& bytes) { std::memcpy(weights.data(), bytes.data(), 16); }
  const Position& position() const { return run_.guard().position(); }

  Drawn draw() override {
    const std::int64_t batch = position().batch;
    if (batch == setup_.batches) return Drawn::nothing;
    const std::int64_t first =
        ((batch * communicator_.size()) + communicator_.rank()) * setup_.rows;
    std::vector<Point>& points = held_[detail::Held::in_hand] = {};
    for (std::int64_t index = first; index < first + setup_.rows; ++index) {
      const double x = 30 * jitter(index, 0);
      setup_.spoil(points.emplace_back(x, (2 * x) + 1 + (4 * jitter(index, 1)), index), batch);
    }
    return Drawn::batch;
  }

  bool can_go_back() override { return !setup_.in_place; }

  // Adds `factor` times the gradient of the mean loss.
  detail::Losses forward(const detail::Part& part, double factor) {
    std::vector<Point> points = part.places.empty() ? held_.at(part.held) : std::vector<Point>();
    for (const std::int64_t place : part.places) points.push_back(held_.at(part.held).at(place));
    const double fault = setup_.fault(position().batch, communicator_.rank());
    const auto count = static_cast<double>(points.size());
    detail::Losses losses(setup_.per_sample ? 0 : 1);
    for (const Point& point : points) {
      const double miss = (weights[0] * point.x) + weights[1] + fault - point.y;
      if (setup_.per_sample) losses.push_back(miss * miss);
      if (!setup_.per_sample) losses[0] += miss * miss / count;
      if (factor == 0) continue;
      gradients_.values[0][0] += factor * 2 * miss * point.x / count;
      gradients_.values[0][1] += factor * 2 * miss / count;
    }
    return losses;
  }

  std::size_t micro_batches() override { return 1; }
  std::int64_t size(std::size_t /*micro_batch*/) override { return setup_.rows; }
  bool user_selects() override { return false; }
  std::vector<std::int64_t> indices(std::size_t /*micro_batch*/) override {
    std::vector<std::int64_t> all;
    for (const Point& point : held_.at(detail::Held::in_hand)) all.push_back(point.index);
    return all;
  }
  void keep(detail::Held as, std::size_t /*micro_batch*/) override {
    held_[as] = held_.at(detail::Held::in_hand);
  }
  std::string train(std::span<const detail::Part> parts, bool /*probed*/) override {
    losses_.clear();
    for (const detail::Part& part : parts) {
      for (const double loss : losses_.emplace_back(forward(part, part.factor))) {
        observed_.push_back({"loss", loss, part.factor});
      }
    }
    return {};
  }
  std::vector<detail::Losses> trained_losses() override { return losses_; }
  std::optional<detail::Losses> evaluate(const detail::Part& part) override {
    return forward(part, 0);
  }

  void share_weights() override {}
  detail::TrainingState& state() override { return state_; }
  Gradients& gradients() override { return gradients_; }
  std::vector<detail::Observation> take_observations() override {
    return std::exchange(observed_, {});
  }
  detail::Tallier* tallier() override { return setup_.tallies ? this : nullptr; }
  bool begin(const detail::Forecast& forecast) override {
    std::vector<detail::Term> terms;
    terms.reserve(observed_.size());
    for (const detail::Observation& each : observed_) {
      terms.push_back({0, {each.value}, {each.weight}});
    }
    const auto view = [](std::vector<double>& values) {
      return TensorView{values.data(), values.size(), ScalarType::fp64};
    };
    std::vector<double> sums(forecast.slots());
    scan_.start(std::array{view(gradients_.values[0])}, std::array{detail::GradientGroup{1}},
                std::array{view(losses_.at(0))});
    if (!scan_.add_up(forecast, terms, 0, view(sums))) return false;
    communicator_.sum(sums);
    scan_.judge({&is_held_, 1});
    // The guard reads the norm from the scan that has been made.
    gradients_.known_scan = scan_.result(Placement::local);
    is_ahead_ = true;
    return true;
  }
  bool queue_step(double lr_scale) override {
    if (is_held_ == 0) step(lr_scale, {});
    steps_ahead += is_held_ == 0 ? 1 : 0;
    return true;
  }
  detail::Tally end() override {
    is_ahead_ = false;
    scan_.finish();
    return scan_.tally();
  }
  bool scaler_can_back_off() override { return false; }
  void clear_gradients() override { gradients_.values = {{0, 0}}; }
  void drop_observations() override { observed_.clear(); }
  void remember_buffers() override {}
  void restore_buffers() override {}
  void set_buffers_aside() override {}
  void bring_buffers_back() override {}
  void remember_generators(detail::Moment /*moment*/) override {}
  void restore_generators(detail::Moment /*moment*/) override {}
  std::vector<detail::NonFiniteTensor> non_finite_tensors(detail::Scanned /*scanned*/) override {
    if (std::isfinite(error())) return {};
    return {{.name = "line", .is_optimized = true}};
  }
  std::optional<double> learning_rate() override { return highest_rate(); }
  // Between the verdict and the step, the position has moved on already.
  double highest_rate() override {
    return setup_.rate((setup_.in_place ? position().batch : position().step) -
                       (is_ahead_ ? 0 : 1));
  }
  std::vector<detail::WeightSize> weight_sizes() override {
    return {{"slope", 1, std::abs(weights[0])}, {"offset", 1, std::abs(weights[1])}};
  }
  void swap_weights(int slot) override {
    unpack(std::exchange(state_.snapshots.at(slot)["weights"], packed()));
  }
  void step(double lr_scale, const std::function<double()>& /*evaluate*/) override {
    for (const int i : {0, 1}) weights[i] -= lr_scale * highest_rate() * gradients_.values[0][i];
  }
  std::optional<std::string> failure_text(const std::exception& error) override {
    return error.what();
  }

  const Setup& setup_;
  Communicator& communicator_;
  PlainGradients gradients_;
  TextState state_;
  std::map<detail::Held, std::vector<Point>> held_;
  std::vector<detail::Losses> losses_;
  std::vector<detail::Observation> observed_;
  detail::StepScan scan_;
  float is_held_ = 1;
  bool is_ahead_ = false;
  detail::GuardedRun run_;
};

}  // namespace spikeguard::test
