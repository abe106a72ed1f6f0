#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>

#include <torch/data/example.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>
#include <boost/test/unit_test.hpp>

#include "spikeguard/anomaly.hpp"
#include "spikeguard/loaders.hpp"
#include "spikeguard/monitors.hpp"
#include "spikeguard/torch_guard.hpp"
#include "spikeguard/trainer.hpp"
#include "support/scratch_folder.hpp"
#include "surface/numbered.hpp"

// A user's program for version 0.1: it must compile and pass as it is. released_engine_test.cpp
// says why each aggregate is built twice.
namespace spikeguard::test {
namespace {

using Source = Finding::Source;
static_assert(numbered_from_zero({Source::forward, Source::backward, Source::input,
                                  Source::parameter, Source::buffer, Source::output,
                                  Source::loss}));
static_assert(std::is_convertible_v<AnomalyError*, Error*>);
static_assert(std::has_virtual_destructor_v<DataSource>);
static_assert(std::is_same_v<MicroBatch, std::vector<at::Tensor>>);
static_assert(std::is_same_v<LossFunction, std::function<Loss(const MicroBatch&)>>);

struct SmallModel {
  torch::nn::Linear model{2, 1};
  torch::optim::SGD optimizer{model->parameters(), torch::optim::SGDOptions(1e-6)};
  SingleProcess alone;
  ScratchFolder folder;
  at::Tensor input = torch::ones({4, 2});
  at::Tensor broken = torch::full({4, 2}, std::numeric_limits<float>::quiet_NaN());

  GuardOptions stored_quietly() const {
    return {.directory = folder.path(), .log = [](std::string_view) {}};
  }
  at::Tensor forward_backward(const at::Tensor& batch) {
    at::Tensor loss = model(batch).mean() + 10;
    loss.backward();
    return loss;
  }
};

class LeastSource : public DataSource {
 public:
  void start(std::int64_t /*epoch*/) override { left_ = 2; }
  std::optional<MicroBatch> next() override {
    if (left_-- <= 0) return std::nullopt;
    return MicroBatch{torch::ones({4, 2})};
  }

 private:
  int left_ = 0;
};

class FullSource final : public LeastSource {
 public:
  std::string tell() const override { return "here"; }
  bool seek(const Position& /*position*/, std::string_view told) override { return told == "here"; }
};

struct SeekingLoader : std::vector<at::Tensor> {
  int seeks = 0;

