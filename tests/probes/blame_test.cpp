#include <ATen/autocast_mode.h>
#include <torch/nn/modules/embedding.h>

#include "probes/sandwich.hpp"

namespace spikeguard::test {

struct RawKernel : torch::autograd::Function<RawKernel> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        bool in_forward) {
    context->saved_data["in_forward"] = in_forward;
    auto result = x.clone();
    if (in_forward) result.data_ptr<float>()[6] = not_a_number;
    return result;
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* context,
                                               torch::autograd::tensor_list gradients) {
    const bool healthy = context->saved_data["in_forward"].toBool();
    return {healthy ? gradients[0] : gradients[0] * infinity, Tensor()};
  }
};

/// Activation checkpointing, which starts a backward pass inside the backward pass.
struct Recomputed : torch::autograd::Function<Recomputed> {
  static Tensor body(const Tensor& x) { return zeroed(x).sqrt(); }
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return body(x);
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* context,
                                               torch::autograd::tensor_list gradients) {
    const torch::AutoGradMode grad(true);
    const auto x = context->get_saved_variables()[0].detach().requires_grad_();
    body(x).backward(gradients[0]);
    return {x.grad()};
  }
};

BOOST_AUTO_TEST_SUITE(blame)

Tensor future() { return torch::ones({4, 4}, torch::kBool).triu(1); }

BOOST_AUTO_TEST_CASE(a_healthy_model_gives_nothing) {
  BOOST_TEST(said(diagnose([](const Tensor& x) { return x.relu(); })) == "nothing");
}

BOOST_AUTO_TEST_CASE(log_of_a_negative_number_names_log_and_its_module) {
  Sandwich model([](const Tensor& x) {
    auto argument = zeroed(x) + 1;
    argument.index_put_({2, 1}, -1);
    return argument.log();
  });
  BOOST_TEST(said(diagnose(model)) ==
             "NaN in the forward pass of aten::log after `first`: output 0, 1 of 16 values in "
             "shape [4, 4], at [2, 1]");
  model.named = true;
  const auto finding = diagnose(model).value();
  BOOST_TEST((finding.source == Source::forward));
  BOOST_TEST(finding.op == "aten::log");
  BOOST_TEST(finding.module == "middle");
  BOOST_TEST(finding.exact);
}

BOOST_AUTO_TEST_CASE(the_unused_branch_of_where_is_blamed_in_the_backward_pass) {
  // The branch is finite, NaN, -inf and +inf in turn, in the forward pass.
  const std::pair<Filling, std::string> cases[] = {
      {[](const Tensor& x) { return where(x > 0, (x * (x > 0)).sqrt(), 0); }, "aten::sqrt"},
      {[](const Tensor& x) { return where(x > 0, x.sqrt(), 0); }, "aten::sqrt"},
      {[](const Tensor& x) { return where(x > 0, (x * (x > 0)).log(), 0); }, "aten::log"},
      {[](const Tensor& x) { return where(x < 0, (1e6 * x).exp().log1p(), x); }, "aten::exp"}};
  for (const auto& [filling, op] : cases) {
    Sandwich model(filling);
    model.named = true;
    const auto finding = diagnose(model);
    BOOST_TEST(says(finding, "NaN in the backward pass of " + op + " ("));
    BOOST_TEST(says(finding, "in `middle`"));
    BOOST_TEST(says(finding, "aten::where"));
  }
}

BOOST_AUTO_TEST_CASE(an_infinite_gradient_is_named) {
  const auto finding = diagnose([](const Tensor& x) { return zeroed(x).sqrt(); });
  BOOST_TEST(
      says(finding, "infinity in the backward pass of aten::sqrt (SqrtBackward0) after `first`"));
  BOOST_TEST(says(finding, "it reached the gradient of `first."));
}

BOOST_AUTO_TEST_CASE(what_the_model_throws_away_is_not_blamed) {
  BOOST_TEST(said(diagnose([](const Tensor& x) { return x.relu().sqrt(); })) == "nothing");
  BOOST_TEST(said(diagnose([](const Tensor& x) { return x + x.detach().log().nan_to_num(); })) ==
             "nothing");
  const auto later =
      diagnose([](const Tensor& x) { return (x.detach().log().nan_to_num() + 9 * x).acos(); });
  BOOST_TEST(says(later, "forward pass of aten::acos"));
}

