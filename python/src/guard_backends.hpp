#pragma once

#include <algorithm>
#include <memory>
#include <tuple>
#include <utility>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "plain_bytes.hpp"
#include "spikeguard/detail/adapter.hpp"

// The engine's interfaces, carried out by Python objects with methods of the same names.
namespace spikeguard::python {

inline std::vector<std::string> strings_of(nb::handle list) {
  std::vector<std::string> strings;
  for (const nb::handle bytes : list) strings.push_back(string_of(bytes));
  return strings;
}

class PythonCommunicator final : public Communicator {
 public:
  explicit PythonCommunicator(nb::object target)
      : target_(std::move(target)),
        rank_(nb::cast<int>(target_.attr("rank"))),
        size_(nb::cast<int>(target_.attr("size"))) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void sum(std::span<double> values) override {
    const auto sums = nb::cast<std::vector<double>>(
        target_.attr("sum")(std::vector<double>(values.begin(), values.end())));
    std::ranges::copy(sums, values.begin());
  }
  std::vector<std::string> all_gather(std::string_view bytes) override {
    return strings_of(target_.attr("all_gather")(to_bytes(bytes)));
  }
  std::string broadcast(std::string bytes) override {
    return string_of(target_.attr("broadcast")(to_bytes(bytes)));
  }
  std::vector<std::string> gather(std::string_view bytes) override {
    return strings_of(target_.attr("gather")(to_bytes(bytes)));
  }
  std::string scatter(const std::vector<std::string>& parts) override {
    nb::list list;
    for (const std::string& part : parts) list.append(to_bytes(part));
    return string_of(target_.attr("scatter")(list));
  }

 private:
  nb::object target_;
  int rank_;
  int size_;
};

class PythonGradients final : public Gradients {
 public:
  explicit PythonGradients(nb::handle target) : target_(target) {}

  bool has(Placement placement) const override {
    return nb::cast<bool>(target_.attr("has")(name_of(placement)));
  }
  ScanResult scan(Placement placement) override {
    const auto [norm, non_finite, first] =
        nb::cast<std::tuple<double, std::int64_t, std::optional<std::size_t>>>(
            target_.attr("scan")(name_of(placement)));
    return {.norm = norm, .non_finite = non_finite, .first_non_finite = first};
  }
  std::string name(Placement placement, std::size_t tensor) const override {
    return nb::cast<std::string>(target_.attr("name")(name_of(placement), tensor));
  }
  std::vector<std::pair<std::string, double>> norms() override {
    return nb::cast<std::vector<std::pair<std::string, double>>>(target_.attr("norms")());
  }
  // A guarded run asks its adapter instead, for all of the state.
  std::optional<std::string> non_finite_weight() override { return std::nullopt; }
  void zero_non_finite(Placement placement) override {
    target_.attr("zero_non_finite")(name_of(placement));
  }
  void scale(Placement placement, double factor) override {
    target_.attr("scale")(name_of(placement), factor);
  }
  void average() override { target_.attr("average")(); }

 private:
  static const char* name_of(Placement placement) {
    if (placement == Placement::local) return "local";
    return placement == Placement::replicated ? "replicated" : "sharded";
  }

  nb::handle target_;
};

// A forecast and a tally are plain bytes on their way between the two extensions.
class PythonTallier final : public detail::Tallier {
 public:
  explicit PythonTallier(nb::handle adapter) : adapter_(adapter) {}

  bool applies() const { return nb::cast<bool>(target().attr("applies")()); }
  bool begin(const detail::Forecast& forecast) override {
    return nb::cast<bool>(
        target().attr("begin")(nb::bytes(&forecast, sizeof forecast), forecast.slots()));
  }
  bool queue_step(double lr_scale) override {
    return nb::cast<bool>(target().attr("queue_step")(lr_scale));
  }
  detail::Tally end() override { return from_bytes<detail::Tally>(target().attr("end")()); }

 private:
  nb::object target() const { return adapter_.attr("tallier"); }

  nb::handle adapter_;
};

// It only borrows its target, which owns the run: Python could not collect a cycle through here.
class PythonAdapter final : public detail::Adapter {
 public:
  explicit PythonAdapter(nb::handle target)
      : target_(target),
        gradients_(target.attr("gradients")),
        tallier_(target),
        state_(training_state_of(target.attr("state"))) {}

