#include <future>
#include <limits>
#include <type_traits>

#include <torch/data/datasets/tensor.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <boost/test/unit_test.hpp>

#include "spikeguard/checkpoint_store.hpp"
#include "spikeguard/torch_guard.hpp"
#include "spikeguard/trainer.hpp"
#include "spikeguard/with_indices.hpp"
#include "support/scratch_folder.hpp"
#include "surface/numbered.hpp"

// A user's program for version 0.2: it must compile and pass as it is.
namespace spikeguard::test {
namespace {

static_assert(numbered_from_zero({Cause::hardware, Cause::samples, Cause::data, Cause::state,
                                  Cause::recipe}));
static_assert(std::has_virtual_destructor_v<CheckpointStore>);

class LeastStore : public CheckpointStore {
 public:
  std::vector<std::int64_t> batches() override { return {}; }
  std::future<void> save(std::int64_t /*batch*/, std::string_view /*state*/) override { return {}; }
  std::string read(std::int64_t /*batch*/) override { return {}; }
  void load(std::int64_t /*batch*/) override {}
  void remove(std::int64_t /*batch*/) override {}
};

class IndexedSource : public DataSource {
 public:
  void start(std::int64_t /*epoch*/) override {}
  std::optional<MicroBatch> next() override { return MicroBatch{torch::ones({2, 2})}; }
  std::vector<std::int64_t> indices() const override { return {7, 9}; }
};

struct RecoveringModel {
  torch::nn::Linear model{2, 1};
  torch::optim::SGD optimizer{model->parameters(), torch::optim::SGDOptions(1e-6)};
  SingleProcess alone;
  ScratchFolder folder;
  std::vector<Event> events;
  GuardOptions options{.directory = folder.path(),
                       .log = [](std::string_view) {},
                       .watch = false,
                       .recover = true,
                       .recovery = {.budget = 2.5, .max_attempts = 3, .signal = ""},
                       .on_event = [this](const Event& event) { events.push_back(event); }};
};

}  // namespace

BOOST_AUTO_TEST_SUITE(released_recovery)

BOOST_FIXTURE_TEST_CASE(options_and_results_keep_their_fields, RecoveringModel) {
  BOOST_TEST(RecoveryOptions({2.5, 3, "reward"}).signal == "reward");
  BOOST_TEST(RecoverySummary({1, 2, 0.5, 3, 4, 5}).budget == 5);
  const RecoverySummary summary{
      .returns = 1, .dropped_samples = 2, .cap = 0.5, .experiments = 3, .redone = 4, .budget = 5};
  BOOST_TEST(!describe(summary).empty());
  BOOST_TEST(to_string(Cause::recipe) == "recipe");

  LeastStore store;
  const TorchOptions own{.extra_state = {{"module", ExtraState::of(model)},
                                         {"tensor", ExtraState::of(torch::ones(2))}},
                         .snapshot_every = 1LL << 40,
                         .snapshot_memory = 1ULL << 40U,
                         .store = &store,
                         .gradients_in_place = true};
  BOOST_TEST(own.extra_state.at("tensor").tensors().size() == 1U);

  auto dataset = with_indices(torch::data::datasets::TensorDataset(torch::ones({4, 2})));
  static_assert(
      std::is_same_v<decltype(dataset), WithIndices<torch::data::datasets::TensorDataset>>);
  const Indexed<std::vector<torch::data::TensorExample>> batch = dataset.get_batch({3, 1});
  BOOST_TEST(batch.indices == std::vector<std::int64_t>({3, 1}));
}

BOOST_FIXTURE_TEST_CASE(a_loop_keeps_its_methods, RecoveringModel) {
  const auto loss_of = [&](const at::Tensor& x) { return model(x).square().mean(1); };
  const auto select = [](const at::Tensor& x, std::span<const std::int64_t> places) {
    return x.index_select(0, torch::tensor(at::IntArrayRef(places.data(), places.size())));
  };
  const at::Tensor sound = torch::ones({4, 2});
  const at::Tensor broken = sound.clone();
  broken[1] = std::numeric_limits<float>::quiet_NaN();

  TorchGuard guard(model, optimizer, alone, options);
  BOOST_TEST(guard.run(loss_of, sound).applied);
  guard.announce_change();
  BOOST_TEST(guard.run_accumulated(loss_of, std::vector{sound, sound}).applied);
  const Verdict verdict = guard.run(loss_of, broken, select);
  BOOST_CHECK(verdict.cause == Cause::samples && verdict.dropped_samples == 1);
  BOOST_CHECK(events.back().cause == Cause::samples && events.back().dropped_samples == 1);
  BOOST_TEST(!guard.drop("too long").applied);
  BOOST_TEST(guard.recovery().value().dropped_samples == 1);

  Guard engine(alone, {.log = options.log});
  engine.announce_change();
  engine.drop_batch("too long");
}

BOOST_FIXTURE_TEST_CASE(the_trainer_keeps_its_fields, RecoveringModel) {
  const LossFunction loss_of = [&](const MicroBatch& batch) {
    Loss loss(model(batch[0]).mean() + 10);
    loss.announces_change = true;
    return loss;
  };
  const auto select = [](const MicroBatch& batch, std::span<const std::int64_t>) { return batch; };
  IndexedSource source;
  const TrainingSummary summary = train(model, optimizer, alone, loss_of, source, nullptr,
                                        {.num_train_steps = 3, .guard = options, .select = select});
  BOOST_TEST(summary.directory == folder.path());
  BOOST_TEST(summary.recovery.value_or(RecoverySummary()).returns == 0);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