BOOST_AUTO_TEST_CASE(a_mask_is_silent_however_it_is_built_until_it_covers_a_row) {
  using Masking = std::function<Tensor(const Tensor&, const Tensor&)>;
  const auto kept = torch::full({4, 4}, -infinity);
  const Masking maskings[] = {
      [](const Tensor& x, const Tensor& hide) { return x.masked_fill(hide, -infinity); },
      [](const Tensor& x, const Tensor& hide) { return x.clone().masked_fill_(hide, -infinity); },
      [](const Tensor& x, const Tensor& hide) { return where(hide, -infinity, x); },
      [](const Tensor& x, const Tensor& hide) { return x + (~hide).to(torch::kFloat).log(); },
      [](const Tensor& x, const Tensor& hide) {
        return x + torch::full({4, 4}, -infinity).masked_fill(~hide, 0);
      },
      [](const Tensor& x, const Tensor& hide) { return x + (hide * -3.4e38).to(torch::kBFloat16); },
      [](const Tensor& x, const Tensor& hide) { return x + hide * -3e38 + hide * -3e38; },
      [&](const Tensor& x, const Tensor& hide) { return x + where(hide, kept, 0); }};
  for (const auto& mask : maskings) {
    BOOST_TEST(said(diagnose([&](const Tensor& x) { return mask(x, future()).softmax(-1); })) ==
               "nothing");
    const auto finding = diagnose([&](const Tensor& x) {
      auto hide = future();
      hide[2] = true;
      return mask(x, hide).softmax(-1);
    });
    BOOST_TEST(says(finding, "NaN in the forward pass of aten::softmax after `first`"));
    BOOST_TEST(says(finding, "4 of 16 values in shape [4, 4], at [2, 0], [2, 1], [2, 2], ..."));
    BOOST_TEST(says(finding, "fully masked"));
  }
}

BOOST_AUTO_TEST_CASE(fused_attention_takes_a_mask_and_can_overflow) {
  const auto attend = [](double scale) {
    return diagnose([scale](const Tensor& x) {
      const auto heads = x.view({1, 1, 4, 4}) * scale;
      const auto mask = torch::full({4, 4}, -infinity).triu(1);
      return scaled_dot_product_attention(heads, heads, heads, mask).view({4, 4});
    });
  };
  BOOST_TEST(said(attend(1)) == "nothing");
  BOOST_TEST(says(attend(1e30), "forward pass of aten::scaled_dot_product_attention"));
}

BOOST_AUTO_TEST_CASE(an_overflow_is_named_where_it_was_born) {
  BOOST_TEST(says(
      diagnose([](const Tensor& x) { return (x + 100).exp().masked_fill(future(), -infinity); }),
      "infinity in the forward pass of aten::exp"));
  BOOST_TEST(says(diagnose([](const Tensor& x) { return ((x + 100) * -1e38).softmax(-1); }),
                  "infinity in the forward pass of aten::mul"));
  const auto pole = diagnose([](const Tensor& x) { return zeroed(x).log() * 0; });
  BOOST_TEST(says(pole, "infinity in the forward pass of aten::log"));
  BOOST_TEST(says(pole, "it became NaN in aten::mul"));
}

BOOST_AUTO_TEST_CASE(misusing_a_mask_blames_the_misuse) {
  const auto entropy = diagnose([](const Tensor& x) {
    const auto log_p = x.masked_fill(future(), -infinity).log_softmax(-1);
    return log_p.exp() * log_p;
  });
  BOOST_TEST(says(entropy, "NaN in the forward pass of aten::mul"));
  BOOST_TEST(says(entropy, "it read -inf from aten::masked_fill"));
}

BOOST_AUTO_TEST_CASE(an_infinite_loss_is_found_without_being_checked) {
  Sandwich model;
  const auto blame = [&](const Filling& loss) {
    const DetectAnomaly probe(model, {.stop = false});
    loss(model.first(model.batch)).backward();
    return probe.finding();
  };
  BOOST_TEST(says(blame([](const Tensor& x) { return (x + torch::zeros({4}).log()).sum(); }),
                  "infinity in the forward pass of aten::log"));
  const auto masked_target = blame([](const Tensor& x) {
    return cross_entropy_loss(x.masked_fill(future(), -infinity), torch::ones({4}, torch::kLong));
  });
  BOOST_TEST(says(masked_target, "infinity in the loss"));
  BOOST_TEST(says(masked_target, "masked by aten::masked_fill"));
}

