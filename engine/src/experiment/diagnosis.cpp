#include "experiment/diagnosis.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include <fmt/format.h>

#include "decide/sequence.hpp"

namespace spikeguard {
namespace {

using detail::Held;
using detail::Part;
using enum Diagnosis::Remedy;

// A spike that is not gross leaves this much credit for one that is.
constexpr double credit_in_reserve = 2;

// Kernels need not be deterministic, so a third run shows how much two sound ones differ.
bool stands_apart(double first, double second, double third) {
  const double noise = std::abs(second - third);
  return std::isfinite(second) && noise <= 0.01 * std::abs(second) &&
         !(std::abs(first - second) <= 16 * noise);
}

class Diagnoser {
 public:
  Diagnoser(Trials& trials, const Means& means, std::span<const Trouble> troubles,
            std::int64_t batch)
      : trials_(trials), means_(means), troubles_(troubles), batch_(batch) {}

  Diagnosis run();

 private:
  const Trouble* trouble_of(std::string_view signal, EventKind kind) const;
  Diagnosis answer(Diagnosis::Remedy remedy, Cause cause, std::string reason) const {
    return {remedy, cause, event_, std::move(reason)};
  }
  void blame(std::vector<int> ranks);
  Diagnosis transient(std::vector<int> ranks);
  std::optional<Diagnosis> lasting_fault(double least_change);

  Diagnosis of_absurd_losses(const Suspects& suspects);
  Diagnosis of_unconfirmed(const Suspects& suspects);
  Diagnosis not_singled_out(bool is_finite) const;
  Diagnosis of_non_finite_gradient();
  Diagnosis of_spike(const Trouble* spike, double loss);
  std::vector<int> ranks_that_do_not_repeat(bool is_of_loss);
  Diagnosis by_the_known_batch(double excess);
  Diagnosis without_older_weights() const;

  Diagnosis after_search(SearchRequest request, std::vector<DroppedSample> broken);
  std::optional<Diagnosis> if_the_known_batch_fails(const SampleTest& test);
  Diagnosis without(const std::vector<DroppedSample>& own);

