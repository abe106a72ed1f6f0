#include "record/batch_log.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include <fmt/format.h>

#include "decide/wording.hpp"
#include "guard/guard_internals.hpp"
#include "record/earlier_log.hpp"
#include "record/metrics_text.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/run_folder.hpp"
#include "storage/writer_lock.hpp"

namespace spikeguard {
namespace {

// A try after a failure reads the whole file, so tries become rarer.
constexpr int longest_pause = 256;
// A few tens of megabytes.
constexpr std::size_t most_waiting_rows = 50'000;

bool is_options_file(const std::filesystem::path& file) {
  try {
    GuardOptions().load(file);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

BatchLog::BatchLog(Guard& guard, Communicator& communicator, bool tensorboard, bool per_rank)
    : BatchLog(guard, communicator, tensorboard, per_rank, GuardInternals::record(guard).files()) {}

BatchLog::BatchLog(Guard& guard, Communicator& communicator, bool tensorboard, bool per_rank,
                   Files& files)
    : guard_(guard),
      communicator_(communicator),
      tensorboard_(tensorboard),
      per_rank_(per_rank),
      files_(files) {
  if (communicator.rank() == 0) directory_ = guard.options().directory;
}

BatchLog::~BatchLog() {
  if (::getpid() != process_) return;
  try {
    try {
      // Whoever cleared up after the last batch does not want the folder back.
      if (GuardInternals::record(guard_).folder_is_deleted()) return;
      write_waiting();
      if (is_open_) log_->repair();
    } catch (const Error& error) {
      // While rows wait, the user has been told.
      if (pause_ == 0) tell(fmt::format("the log may lack its last rows: {}", error.what()));
    }
  } catch (...) {
    // The user's log function has failed, so nobody can be told.
    return;
  }
}

void BatchLog::start() {
  detail::on_rank_zero(communicator_, [&] {
    if (directory_.empty()) return std::string();
    const GuardOptions& options = guard_.options();
    const std::filesystem::path file = directory_ / "options.json";
    const std::string text = options_file_text(options);
    const std::filesystem::path place = GuardInternals::record(guard_).folder() / file.filename();
    if (is_regular_file(place) && files_.read(file) != text) {
      if (!is_options_file(place)) {
        detail::report(communicator_, options,
                       fmt::format("{} is not an options file of this spikeguard, so it is left as "
                                   "it is; move it away before you replay or tune this run",
                                   printable(file.string())));
        return std::string();
      }
      detail::report(communicator_, options,
                     "the guard's options differ from those of the last start; the new ones apply");
    }
    files_.replace(file, text);
    return std::string();
  });
  clock_ = Clock::now();
}

void BatchLog::open() {
  owns_metrics_file_ = true;
  begin_at(guard_.position().batch);
  detail::on_rank_zero(communicator_, [&] {
    try {
      if (!directory_.empty()) open_at(guard_.position().batch);
    } catch (const InputError&) {
      throw;
    } catch (const Error&) {
      // The first row meets the same fault, and reports it.
      is_open_ = false;
    }
    return std::string();
  });
}

void BatchLog::begin_row(const Verdict& verdict, double own_weight) {
  if (verdict.stop == Stop::uneven_data) return;
  if (!directory_.empty()) {
    begin_at(verdict.batch);
    const bool is_announced = verdict.applied && GuardInternals::findings(guard_).is_announced;
    row_ = {.batch = verdict.batch, .events = events_in_short(verdict, is_announced)};
    // The row of the skip itself was cut off by a resume, or a kill came before it.
    const SkipLine* skip = verdict.excluded
                               ? GuardInternals::record(guard_).exclusions().skip_at(verdict.batch)
                               : nullptr;
    if (skip != nullptr) row_->events = excluded_in_short(skip->event);
    if (verdict.applied) row_->step = guard_.position().step;
    auto& values = row_->values;
    for (const Reading& reading : guard_.readings()) {
      if (reading.value) values.emplace_back(reading.signal, *reading.value);
      if (reading.expected) values.emplace_back(reading.signal + "_expected", *reading.expected);
      if (reading.limit) values.emplace_back(reading.signal + "_limit", *reading.limit);
    }
    if (!std::isnan(verdict.grad_norm)) values.emplace_back("avg_grad_norm", verdict.grad_norm);
    if (verdict.excluded) clock_.reset();
  }
  if (per_rank_) add_ranks(own_weight);
}

void BatchLog::add_ranks(double own_weight) {
  const auto readings = guard_.readings();
  // The weight, then for each signal whether it has a value, and that value.
  std::vector<double> values{own_weight};
  for (const Reading& reading : readings) {
    values.insert(values.end(), {reading.own_value ? 1.0 : 0.0, reading.own_value.value_or(0)});
  }
  const std::size_t size = values.size() * sizeof(double);
  guard_.meet();
  const auto ranks = communicator_.gather({reinterpret_cast<const char*>(values.data()), size});
  for (std::size_t rank = 0; row_ && rank < ranks.size(); ++rank) {
    std::memcpy(values.data(), ranks[rank].data(), size);
    const std::string suffix = fmt::format("/rank{}", rank);
    for (std::size_t i = 0; i < readings.size(); ++i) {
      if (values[1 + (2 * i)] == 0) continue;
      row_->values.emplace_back(readings[i].signal + suffix, values[2 + (2 * i)]);
    }
    if (values[0] > 0) row_->values.emplace_back("weight" + suffix, values[0]);
  }
}

void BatchLog::set_rate(double scheduled, double scale) {
  row_->values.emplace_back(rate_column, scheduled * scale);
  if (scale != 1) row_->values.emplace_back(scheduled_rate_column, scheduled);
}

void BatchLog::stop_clock() {
  if (!row_ || !clock_) return;
  row_->values.emplace_back("step_time",
                            std::chrono::duration<double>(Clock::now() - *clock_).count());
  clock_.reset();
}

void BatchLog::add(std::string name, double value) {
  if (!directory_.empty()) added_.emplace_back(std::move(name), value);
}

void BatchLog::end_row() {
  if (!row_) return;
  stop_clock();
  const auto own_count = std::ssize(row_->values);
  for (auto& value : added_) {
    const std::span own(row_->values.begin(), own_count);
    const auto is_named_alike = [&](const auto& each) { return each.first == value.first; };
    if (std::ranges::none_of(own, is_named_alike)) row_->values.push_back(std::move(value));
  }
  added_.clear();
  if (waiting_.size() < most_waiting_rows) waiting_.push_back(std::move(*row_));
  row_.reset();
  const bool is_put_off = std::exchange(is_put_off_, false);
  if (pause_ == 0 ? !is_put_off : --rows_to_next_try_ == 0) catch_up();
  clock_ = Clock::now();
}

void BatchLog::write_put_off() {
  if (pause_ == 0) catch_up();
}

void BatchLog::follow() {
  const std::int64_t batch = guard_.position().batch;
  std::erase_if(waiting_, [&](const LogRow& row) { return row.batch >= batch; });
  row_.reset();
  is_open_ = false;
}

void BatchLog::cut_back() {
  // A rollback to batch 0 is no new start, even as the first verdict after a resume.
  has_begun_ = true;
  keep_abandoned();
  follow();
  added_.clear();
  if (directory_.empty() || !waiting_.empty()) return;
  attempt([&] { open_at(guard_.position().batch); });
}

void BatchLog::keep_abandoned() {
  catch_up();
  // Where rows wait, the user has been told that the disk fails.
  if (!is_open_ || !waiting_.empty()) return;
  try {
    keep_abandoned_rows(directory_ / metrics_file_name, guard_.position().batch, guard_.rollbacks(),
                        files_);
  } catch (const Error& error) {
    tell(fmt::format("the report will lack the batches that were abandoned: {}", error.what()));
  }
}

void BatchLog::catch_up() {
  if (!waiting_.empty()) attempt([&] { write_waiting(); });
}

void BatchLog::sync() {
  if (!is_open_ && waiting_.empty()) return;
  attempt([&] {
    write_waiting();
    log_->sync();
  });
}

void BatchLog::begin_at(std::int64_t batch) {
  if (!std::exchange(has_begun_, true) && batch == 0) keep_earlier_rows();
}

void BatchLog::open_at(std::int64_t batch) {
  // Ours is never left empty, but one that the user's program has not flushed yet is.
  const std::filesystem::path file = GuardInternals::record(guard_).folder() / metrics_file_name;
  std::error_code missing;
  if (!owns_metrics_file_ && file_size(file, missing) == 0) {
    throw Error(fmt::format("{} is empty, so another program may be writing it; if not, delete it",
                            printable(file.string())));
  }
  owns_metrics_file_ = true;
  const LogOwner owner{.claim_folder = [this] { GuardInternals::record(guard_).secure(); },
                       .tell = [this](std::string_view text) { tell(text); }};
  if (keeps_earlier_rows_) {
    owner.claim_folder();
    if (const auto copy = keep_earlier_log(directory_ / metrics_file_name, batch, files_)) {
      tell(fmt::format("the log starts again at batch {}; the earlier rows are kept in {}", batch,
                       printable(copy->native())));
    }
    keeps_earlier_rows_ = false;
  }
  if (log_) {
    log_->rewind(batch);
  } else {
    log_.emplace(directory_, batch, tensorboard_, files_, owner);
  }
  is_open_ = true;
}

void BatchLog::write_waiting() {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    if (!is_open_) open_at(waiting_.front().batch);
    log_->write(waiting_.front());
  }
}

void BatchLog::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const TakenOver&) {
    // The guard ends the run for that at its next check.
    return;
  } catch (const Error& error) {
    if (pause_ == 0) {
      tell(
          fmt::format("no more metrics are logged for now: {}. Training goes on, and the rows "
                      "are kept and tried again",
                      error.what()));
    }
    rows_to_next_try_ = pause_ = std::clamp(2 * pause_, 1, longest_pause);
    return;
  }
  if (std::exchange(pause_, 0) > 0) tell("metrics are logged again");
}

void BatchLog::tell(std::string_view text) const {
  detail::report(communicator_, guard_.options(), text);
}

}  // namespace spikeguard
