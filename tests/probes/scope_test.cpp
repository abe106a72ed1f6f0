#include <iostream>
#include <sstream>
#include <stdexcept>
#include <thread>

#include <ATen/ThreadLocalState.h>

#include "probes/sandwich.hpp"

namespace spikeguard::test {
BOOST_AUTO_TEST_SUITE(scope)

Tensor bad_forward(const Tensor& x) { return x.log(); }
Tensor bad_backward(const Tensor& x) { return zeroed(x).sqrt(); }

std::size_t hooks_behind(const torch::autograd::Node* node) {
  if (!node) return 0;
  auto hooks = node->post_hooks().size() + node->pre_hooks().size();
  for (const auto& edge : node->next_edges()) hooks += hooks_behind(edge.function.get());
  return hooks;
}

std::optional<Finding> thrown_by(const std::function<void()>& body) {
  try {
    body();
  } catch (const AnomalyError& error) {
    BOOST_TEST(error.what() == describe(error.finding()));
    return error.finding();
  }
  return std::nullopt;
}

BOOST_AUTO_TEST_CASE(it_stops_in_either_direction_and_leaves_no_hook) {
  for (const bool forward : {true, false}) {
    Sandwich model(forward ? bad_forward : bad_backward);
    Tensor loss;
    int calls = 0;
    const auto finding = thrown_by([&] {
      const DetectAnomaly probe(model, {.on_finding = [&](const Finding&) { ++calls; }});
      loss = model.forward(model.batch).sum();
      BOOST_TEST(calls == (forward ? 1 : 0));
      loss.backward({}, /*retain_graph=*/true);
    });
    BOOST_TEST(
        says(finding, forward ? "forward pass of aten::log" : "backward pass of aten::sqrt"));
    BOOST_TEST(model.last->weight.grad().defined() == !forward);
    BOOST_TEST(hooks_behind(loss.grad_fn().get()) == 0);
    BOOST_TEST(!at::hasCallbacks());
    BOOST_CHECK_NO_THROW(loss.backward());
    BOOST_TEST(calls == 1);
  }
}

BOOST_AUTO_TEST_CASE(the_checks_stop_a_pass_that_has_no_backward) {
  const torch::InferenceMode inference;
  Sandwich model(bad_forward);
  BOOST_TEST(says(thrown_by([&] {
                    DetectAnomaly probe(model);
                    probe.check_output(model.forward(model.batch));
                  }),
                  "aten::log after `first`"));
  const auto loss = torch::full({}, -infinity);
  BOOST_TEST(said(thrown_by([&] { DetectAnomaly(model).check_loss(loss); })) ==
             "infinity in the loss: a scalar");
}

BOOST_AUTO_TEST_CASE(a_finding_that_could_not_stop_the_run_is_printed) {
  Sandwich model(bad_forward);
  std::ostringstream printed;
  auto* const original = std::cerr.rdbuf(printed.rdbuf());
  {
    const DetectAnomaly probe(model);
    model.forward(model.batch);
  }
  std::cerr.rdbuf(original);
  BOOST_TEST(printed.str().starts_with("spikeguard: NaN in the forward pass of aten::log"));
}

BOOST_AUTO_TEST_CASE(it_goes_on_after_an_operator_or_a_node_throws) {
  Sandwich model(bad_backward);
  const DetectAnomaly probe(model, {.stop = false});
  BOOST_CHECK_THROW(model.forward(torch::ones({3})), c10::Error);
  const auto used = model.first(model.batch).square().sum();
  used.backward();
  BOOST_CHECK_THROW(used.backward(), c10::Error);
  BOOST_TEST(hooks_behind(used.grad_fn().get()) == 0);
  model.forward(model.batch).sum().backward();
  BOOST_TEST(says(probe.finding(), "backward pass of aten::sqrt"));
}

BOOST_AUTO_TEST_CASE(an_exception_from_the_callback_comes_out) {
  Sandwich model(bad_forward);
  const DetectAnomaly probe(model, {.stop = false, .on_finding = [](const Finding&) {
                                      throw std::domain_error("mine");
                                    }});
  BOOST_CHECK_THROW(model.forward(model.batch).sum().backward(), std::domain_error);
}

BOOST_AUTO_TEST_CASE(it_follows_backward_to_another_thread_and_ignores_other_work) {
  Sandwich model(bad_backward), other(bad_forward);
  const DetectAnomaly probe(model, {.stop = false});
  std::thread([&] { other.forward(other.batch).sum().backward(); }).join();
  BOOST_TEST(said(probe.finding()) == "nothing");

  const auto loss = model.forward(model.batch).sum();
  // As the engine hands the caller's state to the thread of each GPU.
  std::thread([&, state = at::ThreadLocalState()] {
    const at::ThreadLocalStateGuard guard(state);
    loss.backward();
  }).join();
  BOOST_TEST(says(probe.finding(), "backward pass of aten::sqrt (SqrtBackward0) after `first`"));
}

BOOST_AUTO_TEST_CASE(one_scope_can_cover_many_passes_and_scopes_can_end_in_any_order) {
  Sandwich model([](const Tensor& x) { return x.masked_fill(x < -1, -infinity).exp(); });
  auto earlier = std::make_unique<DetectAnomaly>(model);
  const DetectAnomaly probe(model, {.stop = false});
  for (int pass = 0; pass < 300; ++pass) model.forward(model.batch).sum().backward();
  earlier.reset();
  BOOST_TEST(said(probe.finding()) == "nothing");
  model.forward(model.batch.log());
  BOOST_TEST(says(probe.finding(), "aten::log before any module with parameters"));
}

BOOST_AUTO_TEST_CASE(a_label_for_the_profiler_hides_nothing) {
  BOOST_TEST(says(diagnose([](const Tensor& x) {
                    RECORD_FUNCTION("mine", std::vector<c10::IValue>());
                    return x.log();
                  }),
                  "aten::log after `first`"));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
