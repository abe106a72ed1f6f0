// LibTorch's own modules, which no NamedScope can be put into.
#include <algorithm>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/rnn.h>
#include <torch/nn/modules/transformerlayer.h>

#include "probes/sandwich.hpp"
#include "spikeguard/monitors.hpp"

namespace spikeguard::test {
BOOST_AUTO_TEST_SUITE(stock_modules)

namespace nn = torch::nn;

struct Listener : nn::Module {
  Tensor forward(const Tensor& audio) {
    const auto frames = max_pool1d(norm(conv(audio)).relu_(), 3, 2, 1).permute({2, 0, 1});
    const auto future = torch::full({4, 4}, -infinity).triu(1);
    return encoder(std::get<0>(lstm(frames)), future, padding);
  }

  std::nullptr_t seeded = (torch::manual_seed(1), nullptr);
  nn::Conv1d conv = register_module("conv", nn::Conv1d(1, 4, 3));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(4));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(4, 4));
  nn::TransformerEncoderLayer encoder = register_module(
      "encoder",
      nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(8)));
  Tensor padding = torch::zeros({2, 4}, torch::kBool);
};

std::optional<Finding> listen(Listener& model) {
  const DetectAnomaly probe(model, {.stop = false});
  model.forward(torch::randn({2, 1, 10})).square().mean().backward();
  return probe.finding();
}

BOOST_AUTO_TEST_CASE(masks_are_silent_until_a_sequence_is_all_padding) {
  Listener model;
  model.padding[1][3] = true;
  BOOST_TEST(said(listen(model)) == "nothing");
  model.padding[1] = true;
  const auto finding = listen(model);
  BOOST_TEST(says(finding, "forward pass of aten::softmax after `encoder.self_attn`"));
  BOOST_TEST(says(finding, "fully masked"));
}

BOOST_AUTO_TEST_CASE(each_parameter_is_named_with_its_module) {
  for (const auto& name : Listener().named_parameters().keys()) {
    Listener model;
    model.named_parameters()[name].detach().view(-1)[0] = not_a_number;
    const auto finding = listen(model);
    BOOST_TEST(says(finding, "NaN in the parameter `" + name + "`, read by"));
    BOOST_TEST(says(finding, " in `" + name.substr(0, name.rfind('.')) + "`: 1 of"));
  }
}

BOOST_AUTO_TEST_CASE(bad_running_statistics_are_named) {
  Listener model;
  model.eval();
  model.norm->running_var[2] = not_a_number;
  BOOST_TEST(says(listen(model), "buffer `norm.running_var`, read by aten::batch_norm in `norm`"));
}

BOOST_AUTO_TEST_CASE(each_module_with_parameters_is_monitored) {
  Listener model;
  Monitors monitors(model, {.every = 1});
  const Monitors::Watch watch(monitors);
  model.forward(torch::randn({2, 1, 10}));
  const auto report = monitors.report();
  for (const auto& name : model.named_parameters().keys()) {
    const auto key = "act/" + name.substr(0, name.rfind('.'));
    const auto is_key = [&](const auto& value) { return value.first == key && value.second > 0; };
    BOOST_TEST(std::ranges::count_if(report.values, is_key) == 1, key);
  }
  BOOST_TEST(report.warning.empty());
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