  Trials& trials_;
  const Means& means_;
  std::span<const Trouble> troubles_;
  std::int64_t batch_;
  Event event_;
};

const Trouble* Diagnoser::trouble_of(std::string_view signal, EventKind kind) const {
  const auto found = std::ranges::find_if(troubles_, [&](const Trouble& each) {
    return each.event.signal == signal && each.event.kind == kind && is_worth_an_experiment(each);
  });
  return found == troubles_.end() ? nullptr : &*found;
}

void Diagnoser::blame(std::vector<int> ranks) {
  event_.host = trials_.host_of(ranks.front());
  event_.ranks = std::move(ranks);
}

Diagnosis Diagnoser::transient(std::vector<int> ranks) {
  blame(std::move(ranks));
  event_.transient = true;
  return answer(train_again, Cause::hardware, "");
}

Diagnosis Diagnoser::run() {
  const Trouble* non_finite = trouble_of(loss_name, EventKind::non_finite);
  const Trouble* spike = trouble_of(loss_name, EventKind::spike);
  const double loss = trials_.mean_over_ranks(trials_.own_loss());
  // A detector that is still warming up flags nothing finite.
  event_ = {.signal = std::string(loss_name),
            .batch = batch_,
            .since_batch = batch_,
            .value = loss,
            .expected = not_measured,
            .limit = not_measured,
            .ranks = all_ranks(trials_.ranks())};
  if (non_finite != nullptr || spike != nullptr)
    event_ = (non_finite != nullptr ? non_finite : spike)->event;

  // A sample is not absurd if any rank has met its like.
  const Suspects suspects(trials_, trials_.largest_over_ranks(means_.limit));
  if (std::vector<int> ranks = trials_.ranks_where(!suspects.empty()); !ranks.empty()) {
    if (non_finite == nullptr && spike == nullptr) blame(std::move(ranks));
    return of_absurd_losses(suspects);
  }
  if (const Trouble* gradient = trouble_of(grad_norm_name, EventKind::non_finite)) {
    event_ = gradient->event;
    return of_non_finite_gradient();
  }
  if (auto fault = means_.doubts_a_rank ? lasting_fault(0) : std::nullopt) return *fault;
  if (spike == nullptr && !(loss > means_.gross_loss)) {
    spike = trouble_of(grad_norm_name, EventKind::spike);
    if (spike == nullptr) return {};
    event_ = spike->event;
  }
  return of_spike(spike, loss);
}

// The known batch must give what it gave, under the weights that it had then. Where it fails on
// every rank, it is the loss function that has changed.
std::optional<Diagnosis> Diagnoser::lasting_fault(double least_change) {
  if (!means_.known || !means_.known->slot) return std::nullopt;
  const double then = means_.known->loss;
  const double now =
      mean_of(trials_.evaluate(Part{.held = Held::known}, means_.known->slot).value());
  std::vector<int> ranks =
      trials_.ranks_where(!(std::abs(now - then) <= std::max(least_change, 0.01 * std::abs(then))));
  const bool is_alone = trials_.ranks() == 1 && !std::isfinite(now);
  if (ranks.empty() || (std::ssize(ranks) == trials_.ranks() && !is_alone)) return std::nullopt;
  blame(std::move(ranks));
  return answer(skip, Cause::hardware,
                fmt::format("a known batch no longer gives what it gave on the same weights, on {} "
                            "(host {}), so check that hardware",
                            name_ranks(event_.ranks), printable(event_.host)));
}

Diagnosis Diagnoser::of_absurd_losses(const Suspects& suspects) {
  const auto all_hold = [&](bool holds) { return trials_.ranks_where(!holds).empty(); };
  if (means_.is_thinned) return of_unconfirmed(suspects);
  const auto older = trials_.evaluate(suspects.for_a_second_try(), means_.older);
  if (!all_hold(older && suspects.are_confirmed_by(*older))) return of_unconfirmed(suspects);
  if (means_.asks_only_hardware && all_hold(!suspects.has_non_finite())) return {};
  if (!means_.older && by_the_known_batch(0).remedy == inquire) return without_older_weights();

  SearchRequest request;
  std::vector<DroppedSample> broken;
  std::map<std::size_t, std::int64_t> sizes;
  for (const Suspects::Group& group : suspects.groups()) {
    sizes[group.part] = group.size;
    if (group.places.empty()) request.micro_batches.emplace_back(group.part, group.size);
    for (const std::int64_t place : group.places) {
      broken.push_back({.rank = trials_.rank(),
                        .micro_batch = static_cast<std::int64_t>(group.part),
                        .place = place,
                        .of = group.size});
    }
  }
  request.test = [&](const Part& part, double share) -> std::optional<bool> {
    const auto losses = trials_.evaluate(part, {}, share);
    if (!losses) return std::nullopt;
    return suspects.shows_in(*losses, part, sizes[part.micro_batch]);
  };
  return after_search(std::move(request), std::move(broken));
}

// The samples are not absurd by themselves, under older weights and in another place.
Diagnosis Diagnoser::of_unconfirmed(const Suspects& suspects) {
  const auto ranks_without_them = [&](Trials::Slot slot) {
    const auto losses = trials_.evaluate(trials_.plan(), slot);
    return trials_.ranks_where(losses && !suspects.are_repeated_in(*losses));
  };
  if (std::vector<int> ranks = ranks_without_them({}); !ranks.empty())
    return transient(std::move(ranks));
  const bool are_finite = trials_.ranks_where(suspects.has_non_finite()).empty();
  if (are_finite && means_.asks_only_hardware) return {};
  if (means_.older && !ranks_without_them(means_.older).empty()) {
    // A sound model can still run wild on a sample that lies far outside all others.
    if (are_finite && by_the_known_batch(0).cause == Cause::data) return not_singled_out(true);
    if (!are_finite && means_.has_returned_for_it) return not_singled_out(false);
    return answer(go_back, Cause::state, "older weights have no trouble with the same samples");
  }
  if (auto fault = lasting_fault(0)) return *fault;
  return not_singled_out(are_finite);
}

Diagnosis Diagnoser::not_singled_out(bool is_finite) const {
  return is_finite
             ? answer(train_on, Cause::data,
                      "no single sample was far off under both the present and older weights, so "
                      "this is hard data")
             : answer(skip, Cause::samples,
                      "no samples could be singled out, which takes the argument select unless "
                      "they are the rows of the batch's tensors");
}

Diagnosis Diagnoser::of_non_finite_gradient() {
  trials_.train(trials_.plan(), means_.may_probe);
  const auto troubled = trials_.ranks_where(std::isnan(trials_.own_gradient_norm()));
  if (troubled.empty()) return transient(event_.ranks);
  const auto has_none = [&](const Plan& parts, Trials::Slot slot) {
    return trials_.ranks_where(!trials_.has_finite_gradient(parts, slot)).empty();
  };
  if (means_.older && has_none(trials_.plan(), means_.older)) {
    return answer(go_back, Cause::state, "older weights give a finite gradient on the same batch");
  }
  // A loss function that refuses a part of a batch should do so where that ends nothing.
  const bool can_split = trials_.evaluate(part_of(0, {0}), {}, 0).has_value();
  if (means_.is_thinned || !trials_.ranks_where(!can_split).empty()) return not_singled_out(false);
  SearchRequest request{.test = [&](const Part& part, double share) {
    return std::optional(!trials_.has_finite_gradient({part}, {}, share));
  }};
  if (std::ranges::binary_search(troubled, trials_.rank()) || !trials_.has_local_gradients()) {
    for (std::size_t i = 0; i < trials_.plan().size(); ++i) {
      const std::int64_t count = std::ssize(trials_.pass().losses[i]);
      request.micro_batches.emplace_back(i, count > 1 ? count : trials_.batch().size(i));
    }
  }
  return after_search(std::move(request), {});
}

Diagnosis Diagnoser::after_search(SearchRequest request, std::vector<DroppedSample> broken) {
  if (trials_.spent() > means_.most_spent) {
    return answer(skip, Cause::samples, "recovery.budget is spent, so no samples are singled out");
  }
  if (trials_.ranks_where(!request.micro_batches.empty()).empty()) return without(broken);
  request.has_known = means_.known.has_value();
  request.most_spent = means_.most_spent;
  const SearchResult result = search_samples(trials_, request);
  if (auto other = result.all_fail ? if_the_known_batch_fails(request.test) : std::nullopt)
    return *other;
  if (result.all_fail && !(result.is_complete && means_.known)) {
    return answer(skip, Cause::samples, "every sample that was tried is broken");
  }
  if (result.is_complete) {
    broken.insert(broken.end(), result.broken.begin(), result.broken.end());
    return without(broken);
  }
  const bool has_none = trials_.ranks_where(!broken.empty()).empty();
  return not_singled_out(has_none && event_.kind != EventKind::non_finite);
}

std::optional<Diagnosis> Diagnoser::if_the_known_batch_fails(const SampleTest& test) {
  std::vector<int> failing;
  if (means_.known) failing = trials_.ranks_where(test({.held = Held::known}, 1) == true);
  if (failing.empty()) return std::nullopt;
  if (auto fault = lasting_fault(0)) return fault;
  if (std::ssize(failing) < trials_.ranks()) {
    blame(std::move(failing));
    return answer(
        skip, Cause::hardware,
        fmt::format("a known batch fails too, but only on {} (host {}), so check that hardware",
                    name_ranks(event_.ranks), printable(event_.host)));
  }
  if (!means_.older) return without_older_weights();
  return answer(skip, Cause::recipe, "a known batch fails too, and so do older weights");
}

// Tells all ranks of each one's broken samples.
Diagnosis Diagnoser::without(const std::vector<DroppedSample>& own) {
  constexpr std::size_t fields = 5;
  std::vector<double> numbers{static_cast<double>(trials_.plan().size())};
  for (const DroppedSample& sample : own) {
    const std::vector<std::int64_t> indices = trials_.batch().indices(sample.micro_batch);
    const detail::Losses& losses = trials_.pass().losses[sample.micro_batch];
    const std::int64_t index = std::ssize(indices) == sample.of ? indices[sample.place] : -1;
    for (const std::int64_t each : {sample.micro_batch, sample.place, sample.of, index}) {
      numbers.push_back(static_cast<double>(each));
    }
    numbers.push_back(losses[losses.size() == 1 ? 0 : sample.place]);
  }
  Diagnosis diagnosis = answer(drop_samples, Cause::samples, "");
  double micro_batches = 0;
  double lost = 0;
  const auto all = trials_.share(numbers);
  for (int rank = 0; rank < trials_.ranks(); ++rank) {
    const std::vector<double>& theirs = all[rank];
    micro_batches += theirs[0];
    for (std::size_t i = 1; i < theirs.size(); i += fields) {
      const auto whole = [&](std::size_t field) {
        return static_cast<std::int64_t>(theirs[i + field]);
      };
      diagnosis.samples.push_back({rank, whole(0), whole(1), whole(2),
                                   whole(3) < 0 ? std::nullopt : std::optional(whole(3)),
                                   theirs[i + 4]});
      lost += 1 / theirs[i + 2];
    }
  }
  diagnosis.kept = 1 - (lost / micro_batches);
  return diagnosis;
}

std::vector<int> Diagnoser::ranks_that_do_not_repeat(bool is_of_loss) {
  const auto again = [&] {
    if (is_of_loss) return trials_.evaluate_plan();
    trials_.train(trials_.plan());
    return trials_.own_gradient_norm();
  };
  const double first = is_of_loss ? trials_.own_loss() : trials_.own_gradient_norm();
  const double second = again();
  const bool differs = !(std::abs(first - second) <= 0.05 * std::abs(first));
  if (trials_.ranks_where(differs).empty()) return {};
  const double third = again();
  return trials_.ranks_where(differs && stands_apart(first, second, third));
}

Diagnosis Diagnoser::of_spike(const Trouble* spike, double loss) {
  const bool is_gross = loss > means_.gross_loss;
  const bool is_of_loss = event_.signal == loss_name;
  const double reserve = spike != nullptr && spike->grade == Grade::gross ? 0 : credit_in_reserve;
  if (!is_gross && means_.credit < reserve + (is_of_loss ? 2.0 / 3 : 4.0 / 3)) return {};
  if (std::vector<int> ranks = ranks_that_do_not_repeat(is_of_loss); !ranks.empty()) {
    return transient(std::move(ranks));
  }
  if (means_.asks_only_hardware || means_.has_own_signal) return {};
  if (is_gross && means_.older) {
    const double then = trials_.mean_over_ranks(trials_.evaluate_plan(means_.older));
    trials_.log_probe(loss, then);
    if (then < loss / 10)
      return answer(go_back, Cause::state, "older weights have no trouble with the same batch");
  }
  const double level = means_.progress.level();
  Diagnosis diagnosis = by_the_known_batch(std::isfinite(level) ? loss - level : 0);
  if (is_gross && diagnosis.remedy == inquire) return without_older_weights();
  return diagnosis;
}

// With no sound snapshot to compare, the known batch has to decide alone.
Diagnosis Diagnoser::without_older_weights() const {
  return answer(go_back, Cause::state, "a known batch has become far worse too");
}

Diagnosis Diagnoser::by_the_known_batch(double excess) {
  if (!means_.known) return {};
  const double scale = means_.progress.scale();
  const double notable = std::max(excess / 4, 0.02 * scale);
  const double own =
      mean_of(trials_.evaluate(Part{.held = Held::known}).value()) - means_.known->loss;
  const double worse = trials_.mean_over_ranks(own);
  const double then = trials_.mean_over_ranks(means_.known->loss);
  trials_.log_probe(then + worse, then);
  if (worse <= notable) {
    return answer(train_on, Cause::data,
                  "the model is as good as ever on a known batch, so this is hard data");
  }
  if (auto fault = lasting_fault(notable / 2)) return *fault;
  const bool is_grave = !(worse <= scale / 2) && !means_.progress.has_restarted();
  return answer(is_grave ? inquire : train_on, Cause::state,
                "a known batch has become worse too, so it is the model's state, and the run goes "
                "back if that lasts");
}

}  // namespace

Diagnosis diagnose(Trials& trials, const Means& means, std::span<const Trouble> troubles,
                   std::int64_t batch) {
  return Diagnoser(trials, means, troubles, batch).run();
}

}  // namespace spikeguard
