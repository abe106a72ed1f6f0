#include <array>
#include <csignal>
#include <fstream>
#include <limits>
#include <type_traits>
#include <utility>

#include <boost/test/unit_test.hpp>

#include "spikeguard/communicator.hpp"
#include "spikeguard/detector.hpp"
#include "spikeguard/errors.hpp"
#include "spikeguard/gradients.hpp"
#include "spikeguard/guard.hpp"
#include "spikeguard/options.hpp"
#include "spikeguard/scan.hpp"
#include "spikeguard/stop_on_signal.hpp"
#include "spikeguard/verdict.hpp"
#include "support/scratch_folder.hpp"
#include "surface/numbered.hpp"

// A user's program for version 0.1: it must compile and pass as it is.
//
// Each aggregate is built twice. Designators fail if a field goes or moves. A field put in between
// keeps a plain list from reaching the last one.
namespace spikeguard::test {
namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

static_assert(numbered_from_zero({Mode::min, Mode::max}));
static_assert(numbered_from_zero({Rule::adaptive, Rule::lightning}));
static_assert(numbered_from_zero({EventKind::spike, EventKind::non_finite, EventKind::drift,
                                  EventKind::level_shift}));
static_assert(numbered_from_zero({Action::observe, Action::clip, Action::zero, Action::skip,
                                  Action::rollback, Action::raise}));
static_assert(numbered_from_zero({Stop::none, Stop::end_of_data, Stop::uneven_data,
                                  Stop::requested}));
static_assert(numbered_from_zero({Placement::local, Placement::replicated, Placement::sharded}));
static_assert(numbered_from_zero({ScalarType::fp32, ScalarType::fp64, ScalarType::fp16,
                                  ScalarType::bf16}));

static_assert(std::is_convertible_v<Error*, std::runtime_error*>);
static_assert(std::is_convertible_v<InputError*, Error*>);
static_assert(std::is_convertible_v<RankFailure*, Error*>);
static_assert(std::is_convertible_v<TrainingSpikeException*, Error*>);
static_assert(std::has_virtual_destructor_v<Communicator>);
static_assert(std::has_virtual_destructor_v<Gradients>);
static_assert(std::is_nothrow_move_constructible_v<Detector>);
static_assert(std::is_nothrow_move_assignable_v<Detector>);
static_assert(std::is_nothrow_move_constructible_v<Scanner>);
static_assert(std::is_nothrow_move_assignable_v<Scanner>);
static_assert(noexcept(std::declval<Guard&>().request_stop()));
static_assert(noexcept(std::declval<Guard&>().leave()));

class LeastCommunicator : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void sum(std::span<double> /*values*/) override {}
  std::vector<std::string> all_gather(std::string_view bytes) override {
    return {std::string(bytes)};
  }
};

class FullCommunicator final : public LeastCommunicator {
 public:
  void sum_floats(std::span<float> /*values*/) override {}
  bool sum_cuda_floats(std::span<float> /*values*/) override { return false; }
  std::string broadcast(std::string bytes) override { return bytes; }
  std::vector<std::string> gather(std::string_view bytes) override { return all_gather(bytes); }
  std::string scatter(const std::vector<std::string>& parts) override { return parts.at(0); }
};

class LeastGradients final : public Gradients {
 public:
  std::array<float, 2> values{3, 4};

  bool has(Placement placement) const override { return placement == Placement::local; }
  ScanResult scan(Placement /*placement*/) override { return scanner_.scan(views_); }
  std::string name(Placement /*placement*/, std::size_t /*tensor*/) const override { return "w"; }
  std::vector<std::pair<std::string, double>> norms() override { return {{"w", 5}}; }
  std::optional<std::string> non_finite_weight() override { return {}; }
  void zero_non_finite(Placement /*placement*/) override { scanner_.zero_non_finite(views_); }
  void scale(Placement /*placement*/, double factor) override { scanner_.scale(views_, factor); }
  void average() override {}

 private:
  Scanner scanner_;
  std::array<TensorView, 1> views_{TensorView{values.data(), values.size()}};
};

void ignore_report(std::string_view /*report*/) {}

}  // namespace

BOOST_AUTO_TEST_SUITE(released_engine)

