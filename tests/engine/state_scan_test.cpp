#include <limits>
#include <string>
#include <utility>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/text_state.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "support/plain_gradients.hpp"
#include "support/thread_job.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(state_scans)

using namespace test;
using Spoilt = std::vector<detail::NonFiniteTensor>;

// A model that is nothing but the list of its non-finite tensors, and ten batches an epoch.
struct Listing final : detail::Adapter, detail::Cursor {
  Listing(Communicator& communicator, const GuardOptions& options, std::int64_t every = 0,
          Spoilt at_start = {}, Spoilt saved = {})
      : live(std::move(at_start)),
        in_checkpoints(std::move(saved)),
        plain(communicator, {{1}}),
        run(communicator, *this, quietly(options, &told), {.checkpoint_every = every}) {
    texts.after_load = [this] { live = in_checkpoints; };
    run.start();
  }

  // `by_the_pass` is what the forward pass leaves not finite.
  Verdict step_on(double given = 2, const Spoilt& by_the_pass = {}) {
    live.insert(live.end(), by_the_pass.begin(), by_the_pass.end());
    loss = given;
    return run.step();
  }
  void epoch_whose_last_batch_spoils(bool spoils = true) {
    run.begin_loop();
    while (run.next_batch(*this)) {
      if (spoils && run.guard().position().batch == 9) live = {{"buffer codes"}};
      step_on();
    }
  }

  std::vector<detail::NonFiniteTensor> non_finite_tensors(detail::Scanned buffers) override {
    ++scans;
    return buffers == detail::Scanned::live ? live : remembered;
  }
  void remember_buffers() override { remembered = live; }
  void restore_buffers() override { live = remembered; }
  detail::TrainingState& state() override { return texts; }
  Drawn draw() override {
    return run.guard().position().batch_in_epoch < 10 ? Drawn::batch : at_the_end;
  }

  void share_weights() override {}
  Gradients& gradients() override { return plain; }
  std::vector<detail::Observation> take_observations() override { return {{"loss", loss}}; }
  bool scaler_can_back_off() override { return false; }
  void clear_gradients() override {}
  void drop_observations() override {}
  void set_buffers_aside() override {}
  void bring_buffers_back() override {}
  double highest_rate() override { return 0; }
  std::vector<detail::WeightSize> weight_sizes() override { return {}; }
  void swap_weights(int /*slot*/) override {}
  void remember_generators(detail::Moment /*moment*/) override {}
  void restore_generators(detail::Moment /*moment*/) override {}
  std::optional<double> learning_rate() override { return {}; }
  void step(double /*lr_scale*/, const std::function<double()>& /*evaluate*/) override {}
  std::optional<std::string> failure_text(const std::exception& /*error*/) override { return {}; }

  Spoilt live;
  Spoilt remembered;
  Spoilt in_checkpoints;
  int scans = 0;
  double loss = 0;
  Drawn at_the_end = Drawn::nothing;
  TextState texts;
  PlainGradients plain;
  std::string told;
  detail::GuardedRun run;
};

struct InAFolder {
  ScratchFolder folder;
  SingleProcess alone;
  GuardOptions options{.directory = folder.path()};
};

constexpr double nan_loss = std::numeric_limits<double>::quiet_NaN();

BOOST_AUTO_TEST_CASE(only_buffers_and_frozen_parameters_can_be_meant_to_be_infinite) {
  struct Case {
    detail::NonFiniteTensor tensor;
    bool from_the_start;
    bool is_saved;
  };
  for (const Case& each : {Case{{"a"}, true, true},
                           {{"a"}, false, false},
                           {{"a", false, true}, false, true},
                           {{"a", true, false}, true, false},
                           {{"a", true, true}, false, false}}) {
    InAFolder job;
    Listing model(job.alone, job.options, 0, each.from_the_start ? Spoilt{each.tensor} : Spoilt{});
    model.step_on();
    model.live = {each.tensor};
    BOOST_TEST(model.run.save_checkpoint() == each.is_saved);
  }
}

BOOST_FIXTURE_TEST_CASE(an_exempt_tensor_hides_no_other_and_can_lose_its_exemption, InAFolder) {
  Listing model(alone, options, 0, {{"a"}});
  model.step_on();
  model.live = {{"a"}, {"b"}};
  BOOST_TEST(model.run.non_finite_state().value_or("") == "b");
  model.run.withdraw_exemptions({"a"});
  BOOST_TEST(model.run.non_finite_state().value_or("") == "a");
}

