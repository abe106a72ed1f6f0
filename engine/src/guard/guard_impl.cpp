#include "guard/guard_impl.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "guard/gradient_check.hpp"
#include "guard/report.hpp"
#include "guard/rollback_plan.hpp"
#include "recovery/saved_state.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

constexpr double not_measured = std::numeric_limits<double>::quiet_NaN();

GuardOptions agreed_options(Communicator& communicator, GuardOptions options) {
  on_every_rank(communicator, [&] { validate(options); });
  Json json = options_to_json(options);
  json["data_order"] = data_order_json(options.data_order);
  json["enabled"] = options.enabled;
  require_same_options(communicator, dump_json(json));
  return options;
}

// However a check ends, its values must not leak into the next one.
class ForgetOnExit {
 public:
  explicit ForgetOnExit(Scoreboard& board) : board_(board) {}
  ForgetOnExit(const ForgetOnExit&) = delete;
  ForgetOnExit& operator=(const ForgetOnExit&) = delete;
  ~ForgetOnExit() { board_.forget(); }

 private:
  Scoreboard& board_;
};

bool is_worth_a_retry(const Event& event) {
  return event.kind == EventKind::non_finite && event.signal != weights_name &&
         event.action != Action::observe;
}

// Under a loss scaler, non-finite gradients of a finite loss are no event. Removes them.
bool take_scaler_overflow(Verdict& verdict, const Hearing& hearing) {
  for (const Testimony& testimony : hearing.testimonies) {
    for (const Flag& flag : testimony.flags) {
      if (flag.signal == loss_signal && !std::isfinite(flag.value)) return false;
    }
  }
  return std::erase_if(verdict.events, is_non_finite_gradient) > 0;
}

std::string describe_rollback(const Rollback& rollback) {
  const auto [first, last] = rollback.excluded;
  std::string text =
      fmt::format("rollback, attempt {}: back to the checkpoint at batch {}, and {} excluded",
                  rollback.attempt, rollback.to_batch,
                  first == last ? fmt::format("batch {} is", last)
                                : fmt::format("batches {}-{} are", first, last));
  if (rollback.lr_batches > 0) {
    text += fmt::format("; the learning rate is multiplied by {:g} for the next {} batches",
                        rollback.lr_scale, rollback.lr_batches);
  }
  return text;
}

}  // namespace

Guard::Impl::Impl(Communicator& given_communicator, GuardOptions given_options, Files& files)
    : communicator(given_communicator),
      options(agreed_options(communicator, std::move(given_options))),
      signals(signals_of(options)),
      record(communicator, options, files),
      assembly(communicator, signals.size()),
      board(signals, communicator.rank(), communicator.size(), options.enabled),
      policy(options) {
  for (const ExclusionLine& line : record.exclusions().lines()) {
    if (const auto* skip = std::get_if<SkipLine>(&line)) suspects_.count(skip->event);
  }
}

void Guard::Impl::tell(std::string_view text) const { report(communicator, options, text); }

Verdict Guard::Impl::blank_verdict() const {
  return {.batch = position.batch, .loss = not_measured, .grad_norm = not_measured};
}

Hearing Guard::Impl::agree(Ballot& ballot, GradientCheck& gradients, const Attempt& attempt) {
  gradients.measure(board, ballot);
  board.vote(ballot);
  std::optional<std::string> bad_weight;
  if (doubts_weights || std::ranges::any_of(board.flags(), [](const Flag& flag) {
        return !std::isfinite(flag.value);
      })) {
    bad_weight = gradients.non_finite_weight();
    doubts_weights = false;
  }
  if (bad_weight) ballot.raise_hand();

  const bool mean_flagged = assembly.vote() && board.count(ballot);
  if (!mean_flagged && !assembly.has_news()) return {};

  const auto is_spike = [](const auto& each) { return each.judgement.event == EventKind::spike; };
  const bool spike = std::ranges::any_of(board.flags(), is_spike) ||
                     (mean_flagged && std::ranges::any_of(board.means(), is_spike));
  std::optional<Testimony> mine;
  if (mean_flagged || bad_weight || !board.flags().empty()) {
    mine = {.flags = board.flags(), .origin = attempt.origin, .non_finite_weight = bad_weight};
    gradients.testify(*mine, spike);
  }
  Hearing hearing = assembly.hear(std::move(mine));
  board.hear(hearing.testimonies);
  return hearing;
}