  void seek(std::int64_t /*epoch*/, std::int64_t /*items*/) { ++seeks; }
};

}  // namespace

BOOST_AUTO_TEST_SUITE(released_libtorch)

BOOST_FIXTURE_TEST_CASE(options_keep_their_fields, SmallModel) {
  const auto save = [] { return std::string("saved"); };
  const auto load = [](std::string_view) {};
  const ExtraState extra{.save = save, .load = load};
  BOOST_CHECK(extra.load && ExtraState({save, load}).load);

  torch::optim::StepLR scheduler(optimizer, 1);
  const std::vector<torch::optim::LRScheduler*> schedulers{&scheduler};
  const auto placement = [](const std::string&) { return Placement::replicated; };
  const std::map<std::string, ExtraState> extras{{"mine", extra}};
  const TorchOptions own{.checkpoint_every = 1LL << 40,
                         .keep_checkpoints = 2,
                         .schedulers = schedulers,
                         .placement = placement,
                         .extra_state = extras};
  BOOST_TEST(TorchOptions({1, 2, schedulers, placement, extras}).extra_state.size() == 1U);

  const LossScale scale{.scale = 0.5, .can_back_off = false};
  BOOST_TEST(LossScale({0.5, false}).can_back_off == scale.can_back_off);

  const auto on_finding = [](const Finding&) {};
  const AnomalyOptions anomaly{.stop = false, .on_finding = on_finding};
  BOOST_CHECK(anomaly.on_finding && AnomalyOptions({false, on_finding}).on_finding);

  const MonitorOptions monitors{.every = 2,
                                .activations = false,
                                .parameter_norms = false,
                                .buffers = true,
                                .gradient_norms = false,
                                .warn_above = 1.5};
  BOOST_TEST(MonitorOptions({2, false, false, true, false, 1.5}).warn_above == monitors.warn_above);

  const LogOptions log{.tensorboard = false, .per_rank = true, .monitors = monitors};
  BOOST_TEST(LogOptions({false, true, monitors}).monitors.every == 2);

  const DebugOptions debug{
      .detect_anomaly = true, .on_finding = on_finding, .diagnose = false, .keep_evidence = 2};
  BOOST_TEST(DebugOptions({true, on_finding, false, 2}).keep_evidence == debug.keep_evidence);

  const auto schedule = [](std::int64_t, std::int64_t) { return 0.5; };
  const auto on_step = [](const StepReport&) {};
  const TrainerOptions named{.num_train_steps = 1LL << 40,
                             .val_check_interval = 2,
                             .num_val_steps = 3,
                             .accumulation = 4,
                             .schedule = schedule,
                             .bf16 = true,
                             .stop_on_signal = false,
                             .guard = GuardOptions(),
                             .torch = own,
                             .log = log,
                             .debug = debug,
                             .on_step = on_step};
  const TrainerOptions listed{1,   2,   3,     4,      schedule, true, false, GuardOptions(),
                              own, log, debug, on_step};
  BOOST_CHECK(named.on_step && listed.on_step);
}

BOOST_AUTO_TEST_CASE(options_keep_their_defaults) {
  const TrainerOptions options;
  BOOST_CHECK(options.num_train_steps == 0 && options.val_check_interval == 0 &&
              !options.num_val_steps);
  BOOST_CHECK(options.accumulation == 1 && !options.schedule && !options.bf16 &&
              options.stop_on_signal);
  BOOST_CHECK(options.torch.checkpoint_every == 0 && options.torch.keep_checkpoints == 3);
  BOOST_CHECK(options.log.tensorboard && !options.log.per_rank);
  const MonitorOptions& monitors = options.log.monitors;
  BOOST_CHECK(monitors.every == 0 && monitors.activations && monitors.parameter_norms);
  BOOST_CHECK(!monitors.buffers && monitors.gradient_norms && monitors.warn_above == 1000);
  const DebugOptions& debug = options.debug;
  BOOST_CHECK(!debug.detect_anomaly && debug.diagnose && debug.keep_evidence == 0);
  BOOST_CHECK(AnomalyOptions().stop && LossScale().scale == 1 && LossScale().can_back_off);
}

BOOST_AUTO_TEST_CASE(results_keep_their_fields) {
  const std::vector<std::int64_t> shape{2, 3};
  const std::vector<std::vector<std::int64_t>> indices{{0, 1}};
  const Finding finding{.source = Source::backward,
                        .op = "op",
                        .node = "node",
                        .module = "module",
                        .exact = true,
                        .after = "after",
                        .key = "key",
                        .output = 1,
                        .shape = shape,
                        .nans = 2,
                        .infinities = 3,
                        .indices = indices,
                        .note = "note"};
  const Finding listed{
      Source::backward, "op",  "node", "module", true, "after", "key", 1, shape, 2, 3,
      indices,          "note"};
  BOOST_TEST(listed.note == finding.note);
  BOOST_TEST(!describe(finding).empty());
  BOOST_TEST(AnomalyError(finding).finding().op == "op");

  const ActivationPeak peak{.value = 1.5, .module = "module"};
  BOOST_TEST(ActivationPeak({1.5, "module"}).module == peak.module);

  const std::vector<std::pair<std::string, double>> values{{"act_max", 1.5}};
  const MonitorReport report{.values = values, .peak = peak, .warning = "warning"};
  BOOST_TEST(MonitorReport({values, peak, "warning"}).warning == report.warning);

  const StepReport step{.step = 1, .verdict = Verdict(), .learning_rate = 0.5, .val_loss = 1.5};
  BOOST_CHECK(StepReport({1, Verdict(), 0.5, 1.5}).val_loss == step.val_loss);

  const TrainingSummary summary{.position = Position(),
                                .stop = Stop::requested,
                                .reason = "reason",
                                .rollbacks = 1,
                                .val_loss = 1.5,
                                .largest_activation = peak};
  const TrainingSummary listed_summary{Position(), Stop::requested, "reason", 1, 1.5, peak};
  BOOST_CHECK(summary.largest_activation && listed_summary.largest_activation);

  const std::vector<double> losses{1.5};
  const Reproduction again{.rank = 1, .recorded = "event", .losses = losses, .finding = finding};
  BOOST_CHECK(again.finding && Reproduction({1, "event", losses, finding}).finding);
}

BOOST_FIXTURE_TEST_CASE(models_optimizers_and_losses_convert, SmallModel) {
  const std::shared_ptr<torch::nn::Module> pointer = model.ptr();
  torch::nn::Module* plain = pointer.get();
  for (const ModuleRef each : std::initializer_list<ModuleRef>{*model, model, pointer, plain}) {
    BOOST_CHECK(each.module == plain);
  }
  const Optimizers one = optimizer;
  const Optimizers two = {&optimizer, &optimizer};
  BOOST_CHECK(one.list == std::vector<torch::optim::Optimizer*>{&optimizer} &&
              two.list.size() == 2);

  Loss loss = input;
  loss.signals = std::map<std::string, at::Tensor>{{"other", input}};
  BOOST_CHECK(loss.value.is_same(input) && !loss.weight && Loss(input, 2.5).weight == 2.5);
  BOOST_CHECK(device_for(0).is_cpu() || device_for(0).is_cuda());
}

BOOST_FIXTURE_TEST_CASE(a_guard_walks_over_loaders, SmallModel) {
  TorchGuard guard(model, optimizer, alone);
  const std::vector<at::Tensor> range(3, input);
  const auto pointer = std::make_unique<std::vector<at::Tensor>>(range);
  for (const std::int64_t epoch : guard.epochs(2)) {
    BOOST_TEST(epoch == guard.position().epoch);
    for (auto& batch : guard.batches(range))
      BOOST_TEST(guard.step(forward_backward(batch)).applied);
  }
  for (auto& batch : guard.batches(pointer)) guard.step([&] { return forward_backward(batch); });
  for (const std::vector<at::Tensor>& group : guard.batches(std::vector(4, input), 2)) {
    for (const at::Tensor& batch : group) guard.observe(forward_backward(batch));
    for (const at::Tensor& each : model->parameters()) each.grad().div_(2);
    guard.step();
  }
  SeekingLoader seeking{range};
  for (auto& batch : guard.batches(seeking)) guard.step(forward_backward(batch));
  BOOST_TEST(seeking.seeks == 1);
  BOOST_CHECK(std::as_const(guard).position() == Position({14, 14, 5, 0}));
  BOOST_CHECK_THROW(guard.batches(range, 0), InputError);
}

BOOST_FIXTURE_TEST_CASE(a_guard_serves_a_loop_of_any_shape, SmallModel) {
  BOOST_TEST(TorchGuard(*model, {&optimizer}, alone, GuardOptions()).position().batch == 0);
  GuardOptions options = stored_quietly();
  options.signals["other"] = {};
  TorchGuard guard(model, optimizer, alone, options, {.checkpoint_every = 2});
  const TorchGuard& reader = guard;
  if (reader.checkpoint_due()) guard.save_checkpoint();

  BOOST_TEST(guard.begin_batch());
  forward_backward(input);
  guard.observe(torch::scalar_tensor(1));
  guard.observe(torch::scalar_tensor(5), 3.0);
  guard.observe("other", torch::scalar_tensor(1));
  guard.observe("other", torch::scalar_tensor(9), 3.0);
  const Verdict verdict = guard.check();
  guard.apply(verdict);
  Guard& engine = guard.engine();
  BOOST_CHECK(verdict.applied && verdict.loss == 4 && engine.readings()[2].value == 7.0);
  BOOST_TEST(!reader.stopped());

  BOOST_TEST(guard.begin_batch());
  forward_backward(input);
  guard.observe(torch::scalar_tensor(4));
  const Verdict unscaled = guard.check(LossScale{2});
  guard.apply(unscaled);
  BOOST_TEST(unscaled.grad_norm == verdict.grad_norm / 2, boost::test_tools::tolerance(1e-5));
  BOOST_TEST(reader.checkpoint_due());
  BOOST_TEST(guard.save_checkpoint());

  engine.request_stop();
  BOOST_TEST(guard.begin_batch());
  guard.step(torch::scalar_tensor(4));
  BOOST_TEST(reader.stopped());
}

BOOST_FIXTURE_TEST_CASE(gradients_are_averaged_and_clipped_without_a_guard, SmallModel) {
  forward_backward(input);
  average_gradients(model->parameters(), alone);
  BOOST_TEST(clip_gradients(model->parameters(), 0.5) == std::sqrt(3.0),
             boost::test_tools::tolerance(1e-5));
  BOOST_TEST(clip_gradients(model->parameters(), 0.5) == 0.5, boost::test_tools::tolerance(1e-5));
}

BOOST_FIXTURE_TEST_CASE(a_probe_names_keys_and_scopes, SmallModel) {
  const auto found = [&](const auto& body) {
    DetectAnomaly probe(*model, {.stop = false});
    body(probe);
    return std::as_const(probe).finding().value();
  };
  BOOST_TEST(found([&](auto& probe) { probe.check_output(broken); }).key == "output");
  BOOST_TEST(found([&](auto& probe) { probe.check_output(broken, "mine"); }).key == "mine");
  const Finding by_default = found([&](auto& probe) {
    probe.check_input(broken);
    probe.check_loss(model(broken).mean());
  });
  BOOST_TEST(by_default.key == "batch");
  const Finding scoped = found([&](auto& probe) {
    probe.check_input(input, "mine");
    const NamedScope whole(*model);
    const NamedScope part(*model, "part");
    const NamedScope inner("inner");
    probe.check_loss((-input).log().mean());
  });
  BOOST_TEST(scoped.module == "part.inner");

  DetectAnomaly probe(*model);
  BOOST_CHECK_THROW(probe.check_loss((-input).log().mean()), AnomalyError);
}

BOOST_FIXTURE_TEST_CASE(monitors_measure_during_a_watch, SmallModel) {
  Monitors monitors(*model, {.every = 2});
  const Monitors& reader = monitors;
  BOOST_CHECK(reader.due(2) && !reader.due(3));
  BOOST_TEST(std::ranges::count(reader.names(), "grad/weight") == 1);
  {
    const Monitors::Watch watch(monitors);
    monitors.add("mine", input);
    forward_backward(input * 50);
  }
  const MonitorReport report = monitors.report();
  const std::map<std::string, double> values(report.values.begin(), report.values.end());
  BOOST_CHECK(values.contains("act/mine") && values.contains("norm/weight") &&
              values.contains("act_max"));
  const std::optional<ActivationPeak>& largest = reader.largest();
  BOOST_TEST(largest.value().value >= 50);
}

BOOST_FIXTURE_TEST_CASE(the_trainer_takes_any_source, SmallModel) {
  LeastSource least;
  FullSource full;
  DataSource& base = least;
  BOOST_CHECK(base.tell().empty() && !base.seek(Position(), "") &&
              full.seek(Position(), full.tell()));
  std::vector<torch::data::Example<>> examples{{input, input}};
  LoaderSource of_examples(examples);
  of_examples.start(0);
  BOOST_TEST(of_examples.next().value().size() == 2U);
  std::vector<MicroBatch> micro_batches{{input, input, input}};
  LoaderSource<std::vector<MicroBatch>> of_micro_batches(micro_batches);
  of_micro_batches.start(0);
  BOOST_TEST(of_micro_batches.next().value().size() == 3U);

  std::vector<at::Tensor> tensors{input, broken, input, input};
  LoaderSource of_tensors(tensors);
  const LossFunction loss = [&](const MicroBatch& batch) { return model(batch[0]).mean() + 10; };
  const TrainingSummary summary =
      train(model, optimizer, alone, loss, of_tensors, &least,
            {.num_train_steps = 3, .guard = stored_quietly(), .debug = {.keep_evidence = 1}});
  BOOST_CHECK(summary.position.batch == 4 && summary.position.step == 3 && summary.val_loss);
  BOOST_CHECK(reproduce(model, optimizer, loss, folder.path(), 1).finding);
  optimizer.zero_grad();
  BOOST_TEST(
      train(model, optimizer, alone, loss, full, nullptr, {.num_train_steps = 3}).position.step ==
      3);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
