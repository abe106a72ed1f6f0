// Runs under mpirun, which names this suite.
#include <torch/optim/adamw.h>

#include "probes/planted_fault.hpp"
#include "spikeguard/mpi.hpp"
#include "spikeguard/trainer.hpp"

namespace spikeguard::test {

struct ExampleOnRanks {
  ExampleOnRanks() {
    BOOST_TEST_REQUIRE(world.size() == 2);
    torch::manual_seed(world.rank());
  }

  /// Calls `check` with each fault planted on each rank in turn. No weight may move.
  void plant_everywhere(const std::function<void(const Fault&, int rank)>& check) {
    const auto before = weight_bits(*model);
    for (const int rank : {0, 1}) {
      for (const auto& fault : example_faults({not_a_number, infinity})) {
        if (world.rank() == rank) planted.emplace(fault);
        check(fault, rank);
        planted.reset();
      }
    }
    BOOST_TEST(weight_bits(*model).equal(before));
    BOOST_TEST(!at::hasCallbacks());
  }

  Tensor faulty_loss(const Tensor& text) {
    if (planted) planted->arm();
    return example_loss(model, text);
  }

  std::optional<PlantedFault> planted;
  MpiCommunicator world{{.deadline = std::chrono::seconds(60)}};
  std::nullptr_t seeded = (torch::manual_seed(1), nullptr);
  example::ByteTransformer model{tiny_size};
  torch::optim::AdamW optimizer{model->parameters()};
  GuardOptions quiet{.log = [](std::string_view) {}};
};

BOOST_FIXTURE_TEST_SUITE(two_ranks, ExampleOnRanks, *boost::unit_test::disabled())

BOOST_AUTO_TEST_CASE(the_retry_places_a_fault_on_either_rank_and_tells_both) {
  quiet.budget = {.in_a_row = 10000, .share = 1};
  TorchGuard guard(model, optimizer, world, quiet);
  std::int64_t batch = 0;
  plant_everywhere([&](const Fault& fault, int rank) {
    const Verdict verdict = guard.step([&] {
      auto loss = faulty_loss(random_text());
      loss.backward();
      return loss;
    });
    const Event& event = verdict.events.at(0);
    BOOST_TEST(fault.is_told_by(event.origin));
    BOOST_TEST(event.ranks == std::vector{rank});
    BOOST_TEST(event.batch == batch++);
    BOOST_TEST((!verdict.applied && !event.transient));
  });
}

BOOST_AUTO_TEST_CASE(detect_anomaly_places_a_fault_on_either_rank_and_stops_both) {
  std::vector texts{random_text()};
  LoaderSource source(texts);
  const TrainerOptions options{
      .num_train_steps = 1, .guard = quiet, .debug = {.detect_anomaly = true}};
  const auto loss = [&](const MicroBatch& batch) { return faulty_loss(batch[0]); };
  plant_everywhere([&](const Fault& fault, int rank) {
    std::string reason;
    try {
      train(model, optimizer, world, loss, source, nullptr, options);
    } catch (const TrainingSpikeException& raised) {
      reason = raised.verdict().reason;
    }
    const std::string batch = "at batch 0: ";
    BOOST_TEST_REQUIRE(reason.find(batch) != reason.npos, reason);
    BOOST_TEST(reason.starts_with("rank " + std::to_string(rank) + " "), reason);
    BOOST_TEST(fault.is_told_by(reason.substr(reason.find(batch) + batch.size())));
  });
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