BOOST_AUTO_TEST_CASE(what_is_loaded_before_the_first_batch_is_exempt_too) {
  for (const bool opens_batches : {true, false}) {
    InAFolder job;
    Listing model(job.alone, job.options);
    model.live = {{"buffer placeholder"}};
    if (opens_batches) model.run.open_batch();
    model.step_on();
    BOOST_TEST((model.step_on(nan_loss).action == Action::skip));
    BOOST_TEST(model.run.save_checkpoint());
  }
}

BOOST_AUTO_TEST_CASE(what_a_batch_does_to_the_buffers_is_its_own_fault_and_exempts_nothing) {
  for (const bool opens_batches : {true, false}) {
    InAFolder job;
    Listing model(job.alone, job.options);
    for (int batch = 0; batch < 2; ++batch) {
      if (opens_batches) model.run.open_batch();
      BOOST_TEST(model.step_on(nan_loss, {{"buffer mean"}}).events.at(0).signal == "loss");
    }
    model.step_on(2, {{"buffer mean"}});
    BOOST_TEST(!model.run.save_checkpoint());
  }
}

BOOST_FIXTURE_TEST_CASE(a_healthy_step_scans_nothing, InAFolder) {
  Listing model(alone, options);
  model.step_on();
  const int before = model.scans;
  for (int batch = 0; batch < 10; ++batch) {
    model.run.open_batch();
    model.step_on();
  }
  BOOST_TEST(model.scans == before);
}

BOOST_FIXTURE_TEST_CASE(the_check_after_a_resume_finds_what_was_saved_as_good, InAFolder) {
  BOOST_TEST(Listing(alone, options).run.save_checkpoint());
  Listing resumed(alone, options, 0, {}, {{"buffer codes"}});
  resumed.run.open_batch();
  BOOST_TEST(throws_saying<TrainingSpikeException>("buffer codes", [&] { resumed.step_on(); }));
}

BOOST_FIXTURE_TEST_CASE(a_refusal_at_the_end_of_an_epoch_is_left_to_the_next_one, InAFolder) {
  Listing model(alone, options, 5);
  model.run.next_epoch(true);
  model.epoch_whose_last_batch_spoils();
  model.run.begin_loop();
  BOOST_REQUIRE(model.run.next_batch(model));
  BOOST_TEST(model.step_on().rollback.has_value());
  BOOST_CHECK_NO_THROW(model.run.finish());
}

BOOST_FIXTURE_TEST_CASE(a_refusal_that_no_check_follows_raises_once, InAFolder) {
  Listing model(alone, options, 5);
  model.run.next_epoch(true);
  model.epoch_whose_last_batch_spoils();
  BOOST_TEST(throws_saying<TrainingSpikeException>("buffer codes", [&] { model.run.finish(); }));
  BOOST_CHECK_NO_THROW(model.run.finish());
}

BOOST_FIXTURE_TEST_CASE(a_guard_that_is_off_tells_of_the_state_and_does_not_raise, InAFolder) {
  options.enabled = false;
  Listing model(alone, options, 5);
  model.epoch_whose_last_batch_spoils();
  model.run.require_finite_state();
  BOOST_TEST(model.told ==
             "no checkpoint at step 10: buffer codes is not finite on rank 0\n"
             "at step 10, buffer codes is not finite on rank 0\n");
}

BOOST_FIXTURE_TEST_CASE(a_check_that_ends_uneven_data_does_not_use_up_the_doubt, InAFolder) {
  run_ranks(2, [&](Communicator& communicator) {
    Listing model(communicator, options, 5);
    if (communicator.rank() == 1) model.at_the_end = detail::Cursor::Drawn::surplus;
    model.run.next_epoch(true);
    model.epoch_whose_last_batch_spoils(communicator.rank() == 1);
    model.run.begin_loop();
    model.run.next_batch(model);
    BOOST_TEST(model.step_on().rollback.has_value());
  });
}

BOOST_AUTO_TEST_CASE(a_save_by_a_framework_raises_on_all_ranks_for_one) {
  run_ranks(3, [](Communicator& communicator) {
    Listing model(communicator, {});
    model.step_on();
    if (communicator.rank() == 1) model.live = {{"buffer codes"}};
    BOOST_TEST(throws_saying<TrainingSpikeException>("buffer codes is not finite on rank 1",
                                                     [&] { model.run.require_finite_state(); }));
  });
}

BOOST_FIXTURE_TEST_CASE(a_save_in_mid_batch_puts_back_what_that_batch_has_spoilt, InAFolder) {
  Listing model(alone, options);
  model.run.open_batch();
  model.live = {{"buffer mean"}};
  model.run.require_finite_state();
  BOOST_TEST(model.live.empty());
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
