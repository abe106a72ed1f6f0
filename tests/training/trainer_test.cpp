#include "spikeguard/trainer.hpp"

#include <csignal>

#include <boost/test/unit_test.hpp>

#include "training/learner.hpp"

BOOST_AUTO_TEST_SUITE(trainer)

using namespace spikeguard;
using namespace spikeguard::test;

// It tells nobody its length, and draws from the default generator as an augmentation would.
struct Stream final : DataSource {
  void start(std::int64_t given_epoch) override {
    epoch = given_epoch;
    place = 0;
    ++starts;
  }
  std::optional<MicroBatch> next() override {
    if (place == length) return std::nullopt;
    ++reads;
    const std::int64_t number = (epoch * 1000) + place++;
    if (on_read) on_read(number);
    return MicroBatch{make_rows(rows, number) + (at::rand({1}) / 100), at::scalar_tensor(number)};
  }
  std::string tell() const override { return std::to_string(place); }
  bool seek(const Position& /*position*/, std::string_view told) override {
    if (can_seek) place = std::stoi(std::string(told));
    return can_seek;
  }

  std::int64_t length = 14;
  std::int64_t rows = 64;
  bool can_seek = false;
  std::function<void(std::int64_t)> on_read;
  std::int64_t epoch = 0;
  std::int64_t place = 0;
  int starts = 0;
  int reads = 0;
};

struct Run {
  Run() {
    options.guard = quietly({.directory = folder.path(), .max_grad_norm = 0.5}, &reports);
    options.schedule = [](std::int64_t step, std::int64_t total) {
      return 1 - (static_cast<double>(step) / static_cast<double>(total));
    };
    validation.length = 2;
  }

  LossFunction loss_of(Learner& learner) {
    return [&](const MicroBatch& batch) {
      Loss loss = learner.net.loss(batch[0]);
      if (change) change(loss, learner.net.is_training() ? batch[1].item<int>() : -1);
      return loss;
    };
  }
  std::string go() {
    Learner learner;
    summary = train(learner.net, learner.optimizer, job(), loss_of(learner), training, &validation,
                    options);
    return learner.state();
  }
  std::string metrics() const { return shared_file(folder / "metrics.csv"); }
  bool says(const std::string& words) const { return has_words(job().broadcast(reports), words); }

  ScratchFolder folder;
  Stream training;
  Stream validation;
  TrainerOptions options{.num_train_steps = 20, .accumulation = 2};
  /// Gets each loss with the number of its micro-batch; -1 in validation.
  std::function<void(Loss&, int)> change;
  std::string reports;
  TrainingSummary summary;
};

void nan_at_1004(Loss& loss, int number) {
  if (number == 1004 && is_last_rank()) loss.value = (-loss.value).sqrt();
}

BOOST_FIXTURE_TEST_CASE(steps_schedule_and_validation_count_applied_updates, Run) {
  change = nan_at_1004;
  options.val_check_interval = 8;
  std::vector<std::int64_t> validated;
  options.on_step = [&](const StepReport& report) {
    BOOST_TEST(report.learning_rate == 0.002 * (1 - ((report.step - 1) / 20.0)));
    if (report.val_loss) validated.push_back(report.step);
  };
  go();
  BOOST_TEST((summary.position == Position{21, 20, 2, 7}));
  BOOST_TEST(validated == (std::vector<std::int64_t>{8, 16, 20}));
  BOOST_TEST(validation.reads == 6);
  BOOST_TEST((says("batch 9: loss is nan") && says("aten::sqrt")));
  BOOST_TEST(std::ranges::count(metrics(), '\n') == 22);
}

BOOST_FIXTURE_TEST_CASE(validation_is_weighted_over_ranks_with_unequal_data, Run) {
  options.num_train_steps = 1;
  options.num_val_steps = 3;
  validation.length = job().rank() + 1;
  validation.rows = 2 + job().rank();
  change = [](Loss& loss, int number) {
    if (number < 0) loss.value = at::scalar_tensor(job().rank() + 1);
  };
  go();
  double sum = 0;
  double samples = 0;
  for (int rank = 0; rank < job().size(); ++rank) {
    samples += std::min(rank + 1, 3) * (2 + rank);
    sum += std::min(rank + 1, 3) * (2 + rank) * (rank + 1);
  }
  BOOST_TEST(summary.val_loss.value_or(0) == sum / samples);
}

BOOST_AUTO_TEST_CASE(a_signal_or_an_exception_on_one_rank_ends_all_and_the_resume_is_exact) {
  const std::string expected = Run().go();
  for (const bool can_seek : {false, true}) {
    Run run;
    run.training.can_seek = can_seek;
    run.change = [](Loss&, int number) {
      if (number == 4 && is_last_rank()) std::raise(SIGTERM);
      if (number == 1007 && is_last_rank()) throw std::runtime_error("no memory");
    };
    run.go();
    BOOST_TEST((run.summary.stop == Stop::requested && run.summary.position.step == 3));
    BOOST_TEST(throws_saying<RankFailure>("no memory", [&] { run.go(); }));
    BOOST_TEST(run.says("saved a checkpoint at step 10"));

    run.change = nullptr;
    run.training.on_read = [](std::int64_t number) {
      if (number == 2003 && job().rank() == 0) throw std::runtime_error("bad sector");
    };
    BOOST_TEST(throws_saying<RankFailure>("bad sector", [&] { run.go(); }));
    run.training.on_read = nullptr;
    run.training.reads = 0;
    BOOST_TEST((run.go() == expected));
    BOOST_TEST(run.training.reads == (can_seek ? 10 : 12));
    BOOST_TEST(std::ranges::count(run.metrics(), '\n') == 21);
  }
}

