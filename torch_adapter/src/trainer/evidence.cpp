#include "trainer/evidence.hpp"

#include "trainer/forward.hpp"

namespace spikeguard {
namespace {

std::string pack_evidence(GuardedModel& model, const Incident& incident,
                          std::span<const MicroBatch> batch, bool bf16) {
  const int rank = model.communicator.rank();
  const std::int64_t seed = model.engine.options().data_order.seed.value_or(0);
  TensorFile file;
  save_weights(named_parameters(model.model, model.optimizers), file);
  save_buffers(model.model, file);
  file.put_text("event", incident.report);
  file.put_text("rank", std::to_string(rank));
  file.put_text("seed", std::to_string(derive_seed(seed, SeedUse::pass, incident.batch, rank)));
  file.put_text("autocast", bf16 ? "bf16" : "");
  for (std::size_t micro = 0; micro < batch.size(); ++micro) {
    file.put_text(c10::str("batch/", micro), std::to_string(batch[micro].size()));
    for (std::size_t i = 0; i < batch[micro].size(); ++i) {
      if (batch[micro][i].defined()) file.put(c10::str("batch/", micro, '/', i), batch[micro][i]);
    }
  }
  return file.bytes();
}

std::vector<MicroBatch> unpack_batch(const TensorFile& file) {
  std::vector<MicroBatch> batch;
  while (file.has(c10::str("batch/", batch.size()))) {
    const std::string key = c10::str("batch/", batch.size());
    MicroBatch& micro = batch.emplace_back(std::stoul(file.text(key)));
    for (std::size_t i = 0; i < micro.size(); ++i) {
      if (file.has(c10::str(key, '/', i))) micro[i] = file.tensor(c10::str(key, '/', i));
    }
  }
  return batch;
}

}  // namespace

Incident incident_of(const Verdict& verdict) {
  const Event& event = detail::deciding_event(verdict);
  return {verdict.batch, event.ranks.empty() ? 0 : event.ranks.front(), describe(event)};
}

void save_evidence(GuardedModel& model, const Incident& incident, std::span<const MicroBatch> batch,
                   const TrainerOptions& options) {
  std::string bytes;
  model.run.or_fail_together([&] {
    if (incident.rank != model.communicator.rank()) return;
    bytes = pack_evidence(model, incident, batch, options.bf16);
  });
  model.run.save_evidence(incident.batch, incident.rank, bytes, options.debug.keep_evidence);
}

Reproduction reproduce(ModuleRef model, const Optimizers& optimizers, const LossFunction& loss,
                       const std::filesystem::path& directory, std::int64_t batch) {
  const NamedTensors parameters = named_parameters(*model.module, optimizers);
  const TensorFile file(detail::read_evidence(directory, batch));
  try {
    load_weights(file, parameters);
    load_buffers(file, *model.module);
  } catch (const InputError& error) {
    throw InputError(c10::str("the evidence does not fit this model: ", error.what()));
  }
  Reproduction result{.rank = std::stoi(file.text("rank")), .recorded = file.text("event")};
  const Forward forward(loss, parameters, file.text("autocast") == "bf16");
  const std::vector<MicroBatch> micro_batches = unpack_batch(file);
  Generators(parameters).seed(std::stoull(file.text("seed")));

  DetectAnomaly probe(*model.module, {.stop = false});
  for (const MicroBatch& micro_batch : micro_batches) {
    const Loss each = forward(micro_batch, &probe);
    if (each.weight == 0) continue;
    const at::Tensor mean = mean_loss(each.value);
    mean.div(static_cast<double>(micro_batches.size())).backward();
    result.losses.push_back(mean.item<double>());
  }
  result.finding = probe.finding();
  return result;
}

}  // namespace spikeguard
