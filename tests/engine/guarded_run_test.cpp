#include <fstream>
#include <limits>
#include <sstream>
#include <string>
#include <utility>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/text_state.hpp"
#include "record/batch_log.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "support/plain_gradients.hpp"
#include "support/thread_job.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(guarded_runs)

using namespace test;
using detail::Moment;

constexpr double broken = std::numeric_limits<double>::quiet_NaN();

// An adapter and its data that only note what the engine asks of them.
struct Noting final : detail::Adapter, detail::Cursor {
  Noting(Communicator& communicator, const GuardOptions& options,
         const detail::RunSettings& settings = {}, Placement placement = Placement::local)
      : plain(communicator, {{1}}, placement),
        run(communicator, *this, quietly(options, &told), settings) {
    saved.before_save = [this] {
      note("save");
      saved.texts["weights"] = std::to_string(run.guard().position().batch);
    };
    saved.after_load = [this] { note("load_" + saved.texts["weights"]); };
    run.start();
    run.begin_loop();
  }

  void note(const std::string& request) { asked += (asked.empty() ? "" : " ") + request; }
  std::string requests() { return std::exchange(asked, {}); }
  // Draws a batch, and returns the requests of its step.
  std::string step_on(double given, const detail::Pass& pass = {}) {
    BOOST_REQUIRE(run.next_batch(*this));
    asked.clear();
    loss = given;
    verdict = run.step(pass);
    return requests();
  }

  void share_weights() override { note("share"); }
  Gradients& gradients() override { return plain; }
  std::vector<detail::Observation> take_observations() override { return {{"loss", loss}}; }
  bool scaler_can_back_off() override { return has_scaler; }
  void update_scaler(bool overflow) override { note(overflow ? "back_off" : "scaler"); }
  void clear_gradients() override { note("clear"); }
  void drop_observations() override { note("drop"); }
  void remember_buffers() override { note("+buffers"); }
  void restore_buffers() override { note("-buffers"); }
  void set_buffers_aside() override { note("+aside"); }
  void bring_buffers_back() override { note("-aside"); }
  double highest_rate() override { return 0.5; }
  std::vector<detail::WeightSize> weight_sizes() override { return {}; }
  void swap_weights(int /*slot*/) override { note("swap"); }
  void remember_generators(Moment at) override {
    note(at == Moment::batch_drawn ? "+drawn" : "+pass");
  }
  void restore_generators(Moment at) override {
    note(at == Moment::batch_drawn ? "-drawn" : "-pass");
  }
  void on_refusal(const Verdict& refused) override {
    note(run.guard().is_excluded(refused.batch) ? "refusal_on_record" : "refusal");
  }
  std::vector<detail::NonFiniteTensor> non_finite_tensors(detail::Scanned /*which*/) override {
    return {};
  }
  std::optional<double> learning_rate() override { return 0.5; }
  void step(double /*lr_scale*/, const std::function<double()>& /*evaluate*/) override {
    note("step");
  }
  detail::TrainingState& state() override { return saved; }
  std::optional<std::string> failure_text(const std::exception& error) override {
    return error.what();
  }
  Drawn draw() override {
    note("draw");
    return Drawn::batch;
  }

  PlainGradients plain;
  TextState saved;
  std::string told;
  detail::GuardedRun run;
  std::string asked;
  double loss = 0;
  bool has_scaler = false;
  Verdict verdict;
};

struct OneRank {
  GuardOptions options(Action on_spike = Action::skip) const {
    GuardOptions options{.directory = folder.path(), .rollback = {.lookback = 1}};
    options.set_on_spike(on_spike);
    return options;
  }

  ScratchFolder folder;
  SingleProcess alone;
};

BOOST_FIXTURE_TEST_CASE(a_checkpoint_comes_before_the_draw_and_a_stop_saves_once, OneRank) {
  Noting model(alone, options(), {.checkpoint_every = 5});
  BOOST_TEST(model.run.next_batch(model));
  BOOST_TEST(model.requests() == "share +buffers save draw +buffers +drawn");
  model.run.guard().request_stop();
  model.run.step();
  BOOST_TEST(model.requests() == "scaler step clear");
  for (const char* expected : {"+buffers save", "+buffers"}) {
    model.run.begin_loop();
    BOOST_TEST((!model.run.next_batch(model) && !model.run.next_epoch(true)));
    BOOST_TEST(model.requests() == expected);
  }
}

BOOST_FIXTURE_TEST_CASE(a_refusal_is_recorded_then_undone_then_rolled_back, OneRank) {
  Noting model(alone, options(Action::rollback), {.checkpoint_every = 2});
  for (int batch = 0; batch < 4; ++batch) model.step_on(2);
  BOOST_TEST(model.step_on(broken) ==
             "drop clear -buffers -drawn refusal_on_record load_2 drop clear +buffers");
  BOOST_TEST(std::ranges::count(get_file(folder / "metrics.csv"), '\n') == 3);
}

BOOST_FIXTURE_TEST_CASE(a_raise_is_undone_and_logged_before_it_is_thrown, OneRank) {
  Noting model(alone, options(Action::raise));
  BOOST_CHECK_THROW(model.step_on(broken), TrainingSpikeException);
  BOOST_TEST(model.requests() == "drop clear -buffers -drawn refusal_on_record");
  BOOST_TEST(get_file(folder / "metrics.csv").find("loss non_finite: raise") != std::string::npos);
}