BOOST_AUTO_TEST_CASE(options_keep_their_fields) {
  const DetectorOptions detector{.window = 9,
                                 .threshold = 2.5,
                                 .warmup = 3,
                                 .finite_only = false,
                                 .mode = Mode::max,
                                 .atol = 0.5,
                                 .rtol = 0.25,
                                 .rule = Rule::lightning};
  BOOST_CHECK(detector ==
              DetectorOptions({9, 2.5, 3, false, Mode::max, 0.5, 0.25, Rule::lightning}));

  const SignalOptions signal{.detector = detector,
                             .on_spike = Action::skip,
                             .on_drift = Action::raise,
                             .on_level_shift = Action::rollback};
  BOOST_CHECK(
      SignalOptions({detector, Action::skip, Action::raise, Action::rollback}).on_level_shift ==
      signal.on_level_shift);

  const SkipBudget budget{.in_a_row = 1, .share = 0.5, .window = 7};
  BOOST_TEST(SkipBudget({1, 0.5, 7}).window == budget.window);

  const RollbackOptions rollback{
      .lookback = 1, .max_attempts = 2, .probation = 3, .lr_scale = 0.5, .lr_batches = 7};
  BOOST_TEST(RollbackOptions({1, 2, 3, 0.5, 7}).lr_batches == rollback.lr_batches);

  const DataOrder order{.seed = 1, .global_batch_size = 2, .data_size = 1LL << 40};
  BOOST_CHECK(DataOrder({1, 2, 1LL << 40}).data_size == order.data_size);

  const std::map<std::string, SignalOptions> signals{{"accuracy", signal}};
  const GuardOptions named{.directory = "run",
                           .excluded = "old",
                           .data_order = order,
                           .loss = signal,
                           .grad_norm = signal,
                           .signals = signals,
                           .on_non_finite_gradient = Action::zero,
                           .max_grad_norm = 1.5,
                           .lookback = 2,
                           .budget = budget,
                           .rollback = rollback,
                           .enabled = false,
                           .log = ignore_report};
  const GuardOptions listed{"run", "old", order,  signal,   signal, signals,      Action::zero,
                            1.5,   2,     budget, rollback, false,  ignore_report};
  BOOST_CHECK(named.log && listed.log);
}

BOOST_AUTO_TEST_CASE(options_keep_their_defaults) {
  const GuardOptions options;
  for (const SignalOptions& signal : {options.loss, options.grad_norm, SignalOptions()}) {
    BOOST_CHECK(signal.detector ==
                DetectorOptions({1024, 6, 4, true, Mode::min, {}, {}, Rule::adaptive}));
    BOOST_CHECK(!signal.on_spike && signal.on_drift == Action::observe && !signal.on_level_shift);
  }
  BOOST_CHECK(options.directory.empty() && options.excluded.empty() && options.signals.empty());
  const DataOrder& order = options.data_order;
  BOOST_CHECK(!order.seed && !order.global_batch_size && !order.data_size);
  BOOST_CHECK(options.on_non_finite_gradient == Action::skip && !options.max_grad_norm);
  BOOST_CHECK(options.lookback == 0 && options.enabled && !options.log);
  const SkipBudget& budget = options.budget;
  BOOST_CHECK(budget.in_a_row == 20 && budget.share == 0.25 && budget.window == 200);
  const RollbackOptions& rollback = options.rollback;
  BOOST_CHECK(rollback.lookback == 8 && rollback.max_attempts == 3 && rollback.probation == 20);
  BOOST_CHECK(rollback.lr_scale == 1 && rollback.lr_batches == 100);
}

BOOST_AUTO_TEST_CASE(options_have_a_preset_a_shorthand_and_a_file) {
  const DetectorOptions rule = DetectorOptions::lightning();
  BOOST_CHECK(rule.rule == Rule::lightning && rule.window == 10 && rule.warmup == 1 &&
              rule.rtol == 2.0);
  GuardOptions options = GuardOptions::lightning();
  BOOST_CHECK(options.loss.detector == rule && options.loss.on_spike == Action::raise);
  options.set_on_spike(Action::rollback);
  BOOST_CHECK(options.on_non_finite_gradient == Action::rollback);
  BOOST_CHECK_THROW(options.set_on_spike(Action::clip), InputError);
  const ScratchFolder folder;
  std::ofstream(folder / "options.json") << R"({"lookback": 5})";
  options.load(folder / "options.json");
  BOOST_TEST(options.lookback == 5);
}