void Guard::Impl::decide(Verdict& verdict) const {
  policy.decide(verdict, {record.exclusions(), restore_points});
}

Verdict Guard::Impl::check(const Attempt& attempt) {
  const ForgetOnExit forget(board);
  if (record.exclusions().contains(position.batch)) return pass_over();
  std::vector<Event> retried = std::exchange(first_attempt, {});
  Ballot& ballot = assembly.open(Call::check, position.batch);
  GradientCheck gradients(attempt.gradients, options, communicator.size());
  const Hearing hearing = agree(ballot, gradients, attempt);
  if (hearing.stop == Stop::uneven_data) return end_unevenly(hearing);

  const BatchScores scores{signals, board.means(), hearing.testimonies, communicator.size(),
                           position.batch};
  Verdict verdict = blank_verdict();
  verdict.loss = scores.means[loss_signal].value.value_or(not_measured);
  verdict.applied = true;
  if (!hearing.testimonies.empty()) {
    verdict.events = find_events(scores, record.exclusions());
    const bool overflow = attempt.scaler_can_back_off && take_scaler_overflow(verdict, hearing);
    decide(verdict);
    if (overflow && verdict.applied) {
      verdict = blank_verdict();
      verdict.overflow = true;
      advance(verdict, hearing);
      return verdict;
    }
  }

  if (std::ranges::any_of(verdict.events, is_worth_a_retry)) {
    if (attempt.can_retry && retried.empty()) {
      std::ranges::copy_if(verdict.events, std::back_inserter(first_attempt), is_worth_a_retry);
      if (hearing.stop == Stop::requested) assembly.request_stop();
      verdict = blank_verdict();
      verdict.retry = true;
      return verdict;
    }
    retried.clear();
  }

  if (verdict.applied) {
    if (auto parameter = gradients.prepare(verdict, board, ballot)) {
      add_overflowed_average(verdict, std::move(*parameter));
    }
  }
  for (Event& event : retried) {
    event.transient = true;
    event.action = Action::observe;
    verdict.events.push_back(std::move(event));
  }
  policy.settle(verdict);
  if (verdict.applied) {
    board.learn();
    if (verdict.grad_norm == 0 && ++steps_without_gradient_ == 10 && options.enabled) {
      tell("10 steps had no gradient at all; does backward reach the optimizer's parameters?");
    }
    // An optimizer can turn an element that was set to 0 into 0/0.
    doubts_weights = verdict.action == Action::zero;
  } else {
    put_on_record(verdict, scores);
  }
  advance(verdict, hearing);
  announce(verdict);
  if (verdict.action == Action::raise) throw TrainingSpikeException(std::move(verdict));
  return verdict;
}

void Guard::Impl::add_overflowed_average(Verdict& verdict, std::string parameter) const {
  Event event{.kind = EventKind::non_finite,
              .signal = std::string(grad_norm_name),
              .batch = position.batch,
              .since_batch = position.batch,
              .value = std::numeric_limits<double>::infinity(),
              .expected = not_measured,
              .limit = not_measured,
              .ranks = std::vector<int>(communicator.size()),
              .parameters = std::move(parameter),
              .origin = "an overflow in the sum over the ranks"};
  std::iota(event.ranks.begin(), event.ranks.end(), 0);
  verdict.events.push_back(std::move(event));
  decide(verdict);
  if (!verdict.applied) return;
  // Zeroing would drop exactly the largest elements.
  verdict.action = verdict.events.back().action = Action::skip;
  verdict.applied = false;
}