BOOST_AUTO_TEST_CASE(in_place_operators_and_views_keep_the_blame_where_it_belongs) {
  const auto residual = [](const Tensor& x) { return (x * 2).relu_().clone().add_(x); };
  Sandwich probed(residual), plain(residual);
  BOOST_TEST(said(diagnose(probed)) == "nothing");
  plain.forward(plain.batch).square().mean().backward();
  BOOST_TEST(probed.first->weight.grad().equal(plain.first->weight.grad()));

  BOOST_TEST(
      says(diagnose([](const Tensor& x) { return x.log().t().add_(x).relu_(); }), "of aten::log "));
  BOOST_TEST(says(diagnose([](const Tensor& x) { return x.log_().relu_(); }), "of aten::log_ "));
  const auto through_view = diagnose([](const Tensor& x) {
    auto whole = zeroed(x);
    whole[1].sqrt_();
    return whole;
  });
  BOOST_TEST(says(through_view, "backward pass of aten::sqrt_ "));
}

BOOST_AUTO_TEST_CASE(old_values_in_memory_that_is_being_filled_are_not_blamed) {
  auto stale = torch::full({4, 4}, not_a_number);
  const auto rows = torch::arange(4);
  const auto finding = diagnose([&](const Tensor& x) {
    stale.index_copy_(0, rows.slice(0, 0, 2), torch::ones({2, 4}));
    stale.slice(0, 2).copy_(torch::ones({2, 4}));
    return x + stale + torch::empty({4, 4}).zero_();
  });
  BOOST_TEST(said(finding) == "nothing");
}

BOOST_AUTO_TEST_CASE(a_bad_input_is_blamed_by_key) {
  for (const double bad : {not_a_number, infinity, -infinity}) {
    Sandwich model;
    model.batch[3] = bad;
    c10::impl::GenericDict batch(c10::StringType::get(), c10::AnyType::get());
    batch.insert("audio", std::tuple(torch::ones({2}, torch::kLong), Tensor(), model.batch));
    DetectAnomaly probe(model, {.stop = false});
    probe.check_input(batch);
    probe.check_loss(model.forward(model.batch).sum());
    BOOST_TEST(says(probe.finding(), "in the input `batch.audio[2]`: 4 of 16 values"));
  }
  Sandwich undeclared;
  undeclared.batch[0] = not_a_number;
  BOOST_TEST(
      says(diagnose(undeclared), "that the model was given, read by aten::addmm in `first`"));
}

BOOST_AUTO_TEST_CASE(a_nested_output_is_named_by_key) {
  Sandwich model;
  auto unexplained = torch::full({1}, not_a_number);
  const auto check = [&](const std::function<Tensor()>& make) {
    DetectAnomaly probe(model, {.stop = false});
    c10::Dict<std::string, std::vector<Tensor>> output;
    output.insert("extras", std::vector{model.forward(model.batch), make()});
    probe.check_output(output);
    return probe.finding();
  };
  BOOST_TEST(says(check([&] { return unexplained; }), "NaN in the output `output.extras[1]`"));
  const auto explained = check([&] { return model.batch.log(); });
  BOOST_TEST(says(explained, "aten::log after `last`"));
  BOOST_TEST(says(explained, "it reached the output `output.extras[1]`"));
  BOOST_TEST(said(check([&] { return model.batch.masked_fill(future(), -infinity); })) ==
             "nothing");
}

BOOST_AUTO_TEST_CASE(a_bad_parameter_or_buffer_is_named) {
  Sandwich model;
  model.last->weight.detach()[1][3] = not_a_number;
  BOOST_TEST(said(diagnose(model)) ==
             "NaN in the parameter `last.weight`, read by aten::addmm in `last`: 1 of 8 values in "
             "shape [2, 4], at [1, 3]");
  Sandwich buffered;
  const auto mean = buffered.middle->register_buffer("mean", torch::full({4}, not_a_number));
  buffered.filling = [&](const Tensor& x) { return x - mean.view({1, 4}); };
  BOOST_TEST(says(diagnose(buffered), "NaN in the buffer `middle.mean`, read by aten::sub"));
}

