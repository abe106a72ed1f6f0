#pragma once

#include <cmath>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include <torch/autograd.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>
#include <boost/test/unit_test.hpp>

#include "spikeguard/anomaly.hpp"

namespace spikeguard::test {

using torch::Tensor;
using Source = Finding::Source;
using Filling = std::function<Tensor(const Tensor&)>;
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// Two linear layers around a module without parameters, which does what the test says.
struct Sandwich : torch::nn::Module {
  explicit Sandwich(Filling filling = [](const Tensor& x) { return x; })
      : filling(std::move(filling)) {}

  Tensor forward(const Tensor& x) {
    auto hidden = first(x);
    {
      std::optional<NamedScope> scope;
      if (named) scope.emplace(*middle);
      hidden = filling(hidden);
    }
    return last(hidden);
  }

  Filling filling;
  bool named = false;
  std::nullptr_t seeded = (torch::manual_seed(1), nullptr);
  torch::nn::Linear first = register_module("first", torch::nn::Linear(4, 4));
  std::shared_ptr<Module> middle = register_module("middle", std::make_shared<Module>());
  torch::nn::Linear last = register_module("last", torch::nn::Linear(4, 2));
  Tensor batch = torch::randn({4, 4});
};

/// What the probes say of one forward and backward pass.
inline std::optional<Finding> diagnose(Sandwich& model) {
  const DetectAnomaly probe(model, {.stop = false});
  model.forward(model.batch).square().mean().backward();
  return probe.finding();
}

inline std::optional<Finding> diagnose(Filling filling) {
  Sandwich model(std::move(filling));
  return diagnose(model);
}

inline std::string said(const std::optional<Finding>& finding) {
  return finding ? describe(*finding) : "nothing";
}

inline boost::test_tools::predicate_result says(const std::optional<Finding>& finding,
                                                const std::string& words) {
  boost::test_tools::predicate_result result(said(finding).find(words) != std::string::npos);
  result.message() << "\nit says: " << said(finding);
  return result;
}

/// Exactly zero, with the gradient of `x`.
inline Tensor zeroed(const Tensor& x) { return x - x.detach(); }

}  // namespace spikeguard::test
