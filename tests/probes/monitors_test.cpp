#include <algorithm>
#include <map>

#include <ATen/autocast_mode.h>
#include <torch/nn/modules/embedding.h>

#include "probes/sandwich.hpp"
#include "spikeguard/monitors.hpp"

namespace spikeguard::test {
BOOST_AUTO_TEST_SUITE(monitors, *boost::unit_test::tolerance(1e-5))

using Values = std::map<std::string, double>;

Values values_of(const MonitorReport& report) {
  return {report.values.begin(), report.values.end()};
}

double mean_norm(const Tensor& x) {
  return x.to(torch::kDouble).square().sum(-1).sqrt().mean().item<double>();
}

MonitorReport watch(Monitors& monitors, const std::function<void()>& body) {
  {
    const Monitors::Watch watch(monitors);
    body();
  }
  return monitors.report();
}

BOOST_AUTO_TEST_CASE(values_match_a_reference_over_unequal_micro_batches) {
  Sandwich model([](const Tensor& x) { return x * torch::full({4}, 3).neg(); });
  model.named = true;
  Monitors monitors(model, {.every = 1});
  const auto values = values_of(watch(monitors, [&] {
    for (const auto& part : model.batch.split(3)) model.forward(part).sum().backward();
  }));
  const auto hidden = model.first(model.batch);
  const auto everything = torch::cat({model.batch, 3 * hidden, model.forward(model.batch)}, 1);
  BOOST_TEST(values.at("act/first") == mean_norm(model.batch));
  BOOST_TEST(values.at("act/middle") == mean_norm(hidden));
  BOOST_TEST(values.at("act/last") == mean_norm(3 * hidden));
  BOOST_TEST(values.at("act_max") == everything.abs().max().item<double>());
  for (const auto& item : model.named_parameters()) {
    BOOST_TEST(values.at("norm/" + item.key()) == mean_norm(item.value()));
    BOOST_TEST(values.at("grad/" + item.key()) == mean_norm(item.value().grad().flatten()));
  }
  BOOST_TEST(values.size() == 12);
  for (const auto& [name, value] : values)
    BOOST_TEST(std::ranges::count(monitors.names(), name) == 1);
}

BOOST_AUTO_TEST_CASE(a_large_activation_warns_and_is_remembered) {
  Sandwich model;
  Monitors monitors(model, {.every = 1});
  const auto pass = [&](double bias) {
    model.first->bias.detach()[0] = bias;
    return watch(monitors, [&] { model.forward(torch::zeros({1, 4})); });
  };
  BOOST_TEST(pass(-1000).warning.empty());
  BOOST_TEST(pass(-5000).warning ==
             "an activation of `first` reached 5000, above the threshold of 1000");
  BOOST_TEST(pass(7).peak.value().value == 7.0);
  BOOST_TEST(std::isnan(values_of(pass(not_a_number)).at("act_max")));
  BOOST_TEST(monitors.largest().value().value == 5000.0);
  BOOST_TEST(monitors.largest().value().module == "first");
}

BOOST_AUTO_TEST_CASE(a_gradient_that_is_not_finite_has_no_finite_norm) {
  Sandwich model;
  Monitors monitors(model, {.every = 1});
  model.forward(model.batch).sum().backward();
  model.first->weight.grad()[0][0] = not_a_number;
  model.first->bias.grad()[0] = -infinity;
  const auto values = values_of(monitors.report());
  BOOST_TEST(std::isnan(values.at("grad/first.weight")));
  BOOST_TEST(std::isinf(values.at("grad/first.bias")));
  BOOST_TEST(values.at("grad/last.bias") == std::sqrt(32.0));
}

BOOST_AUTO_TEST_CASE(a_product_counts_only_with_its_bias) {
  torch::nn::Module model;
  torch::nn::Linear layer = model.register_module("layer", torch::nn::Linear(1, 1));
  layer->weight.detach().fill_(5000);
  layer->bias.detach().fill_(-4990);
  Monitors monitors(model, {.every = 1});
  BOOST_TEST(watch(monitors, [&] { layer(torch::ones({2, 3, 1})); }).peak.value().value == 10.0);
}

BOOST_AUTO_TEST_CASE(nested_undefined_integer_and_half_values_are_handled) {
  torch::nn::Module model;
  torch::nn::Embedding embed = model.register_module("embed", torch::nn::Embedding(4, 4));
  model.register_buffer("count", torch::ones({1}, torch::kLong));
  model.register_buffer("mean", torch::full({}, -2.0));
  Monitors monitors(model, {.every = 1, .parameter_norms = false, .buffers = true});
  c10::Dict<std::string, Tensor> cache;
  cache.insert("key", torch::full({2, 4}, 60000, torch::kHalf));
  const auto values = values_of(watch(monitors, [&] {
    embed(torch::arange(2));
    monitors.add("state", std::tuple(Tensor(), torch::arange(3),
                                     std::vector{torch::ones({0}), torch::ones({9})}, cache));
  }));
  const Values expected{
      {"act/state[2][1]", 3}, {"act/state[3].key", 120000}, {"act_max", 60000}, {"norm/mean", 2}};
  BOOST_TEST((values == expected));
}

BOOST_AUTO_TEST_CASE(options_are_checked_and_followed) {
  Sandwich model;
  BOOST_CHECK_THROW(Monitors(model, {.every = -1}), InputError);
  BOOST_CHECK_THROW(Monitors(model, {.warn_above = not_a_number}), InputError);
  BOOST_TEST(!Monitors(model, {}).due(0));
  Monitors monitors(model, {.every = 5, .activations = false, .parameter_norms = false});
  BOOST_TEST((monitors.due(10) && !monitors.due(11)));
  const auto report = watch(monitors, [&] {
    BOOST_CHECK_THROW(Monitors::Watch{monitors}, Error);
    model.forward(model.batch).sum().backward();
  });
  BOOST_TEST(report.values.size() == 4);
  BOOST_TEST(monitors.names().size() == 4);
}

BOOST_AUTO_TEST_CASE(probes_and_monitors_change_no_bit) {
  for (const bool autocast : {false, true}) {
    const auto train = [&](bool observed) {
      Sandwich model([](const Tensor& x) { return dropout(x.relu(), 0.3, true).add_(x); });
      Monitors monitors(model, {.every = 1, .buffers = true});
      for (int step = 0; step < 5; ++step) {
        std::optional<DetectAnomaly> probe;
        std::optional<Monitors::Watch> watch;
        if (observed) probe.emplace(model), watch.emplace(monitors);
        at::autocast::set_autocast_enabled(at::kCPU, autocast);
        const auto loss = model.forward(torch::randn({8, 4})).square().mean();
        at::autocast::set_autocast_enabled(at::kCPU, false);
        at::autocast::clear_cache();
        loss.backward();
        if (observed) BOOST_TEST(values_of(monitors.report()).contains("act/last"));
        for (auto& weight : model.parameters()) weight.detach().sub_(0.1 * weight.grad());
      }
      std::vector state{torch::rand({4})};
      for (const auto& weight : model.parameters()) {
        state.insert(state.end(), {weight.flatten(), weight.grad().flatten()});
      }
      return torch::cat(state).detach().view(torch::kInt);
    };
    BOOST_TEST(train(true).equal(train(false)));
  }
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