BOOST_FIXTURE_TEST_CASE(uneven_or_empty_data_ends_the_run_with_its_reason, Run) {
  training.length = 0;
  BOOST_TEST(throws_saying<InputError>("no batch in epoch 0", [&] { go(); }));
  if (job().size() == 1) return;
  training.length = is_last_rank() ? 20 : 26;
  go();
  BOOST_TEST((summary.stop == Stop::uneven_data && summary.position.step == 10));
  BOOST_TEST(has_words(summary.reason, "ran out of data"));
  go();
  BOOST_TEST((says("resuming at step 10") && summary.position.step == 20));
}

BOOST_AUTO_TEST_CASE(any_range_of_tensors_is_a_source) {
  Learner learner;
  std::vector loader{make_rows(8, 1), make_rows(8, 2), make_rows(8, 3)};
  LoaderSource source(loader);
  const auto loss = [&](const MicroBatch& batch) { return learner.net.loss(batch[0]); };
  const TrainerOptions options{.num_train_steps = 7, .guard = quietly()};
  const auto summary = train(learner.net, learner.optimizer, job(), loss, source, nullptr, options);
  BOOST_TEST((summary.position == Position{7, 7, 2, 1} && !summary.val_loss));
}

BOOST_FIXTURE_TEST_CASE(bf16_autocast_sees_each_steps_weights, Run) {
  options.bf16 = true;
  Learner learner;
  const at::Tensor rows = make_rows(64);
  std::vector<double> losses;
  const auto loss = [&](const MicroBatch&) {
    const at::Tensor output = learner.net.first(rows.narrow(1, 0, 4));
    BOOST_TEST(output.scalar_type() == at::kBFloat16);
    at::Tensor value = output.to(at::kFloat).square().mean();
    losses.push_back(value.item<double>());
    return value;
  };
  train(learner.net, learner.optimizer, job(), loss, training, nullptr, options);
  BOOST_TEST(losses.back() < 0.97 * losses.front());
  BOOST_TEST(learner.net.first(rows.narrow(1, 0, 4)).scalar_type() == at::kFloat);
}

BOOST_FIXTURE_TEST_CASE(probes_and_monitors_change_nothing_and_can_feed_a_detector, Run) {
  options.log.monitors = {.every = 1, .warn_above = 0.5};
  options.debug.detect_anomaly = true;
  options.guard.signals["act/last"].on_spike = Action::observe;
  BOOST_TEST((go() == Run().go()));
  for (const char* column : {"act/first", "act/last_limit", "norm/last.weight", "grad/last.bias"}) {
    BOOST_TEST(has_words(metrics(), column), column);
  }
  const ActivationPeak peak = summary.largest_activation.value_or(ActivationPeak{});
  BOOST_TEST((peak.value > 2 && says(peak.module) && same_on_all_ranks(c10::str(peak.value))));
}

BOOST_FIXTURE_TEST_CASE(detect_anomaly_stops_all_ranks_at_the_first_nan, Run) {
  change = nan_at_1004;
  int findings = 0;
  options.debug = {.detect_anomaly = true,
                   .on_finding = [&](const Finding&) { ++findings; },
                   .keep_evidence = 1};
  BOOST_TEST(throws_saying<TrainingSpikeException>("aten::sqrt", [&] { go(); }));
  BOOST_TEST(findings == (is_last_rank() ? 1 : 0));
  BOOST_TEST((says("saved a checkpoint at step 9") && says("the evidence is in")));
}

BOOST_FIXTURE_TEST_CASE(evidence_repeats_a_refused_batch_on_one_process, Run) {
  double first_loss = 0;
  change = [&](Loss& loss, int number) {
    if (number == 1004) first_loss = loss.value.item<double>();
    if (number == 1005 && is_last_rank()) loss.value = loss.value * inf32;
  };
  options.debug.keep_evidence = 1;
  go();
  const std::string expected = job().all_gather(c10::str(first_loss)).back();
  if (job().rank() != 0) return;
  Learner fresh;
  const auto plain = [&](const MicroBatch& batch) { return fresh.net.loss(batch[0]); };
  const Reproduction result = reproduce(fresh.net, fresh.optimizer, plain, folder.path(), 9);
  BOOST_TEST((result.rank == last_rank() && has_words(result.recorded, "micro-batch 1")));
  BOOST_TEST(c10::str(result.losses.at(0)) == expected);
  BOOST_TEST(throws_saying<InputError>(
      "only of 9", [&] { reproduce(fresh.net, fresh.optimizer, plain, folder.path(), 8); }));
}

BOOST_FIXTURE_TEST_CASE(bad_options_are_refused_on_every_rank_by_name, Run) {
  options.accumulation = 0;
  BOOST_TEST(throws_saying<InputError>("accumulation is 0", [&] { go(); }));
  if (job().size() == 1) return;
  options.accumulation = 1;
  options.val_check_interval = is_last_rank() ? 5 : 4;
  BOOST_TEST(throws_saying<InputError>("val_check_interval is 5", [&] { go(); }));
}

BOOST_FIXTURE_TEST_CASE(a_loss_can_announce_its_own_change, Run) {
  change = [](Loss& loss, int number) {
    if (number >= 1000) loss.value = loss.value + 1e4;
    loss.announces_change = number == 1000;
  };
  go();
  BOOST_TEST((summary.position.batch == 20 && summary.position.step == 20));
}

BOOST_AUTO_TEST_SUITE_END()