BOOST_AUTO_TEST_CASE(results_keep_their_fields) {
  constexpr std::int64_t far = 1LL << 40;
  const Judgement judgement{
      .event = EventKind::drift, .expected = 1.5, .limit = 2.5, .score = 3.5, .age = far};
  BOOST_TEST(Judgement({EventKind::drift, 1.5, 2.5, 3.5, far}).age == judgement.age);

  const Position position{
      .batch = far, .step = far + 1, .epoch = far + 2, .batch_in_epoch = far + 3};
  BOOST_CHECK(position == Position({far, far + 1, far + 2, far + 3}));

  const Reading reading{
      .signal = "loss", .value = 1.5, .expected = 2.5, .limit = 3.5, .own_value = 4.5};
  BOOST_CHECK(Reading({"loss", 1.5, 2.5, 3.5, 4.5}).own_value == reading.own_value);

  const BatchRange range{.first = far, .last = far + 1};
  BOOST_CHECK(range == BatchRange({far, far + 1}));

  const Rollback rollback{
      .to_batch = far, .excluded = range, .attempt = 2, .lr_scale = 0.5, .lr_batches = far};
  BOOST_TEST(Rollback({far, range, 2, 0.5, far}).lr_batches == rollback.lr_batches);

  const std::vector<int> ranks{0, 1};
  const Event event{.kind = EventKind::spike,
                    .signal = "loss",
                    .action = Action::skip,
                    .batch = far,
                    .since_batch = far,
                    .value = 1.5,
                    .expected = 2.5,
                    .limit = 3.5,
                    .ranks = ranks,
                    .host = "host",
                    .micro_batch = 1,
                    .parameters = "w",
                    .origin = "log",
                    .transient = true,
                    .remedy = "remedy"};
  const Event listed_event{
      EventKind::spike, "loss", Action::skip, far,   far,  1.5,     2.5, 3.5, ranks,
      "host",           1,      "w",          "log", true, "remedy"};
  BOOST_TEST(listed_event.remedy == event.remedy);
  BOOST_TEST(!describe(event).empty());

  const std::vector<Event> events{event};
  const Verdict verdict{.batch = far,
                        .applied = true,
                        .action = Action::clip,
                        .events = events,
                        .loss = 1.5,
                        .grad_norm = 2.5,
                        .lr_scale = 0.5,
                        .excluded = true,
                        .overflow = true,
                        .retry = true,
                        .stop = Stop::requested,
                        .rollback = rollback,
                        .reason = "reason"};
  const Verdict listed{far,  true, Action::clip, events,          1.5,      2.5,     0.5,
                       true, true, true,         Stop::requested, rollback, "reason"};
  BOOST_TEST(listed.reason == verdict.reason);
  BOOST_TEST(TrainingSpikeException(verdict).verdict().batch == far);
  BOOST_CHECK(Verdict().lr_scale == 1 && Rollback().lr_scale == 1 && Rollback().attempt == 1);
  BOOST_CHECK(Position() == Position({0, 0, 0, 0}));
}

BOOST_AUTO_TEST_CASE(names_and_errors) {
  std::string names;
  for (int i = 0; i < 6; ++i) names.append(to_string(static_cast<Action>(i))).append(" ");
  for (int i = 0; i < 4; ++i) names.append(to_string(static_cast<EventKind>(i))).append(" ");
  for (int i = 0; i < 4; ++i) names.append(to_string(static_cast<Stop>(i))).append(" ");
  BOOST_TEST(names ==
             "observe clip zero skip rollback raise spike non_finite drift level_shift none "
             "end_of_data uneven_data requested ");
  const std::string text = "text";
  BOOST_TEST(Error(text).what() == text);
  BOOST_TEST(InputError("text").what() == text);
  BOOST_TEST(RankFailure(text).what() == text);
}

BOOST_AUTO_TEST_CASE(a_detector_is_a_value) {
  Detector detector;
  BOOST_CHECK(detector == Detector(DetectorOptions(), 1));
  BOOST_TEST(Detector({.window = 16}).options().window == 16);
  for (int i = 0; i < 20; ++i) BOOST_CHECK(!detector.update(1 + ((i % 3) / 100.0)).event);
  const Detector copy = detector;
  BOOST_CHECK(copy.judge(50).event == EventKind::spike);
  Detector other;
  const std::string state = copy.save();
  other.load(state);
  BOOST_CHECK(other == copy);
  other = Detector();
  BOOST_CHECK(other != copy);
  other = copy;
  BOOST_CHECK(Detector(std::move(other)) == copy);
  BOOST_CHECK_THROW(detector.load("{"), InputError);
}