BOOST_FIXTURE_TEST_CASE(an_overflow_only_drops_its_gradients, OneRank) {
  Noting model(alone, options());
  model.has_scaler = true;
  model.plain.values = {{broken}};
  BOOST_TEST(model.step_on(2) == "back_off clear");
}

BOOST_FIXTURE_TEST_CASE(a_retry_meets_the_state_of_the_first_attempt, OneRank) {
  Noting model(alone, options());
  const auto pass = [&](bool probed) {
    model.note(probed ? "probed" : "pass");
    if (probed) model.loss = 2;
    return std::string();
  };
  BOOST_TEST(model.step_on(broken, pass) ==
             "+pass pass drop clear -buffers -drawn -pass probed scaler step clear");
  BOOST_TEST(model.verdict.events.at(0).transient);
}

BOOST_FIXTURE_TEST_CASE(a_pass_that_throws_is_undone_and_leaves_no_retry_behind, OneRank) {
  Noting model(alone, options());
  const auto pass = [](bool probed) { return probed ? throw Error("no memory") : std::string(); };
  BOOST_TEST(throws_saying<RankFailure>("no memory", [&] { model.step_on(broken, pass); }));
  BOOST_TEST(model.requests().ends_with("-pass drop clear -buffers -drawn"));
  model.step_on(2);
  BOOST_TEST((model.verdict.batch == 0 && model.verdict.events.empty()));
}

BOOST_AUTO_TEST_CASE(a_nan_that_was_spread_before_the_verdict_is_traced_to_its_rank) {
  run_ranks(3, [](Communicator& communicator) {
    Noting model(communicator, {}, {}, Placement::replicated);
    model.plain.values = {{broken}};
    model.step_on(2, [&](bool /*probed*/) { return communicator.rank() == 2 ? "a root" : ""; });
    BOOST_TEST(model.verdict.events.at(0).origin == "a root, on rank 2");
  });
}

BOOST_AUTO_TEST_CASE(a_healthy_step_with_its_log_makes_one_collective) {
  const ScratchFolder folder;
  run_ranks(2, [&](Communicator& communicator) {
    Noting model(communicator, {.directory = folder.path()}, {}, Placement::replicated);
    const auto before = collectives(communicator);
    for (int batch = 0; batch < 10; ++batch) model.step_on(2);
    BOOST_TEST(collectives(communicator) - before == 10);
  });
}

BOOST_FIXTURE_TEST_CASE(a_programs_own_files_in_the_folder_are_left_alone, OneRank) {
  put_file(folder / "options.json", R"({"width": 64})");
  put_file(folder / "metrics.csv", "epoch,loss\n");
  Noting model(alone, options());
  for (int batch = 0; batch < 20; ++batch) model.step_on(2);
  BOOST_TEST(get_file(folder / "options.json") == R"({"width": 64})");
  BOOST_TEST(get_file(folder / "metrics.csv") == "epoch,loss\n");
  BOOST_TEST(std::ranges::count(model.told, '\n') == 2);
  BOOST_TEST(throws_saying<InputError>("Move it away", [&] { model.run.open_log(); }));
}

BOOST_FIXTURE_TEST_CASE(a_programs_own_log_is_left_alone_before_it_is_flushed, OneRank) {
  std::ofstream own(folder / "metrics.csv");
  own << "epoch,loss\n";
  Noting model(alone, options());
  for (int batch = 0; batch < 20; ++batch) model.step_on(2);
  own.close();
  BOOST_TEST(get_file(folder / "metrics.csv") == "epoch,loss\n");
  BOOST_TEST(model.told.find("another program may be writing it") != std::string::npos);
}

BOOST_FIXTURE_TEST_CASE(a_loop_with_a_second_step_for_each_draw_has_its_buffers_kept, OneRank) {
  Noting model(alone, options());
  model.step_on(2);
  model.run.step();
  BOOST_TEST(model.step_on(2) == "scaler step clear +buffers");
}

BOOST_AUTO_TEST_CASE(no_fault_of_the_disk_ends_a_run_or_loses_a_row) {
  const auto scenario = [](const ScratchFolder& folder, FaultyFiles& files, Fault fault) {
    if (is_crash(fault)) return;
    SingleProcess alone;
    std::string told;
    Guard guard(alone, quietly({.directory = folder.path()}, &told));
    {
      BatchLog log(guard, alone, true, false, files);
      for (int batch = 0; batch < 6; ++batch) {
        log.begin_row(check_loss(guard, 2), 1);
        log.end_row();
        if (batch == 3) log.sync();
      }
    }
    std::istringstream rows(get_file(folder / "metrics.csv"));
    std::string batches;
    for (std::string row; std::getline(rows, row);) batches += row.substr(0, row.find(',') + 1);
    BOOST_TEST(batches == "batch,0,1,2,3,4,5,");
    BOOST_TEST((told.find("injected fault") != std::string::npos) == files.failed());
  };
  at_every_file_operation(scenario);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
