#include "backends.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace spikeguard::python {
namespace {

std::string string_of(nb::handle bytes) { return std::string(view_of(nb::cast<nb::bytes>(bytes))); }

std::vector<std::string> strings_of(nb::handle list) {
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
  explicit PythonGradients(nb::object target) : target_(std::move(target)) {}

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
  std::optional<std::string> non_finite_weight() override {
    return nb::cast<std::optional<std::string>>(target_.attr("non_finite_weight")());
  }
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

  nb::object target_;
};

}  // namespace

std::unique_ptr<Communicator> communicator_from(nb::object communicator) {
  if (communicator.is_none()) return std::make_unique<SingleProcess>();
  return std::make_unique<PythonCommunicator>(std::move(communicator));
}

std::unique_ptr<Gradients> gradients_from(nb::object gradients) {
  return std::make_unique<PythonGradients>(std::move(gradients));
}

}  // namespace spikeguard::python