BOOST_AUTO_TEST_CASE(a_scanner_reads_and_changes_views) {
  std::array<double, 3> values{3, not_a_number, 4};
  const TensorView view{.data = values.data(),
                        .size = 3,
                        .type = ScalarType::fp64,
                        .cuda_device = std::nullopt,
                        .stream = nullptr};
  BOOST_CHECK(TensorView({nullptr, 3, ScalarType::fp64, 0, &values}).stream == &values);
  BOOST_CHECK(TensorView().type == ScalarType::fp32 && !TensorView().cuda_device);
  const ScanResult wanted{.norm = 5.0, .non_finite = 1, .first_non_finite = 0};
  BOOST_CHECK(ScanResult({5.0, 1, 0}).first_non_finite == wanted.first_non_finite);

  // Calling it would start the driver.
  bool (*const volatile has_cuda)() = &Scanner::has_cuda;
  BOOST_CHECK(has_cuda != nullptr);

  Scanner scanner;
  scanner = Scanner();
  scanner.set_threads(1);
  const std::vector<TensorView> tensors{view};
  const ScanResult result = scanner.scan(tensors);
  BOOST_TEST(result.norm == wanted.norm, boost::test_tools::tolerance(1e-6));
  BOOST_CHECK(result.non_finite == 1 && result.first_non_finite == wanted.first_non_finite);
  scanner.zero_non_finite(tensors);
  scanner.scale(tensors, 2);
  const std::vector<TensorView> scalars{{values.data(), 1, ScalarType::fp64}};
  BOOST_TEST(scanner.scan(tensors, scalars).non_finite == 0);
  const std::span<const double> norms = std::as_const(scanner).norms();
  BOOST_TEST(norms[0] == 10.0, boost::test_tools::tolerance(1e-6));
  const std::span<const double> fetched = std::as_const(scanner).scalars();
  BOOST_TEST(fetched[0] == 6);
}

BOOST_AUTO_TEST_CASE(a_communicator_needs_four_functions) {
  LeastCommunicator least;
  FullCommunicator full;
  SingleProcess single;
  for (Communicator* each : std::array<Communicator*, 3>{&least, &full, &single}) {
    std::array<double, 1> doubles{2};
    std::array<float, 1> floats{3};
    each->sum(doubles);
    each->sum_floats(floats);
    BOOST_CHECK(each->rank() == 0 && each->size() == 1 && doubles[0] == 2 && floats[0] == 3);
    BOOST_TEST(!each->sum_cuda_floats({}));
    BOOST_TEST(each->all_gather("a").at(0) == "a");
    BOOST_TEST(each->broadcast("b") == "b");
    BOOST_TEST(each->gather("c").at(0) == "c");
    BOOST_TEST(each->scatter({"d"}) == "d");
  }
}

BOOST_AUTO_TEST_CASE(a_guard_judges_what_it_is_lent) {
  LeastCommunicator communicator;
  LeastGradients gradients;
  const Attempt named{
      .gradients = &gradients, .can_retry = true, .origin = "", .scaler_can_back_off = true};
  BOOST_TEST(Attempt({&gradients, true, "", true}).scaler_can_back_off ==
             named.scaler_can_back_off);
  BOOST_CHECK(!Attempt().gradients && !Attempt().can_retry && !Attempt().scaler_can_back_off);

  Guard guard(communicator,
              {.signals = {{"other", {}}}, .max_grad_norm = 2.5, .log = ignore_report});
  const Guard& reader = guard;
  const std::string start = reader.save();
  guard.observe(1.0);
  guard.observe(5.0, 3.0);
  guard.observe("other", 1.0);
  guard.observe("other", 9.0, 3.0);
  const Verdict verdict = guard.check({.gradients = &gradients});
  BOOST_CHECK(verdict.applied && verdict.loss == 4);
  BOOST_TEST(gradients.values[0] == 1.5F, boost::test_tools::tolerance(1e-5F));
  const std::span<const Reading> readings = reader.readings();
  BOOST_CHECK(readings[0].signal == "loss" && readings[1].signal == "grad_norm" &&
              readings[2].value == 7.0);

  const std::string trained = reader.save();
  guard.set_restore_points({0});
  guard.observe(not_a_number);
  BOOST_TEST(guard.check({.can_retry = true}).retry);
  guard.observe(not_a_number);
  BOOST_CHECK(guard.check().action == Action::skip);
  BOOST_CHECK(reader.is_excluded(1) && reader.rollbacks() == 0 &&
              reader.options().max_grad_norm == 2.5);
  const std::optional<std::string> why = reader.why_outdated(start);
  BOOST_CHECK(!why);
  guard.load(trained);
  BOOST_TEST(guard.pass_over().excluded);
  guard.meet();
  BOOST_CHECK(guard.end_of_data().stop == Stop::end_of_data);
  guard.observe(4.0);
  guard.check();
  guard.end_epoch();
  BOOST_CHECK(reader.position() == Position({3, 2, 2, 0}));
  BOOST_CHECK_THROW(guard.fail("broken"), RankFailure);
  guard.leave();
}

BOOST_AUTO_TEST_CASE(a_guard_stops_on_request_and_on_a_signal) {
  SingleProcess alone;
  for (const bool by_signal : {false, true}) {
    Guard guard(alone, {.log = ignore_report});
    const StopOnSignal scope(guard);
    if (by_signal) {
      BOOST_TEST(std::raise(SIGUSR1) == 0);
    } else {
      guard.request_stop();
    }
    guard.observe(1.0);
    BOOST_CHECK(guard.check().stop == Stop::requested);
  }
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
