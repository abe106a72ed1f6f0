#include <map>

#include <torch/optim/adamw.h>

#include "probes/planted_fault.hpp"
#include "spikeguard/monitors.hpp"

namespace spikeguard::test {
BOOST_AUTO_TEST_SUITE(example_model)

BOOST_AUTO_TEST_CASE(the_sites_cover_every_module) {
  const example::ByteTransformer model(tiny_size);
  const auto sites = example_sites();
  for (const auto& item : model->named_modules("", false)) {
    if (item.value()->as<torch::nn::ModuleList>()) continue;
    // Dropout has no parameter and no scope, so it is placed in the block around it.
    const bool is_dropout = item.value()->as<torch::nn::Dropout>() != nullptr;
    const auto path = is_dropout ? item.key().substr(0, item.key().rfind('.')) : item.key();
    const auto runs_there = [&](const Site& site) {
      return site.place.starts_with("in `" + path + "`") &&
             is_dropout == (site.op == "aten::dropout");
    };
    BOOST_TEST(std::ranges::any_of(sites, runs_there), item.key());
  }
}

BOOST_AUTO_TEST_CASE(a_fault_planted_at_any_site_stops_the_pass_and_is_placed) {
  torch::manual_seed(1);
  example::ByteTransformer model(tiny_size);
  for (const auto& fault : example_faults({not_a_number, infinity, -infinity})) {
    model->zero_grad();
    std::string message = "nothing";
    try {
      PlantedFault planted(fault);
      planted.arm();
      const DetectAnomaly probe(*model);
      example_pass(model);
    } catch (const AnomalyError& error) {
      message = error.what();
    }
    // A sum that sets a logit to -inf is how a vocabulary is masked, and it does no harm here.
    if (!fault.backward && fault.value < 0 && fault.site.op == "aten::add_" &&
        fault.site.place == "in `head`") {
      BOOST_TEST(message == "nothing");
    } else {
      BOOST_TEST(fault.is_told_by(message));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_fault_in_any_parameter_is_named) {
  example::ByteTransformer model(tiny_size);
  for (const auto& item : model->named_parameters()) {
    for (const double value : {not_a_number, infinity, -infinity}) {
      const auto healthy = item->detach().clone();
      item->detach().select(-1, 0).fill_(value);
      const DetectAnomaly probe(*model, {.stop = false});
      example_pass(model);
      BOOST_TEST(says(probe.finding(), " in the parameter `" + item.key() + "`, read by"));
      item->detach().copy_(healthy);
    }
  }
}

BOOST_AUTO_TEST_CASE(monitors_measure_what_each_module_is_given,
                     *boost::unit_test::tolerance(1e-5)) {
  example::ByteTransformer model(tiny_size);
  model->eval();
  const auto text = torch::randint(example::byte_values, {3, tiny_size.context}, torch::kLong);
  Monitors monitors(*model, {.every = 1});
  {
    const Monitors::Watch watch(monitors);
    model(text);
  }
  const auto report = monitors.report();
  const std::map<std::string, double> values(report.values.begin(), report.values.end());
  const auto expect = [&](const std::string& path, const Tensor& input) {
    BOOST_TEST(values.at("act/" + path) == input.norm(2, -1).mean().item<double>(), path);
    return input;
  };
  auto x = model->bytes(text) + model->places->weight;
  for (const int layer : {0, 1}) {
    const auto path = "blocks." + std::to_string(layer);
    auto& block = model->blocks->at<example::BlockImpl>(layer);
    const auto normed = block.attn_norm(expect(path + ".attn_norm", expect(path, x)));
    x = x + block.attn(expect(path + ".attn.qkv", expect(path + ".attn", normed)));
    auto hidden = expect(path + ".mlp", block.mlp_norm(expect(path + ".mlp_norm", x)));
    hidden = gelu(block.mlp->up(expect(path + ".mlp.up", hidden)));
    x = x + block.mlp->down(expect(path + ".mlp.down", hidden));
  }
  expect("head", model->norm(expect("norm", x)));
  // The mask of -inf is no activation.
  BOOST_TEST(values.at("act_max") == report.peak.value().value);
}

BOOST_AUTO_TEST_CASE(training_under_probes_and_monitors_is_bit_equal) {
  const auto train = [](bool observed) {
    torch::manual_seed(1);
    example::ByteTransformer model(tiny_size);
    torch::optim::AdamW optimizer(model->parameters());
    Monitors monitors(*model, {.every = 1});
    std::optional<DetectAnomaly> probe;
    if (observed) probe.emplace(*model);
    for (int step = 0; step < 10; ++step) {
      std::optional<Monitors::Watch> watch;
      if (observed) watch.emplace(monitors);
      optimizer.zero_grad();
      example_pass(model);
      watch.reset();
      if (observed) BOOST_TEST(monitors.report().peak.has_value());
      optimizer.step();
    }
    return weight_bits(*model);
  };
  BOOST_TEST(train(true).equal(train(false)));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
