#include "trainer/journal.hpp"

#include <cmath>
#include <cstring>

#include "guard/report.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {
std::string options_file_text(const GuardOptions& options);
namespace {

std::string events_in_short(const Verdict& verdict) {
  if (verdict.excluded) return "excluded";
  std::string text;
  for (const Event& event : verdict.events) {
    text += c10::str(text.empty() ? "" : "; ", event.signal, ' ', to_string(event.kind), ": ",
                     event.transient ? "transient" : to_string(event.action));
  }
  return text;
}

}  // namespace

Journal::Journal(GuardedModel& model, const LogOptions& options)
    : model_(model), per_rank_(options.per_rank) {
  const GuardOptions& guard = model.engine.options();
  if (guard.directory.empty()) return;
  on_rank_zero(model.communicator, [&] {
    const std::filesystem::path file = guard.directory / "options.json";
    const std::string text = options_file_text(guard);
    if (std::filesystem::exists(file) && real_files().read(file) != text) {
      report(model.communicator, guard,
             "the guard's options differ from those of the last start; the new ones apply");
    }
    real_files().replace(file, text);
    log_.emplace(guard.directory, model.engine.position().batch, options.tensorboard);
    return std::string();
  });
}

LogRow Journal::row_for(const Verdict& verdict, double own_weight) {
  LogRow row{.batch = verdict.batch, .events = events_in_short(verdict)};
  if (verdict.applied) row.step = model_.engine.position().step;
  for (const Reading& reading : model_.engine.readings()) {
    if (reading.value) row.values.emplace_back(reading.signal, *reading.value);
    if (reading.expected) row.values.emplace_back(reading.signal + "_expected", *reading.expected);
    if (reading.limit) row.values.emplace_back(reading.signal + "_limit", *reading.limit);
  }
  if (!std::isnan(verdict.grad_norm)) row.values.emplace_back("avg_grad_norm", verdict.grad_norm);
  if (per_rank_) add_ranks(row, own_weight);
  return row;
}

void Journal::add_ranks(LogRow& row, double own_weight) {
  const auto readings = model_.engine.readings();
  // The weight, then for each signal whether it has a value, and that value.
  std::vector<double> values{own_weight};
  for (const Reading& reading : readings) {
    values.insert(values.end(), {reading.own_value ? 1.0 : 0.0, reading.own_value.value_or(0)});
  }
  std::string bytes(values.size() * sizeof(double), '\0');
  std::memcpy(bytes.data(), values.data(), bytes.size());
  model_.engine.meet();
  const std::vector<std::string> ranks = model_.communicator.gather(bytes);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    std::memcpy(values.data(), ranks[rank].data(), bytes.size());
    const std::string suffix = "/rank" + std::to_string(rank);
    for (std::size_t i = 0; i < readings.size(); ++i) {
      if (values[1 + (2 * i)] == 0) continue;
      row.values.emplace_back(readings[i].signal + suffix, values[2 + (2 * i)]);
    }
    if (values[0] > 0) row.values.emplace_back("weight" + suffix, values[0]);
  }
}

void Journal::write(const LogRow& row) {
  if (log_) log_->write(row);
}

void Journal::rewind(std::int64_t batch) {
  if (log_) log_->rewind(batch);
}

void Journal::sync() {
  if (log_) log_->sync();
}

}  // namespace spikeguard