void Guard::Impl::put_on_record(const Verdict& verdict, const BatchScores& scores) {
  const Event& cause = deciding_event(verdict);
  if (verdict.rollback) {
    const ExclusionLine line = RollbackLine{*verdict.rollback, cause};
    record.append({&line, 1});
    return;
  }
  // Excluding this batch would not help, and would let a restart run on into the same trouble.
  const bool gave_up = cause.action == Action::raise && !verdict.reason.empty() &&
                       record.exclusions().rollback_count() > 0;
  if (cause.signal == weights_name || gave_up) return;

  const SkipLine skip{cause, position.epoch, position.batch_in_epoch, scores.ranks,
                      flagged_values(scores)};
  std::vector<ExclusionLine> lines{skip};
  if (cause.action == Action::raise) {
    const std::int64_t first = look_back(record.exclusions(), position.batch, options.lookback);
    if (first < position.batch) {
      lines.emplace_back(ExcludeLine{{first, position.batch - 1},
                                     fmt::format("lookback from batch {}", position.batch)});
    }
  }
  record.append(lines);
  board.learn(skip);
}

void Guard::Impl::announce(const Verdict& verdict) {
  for (const Event& event : verdict.events) {
    if (verdict.applied || &event == &deciding_event(verdict)) tell(describe(event));
  }
  for (const Event& event : verdict.events) {
    if (!verdict.applied && &event != &deciding_event(verdict)) tell(describe_beside(event));
  }
  for (const Event& event : verdict.events) {
    const auto suspicion = suspects_.count(event);
    if (suspicion && communicator.size() > 1) tell(*suspicion);
  }
  for (const Event& event : verdict.events) {
    if (event.kind != EventKind::level_shift || event.signal != loss_name || !verdict.applied ||
        !restore_points.empty() || options.loss.on_level_shift) {
      continue;
    }
    tell(
        fmt::format("there is no checkpoint to roll back to; if this level is damage, exclude the "
                    "last batches trained before batch {} and restart",
                    event.since_batch));
  }
  if (verdict.rollback) tell(describe_rollback(*verdict.rollback));
  if (!verdict.reason.empty()) tell(verdict.reason);
}

void Guard::Impl::advance(Verdict& verdict, const Hearing& hearing) {
  if (verdict.applied) {
    verdict.lr_scale = record.exclusions().lr_scale(position.batch);
    ++position.step;
  }
  ++position.batch;
  ++position.batch_in_epoch;
  verdict.stop = hearing.stop;
  if (hearing.stop == Stop::requested && verdict.reason.empty()) {
    verdict.reason = fmt::format("{} asked to stop", name_ranks(hearing.stopping_ranks));
  }
}

Verdict Guard::Impl::pass_over() {
  const ForgetOnExit forget(board);
  const Exclusions& exclusions = record.exclusions();
  const std::int64_t batch = position.batch;
  if (!exclusions.contains(batch)) {
    throw InputError(fmt::format("batch {} is not excluded, so it cannot be passed over", batch));
  }
  const Hearing hearing = assembly.meet(Call::pass_over, batch);
  if (hearing.stop == Stop::uneven_data) return end_unevenly(hearing);

  const SkipLine* line = exclusions.skip_at(batch);
  board.recall(line);
  if (line != nullptr) board.learn(*line);
  if (batch == 0 || !exclusions.contains(batch - 1)) {
    tell(exclusions.contains(batch + 1)
             ? fmt::format("leaving out the excluded batches from batch {} on", batch)
             : fmt::format("leaving out batch {}, which is excluded", batch));
  }
  Verdict verdict = blank_verdict();
  verdict.excluded = true;
  advance(verdict, hearing);
  announce(verdict);
  return verdict;
}

Verdict Guard::Impl::end_of_data() {
  const Hearing hearing = assembly.meet(Call::end_of_data, position.batch);
  if (hearing.stop == Stop::uneven_data) return end_unevenly(hearing);
  Verdict verdict = blank_verdict();
  verdict.stop = Stop::end_of_data;
  verdict.reason = fmt::format("the data ended after {} batches", position.batch_in_epoch);
  end_epoch();
  return verdict;
}

Verdict Guard::Impl::end_unevenly(const Hearing& hearing) {
  Verdict verdict = blank_verdict();
  verdict.stop = Stop::uneven_data;
  verdict.reason = fmt::format(
      "{} ran out of data after {} batches of epoch {}, while other ranks had more; all stop there",
      name_ranks(hearing.stopping_ranks), position.batch_in_epoch, position.epoch);
  announce(verdict);
  end_epoch();
  return verdict;
}

void Guard::Impl::end_epoch() {
  board.forget();
  ++position.epoch;
  position.batch_in_epoch = 0;
}

}  // namespace spikeguard