BOOST_AUTO_TEST_CASE(custom_functions_are_named_in_both_directions) {
  BOOST_TEST(says(diagnose([](const Tensor& x) { return RawKernel::apply(x, true); }),
                  "forward pass of spikeguard::test::RawKernel after `first`: output 0, 1 of 16"));
  BOOST_TEST(says(diagnose([](const Tensor& x) { return RawKernel::apply(x, false); }),
                  "backward pass of spikeguard::test::RawKernel after `first`"));
  BOOST_TEST(says(diagnose([](const Tensor& x) { return Recomputed::apply(x); }),
                  "backward pass of SqrtBackward0 after `first`"));
}

BOOST_AUTO_TEST_CASE(a_hook_that_spoils_a_gradient_is_placed) {
  Sandwich model;
  model.last->bias.register_hook([](const Tensor& gradient) { return gradient * not_a_number; });
  BOOST_TEST(says(diagnose(model), "backward pass of AccumulateGrad in `last`"));
  BOOST_TEST(says(diagnose([](const Tensor& x) {
                    x.register_hook([](const Tensor& gradient) { return gradient * infinity; });
                    return x;
                  }),
                  "backward pass of aten::addmm (AddmmBackward0) in `first`"));
}

BOOST_AUTO_TEST_CASE(a_cast_parameter_still_names_its_module) {
  Sandwich model([](const Tensor& x) { return (zeroed(x) + 1) * 1e38; });
  model.last->weight.detach().fill_(100);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto under_autocast = diagnose(model);
  at::autocast::set_autocast_enabled(at::kCPU, false);
  at::autocast::clear_cache();
  BOOST_TEST(says(under_autocast, "infinity in the forward pass of aten::addmm in `last`"));

  const torch::NoGradGuard no_grad;
  const DetectAnomaly probe(model, {.stop = false});
  torch::full({1, 4}, 1e38, torch::kBFloat16).matmul(model.last->weight.to(torch::kBFloat16).t());
  BOOST_TEST(says(probe.finding(), "aten::matmul in `last`"));
}

BOOST_AUTO_TEST_CASE(tied_weights_name_the_module_that_ran) {
  torch::nn::Module model;
  torch::nn::Embedding embed = model.register_module("embed", torch::nn::Embedding(4, 4));
  torch::nn::Linear head =
      model.register_module("head", torch::nn::Linear(torch::nn::LinearOptions(4, 4).bias(false)));
  embed->weight.detach().fill_(1e20);
  const auto blame = [&](const Filling& output_layer) {
    const DetectAnomaly probe(model, {.stop = false});
    output_layer(embed(torch::arange(4)));
    return probe.finding();
  };
  BOOST_TEST(says(blame([&](const Tensor& x) { return linear(x, embed->weight); }),
                  "aten::linear after `embed`"));
  head->weight = embed->weight;
  BOOST_TEST(says(blame([&](const Tensor& x) { return head(x); }), "aten::matmul in `head`"));
}

BOOST_AUTO_TEST_CASE(scopes_nest_and_say_what_ran_inside) {
  Sandwich model;
  const DetectAnomaly probe(model, {.stop = false});
  const NamedScope outer(*model.middle, "scores");
  const NamedScope inner("tail\n");
  model.first(model.batch).log();
  BOOST_TEST(says(probe.finding(), "aten::log in `middle.scores.tail\\x0a`, after `first`"));
}

BOOST_AUTO_TEST_CASE(sparse_half_and_complex_values_are_checked) {
  torch::nn::Module model;
  torch::nn::Embedding table = model.register_module(
      "table", torch::nn::Embedding(torch::nn::EmbeddingOptions(4, 4).sparse(true)));
  const DetectAnomaly probe(model, {.stop = false});
  table(torch::arange(2)).sum().backward();
  (torch::full({100}, 60000, torch::kHalf) * 1).neg();
  BOOST_TEST(said(probe.finding()) == "nothing");
  torch::zeros({2}, torch::kComplexFloat).reciprocal();
  BOOST_TEST(says(probe.finding(), "aten::reciprocal"));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace spikeguard::test