  void share_weights() override { target_.attr("share_weights")(); }
  detail::TrainingState& state() override { return *state_; }
  Gradients& gradients() override { return gradients_; }
  std::vector<detail::Observation> take_observations() override {
    std::vector<detail::Observation> observations;
    for (const nb::handle each : target_.attr("take_observations")()) {
      auto [signal, value, weight] = nb::cast<std::tuple<std::string, double, double>>(each);
      observations.push_back({std::move(signal), value, weight});
    }
    return observations;
  }
  bool is_on_a_device() override { return nb::cast<bool>(target_.attr("is_on_a_device")()); }
  bool has_same_gradients() override {
    return nb::cast<bool>(target_.attr("has_same_gradients")());
  }
  detail::Tallier* tallier() override { return tallier_.applies() ? &tallier_ : nullptr; }
  bool scaler_can_back_off() override {
    return nb::cast<bool>(target_.attr("scaler_can_back_off")());
  }
  void update_scaler(bool overflow) override { target_.attr("update_scaler")(overflow); }
  void clear_gradients() override { target_.attr("clear_gradients")(); }
  void drop_observations() override { target_.attr("drop_observations")(); }
  void remember_buffers() override { target_.attr("buffers").attr("save")(); }
  void restore_buffers() override { target_.attr("buffers").attr("restore")(); }
  void set_buffers_aside() override { target_.attr("buffers_aside").attr("save")(); }
  void bring_buffers_back() override { target_.attr("buffers_aside").attr("restore")(); }
  void remember_generators(detail::Moment moment) override {
    target_.attr("remember_generators")(static_cast<int>(moment));
  }
  void restore_generators(detail::Moment moment) override {
    target_.attr("restore_generators")(static_cast<int>(moment));
  }
  bool may_have_drawn_data() override {
    return nb::cast<bool>(
        target_.attr("may_have_drawn_data")(static_cast<int>(detail::Moment::batch_drawn)));
  }
  std::vector<detail::NonFiniteTensor> non_finite_tensors(detail::Scanned scanned) override {
    const bool remembered = scanned == detail::Scanned::remembered;
    const bool only_buffers = scanned == detail::Scanned::buffers;
    std::vector<detail::NonFiniteTensor> tensors;
    for (const nb::handle each : target_.attr("non_finite_tensors")(remembered, only_buffers)) {
      auto [name, is_optimized, only_minus_infinity] =
          nb::cast<std::tuple<std::string, bool, bool>>(each);
      tensors.push_back({std::move(name), is_optimized, only_minus_infinity});
    }
    return tensors;
  }
  std::optional<double> learning_rate() override {
    return nb::cast<std::optional<double>>(target_.attr("learning_rate")());
  }
  double highest_rate() override { return nb::cast<double>(target_.attr("highest_rate")()); }
  std::vector<detail::WeightSize> weight_sizes() override {
    std::vector<detail::WeightSize> sizes;
    for (const nb::handle each : target_.attr("weight_sizes")()) {
      auto [name, elements, norm] = nb::cast<std::tuple<std::string, std::int64_t, double>>(each);
      sizes.push_back({std::move(name), elements, norm});
    }
    return sizes;
  }
  void swap_weights(int slot) override { target_.attr("state").attr("swap_weights")(slot); }
  void step(double lr_scale, const std::function<double()>& evaluate) override {
    // An optimizer may keep its closure, which must not lead into a step that is over.
    const auto lent = std::make_shared<std::function<double()>>(evaluate);
    const auto call = [weak = std::weak_ptr(lent)] {
      if (const auto function = weak.lock()) return (*function)();
      throw Error("the closure of a step was called after that step");
    };
    target_.attr("step")(lr_scale, evaluate ? nb::cpp_function(call) : nb::none());
  }
  void step_schedulers() override { target_.attr("step_schedulers")(); }
  // The other ranks may be inside the backward pass of DDP, so an error keeps its own type and is
  // told when the guard is closed.
  std::optional<std::string> failure_text(const std::exception& /*error*/) override { return {}; }

 private:
  nb::handle target_;
  PythonGradients gradients_;
  PythonTallier tallier_;
  std::unique_ptr<detail::TrainingState> state_;
};

class PythonCursor final : public detail::Cursor {
 public:
  explicit PythonCursor(nb::handle target) : target_(target) {}

  void follow() override { target_.attr("follow")(); }
  Drawn draw() override {
    const auto drawn = nb::cast<std::string>(target_.attr("draw")());
    if (drawn == "batch") return Drawn::batch;
    return drawn == "surplus" ? Drawn::surplus : Drawn::nothing;
  }
  void left_out() override { target_.attr("left_out")(); }
  bool can_go_back() override { return nb::cast<bool>(target_.attr("can_go_back")); }

 private:
  nb::handle target_;
};

class PythonBatch final : public detail::BatchRunner {
 public:
  explicit PythonBatch(nb::handle target) : target_(target) {}

  std::size_t micro_batches() override { return call<std::size_t>("micro_batches"); }
  std::int64_t size(std::size_t micro_batch) override {
    return call<std::int64_t>("size", micro_batch);
  }
  bool user_selects() override { return call<bool>("user_selects"); }
  std::vector<std::int64_t> indices(std::size_t micro_batch) override {
    return call<std::vector<std::int64_t>>("indices", micro_batch);
  }
  void keep(detail::Held as, std::size_t micro_batch) override {
    target_.attr("keep")(static_cast<int>(as), micro_batch);
  }
  std::string train(std::span<const detail::Part> parts, bool probed) override {
    nb::list list;
    for (const detail::Part& part : parts) list.append(tuple_of(part));
    return call<std::string>("train", list, probed);
  }
  std::vector<detail::Losses> trained_losses() override {
    return call<std::vector<detail::Losses>>("trained_losses");
  }
  std::optional<detail::Losses> evaluate(const detail::Part& part) override {
    return call<std::optional<detail::Losses>>("evaluate", tuple_of(part));
  }

 private:
  template <class Result>
  Result call(const char* name, const auto&... arguments) {
    return nb::cast<Result>(target_.attr(name)(arguments...));
  }
  static nb::tuple tuple_of(const detail::Part& part) {
    return nb::make_tuple(static_cast<int>(part.held), part.micro_batch, part.places, part.factor);
  }

  nb::handle target_;
};

}  // namespace spikeguard::python
