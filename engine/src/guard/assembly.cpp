#include "guard/assembly.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

template <class Test>
std::vector<int> ranks_where(const std::vector<Testimony>& testimonies, Test test) {
  std::vector<int> ranks;
  for (const Testimony& testimony : testimonies) {
    if (test(testimony)) ranks.push_back(testimony.rank);
  }
  return ranks;
}

std::string whereabouts(const Testimony& testimony) {
  const char* doing = testimony.call == Call::check         ? "checks"
                      : testimony.call == Call::pass_over   ? "leaves out"
                      : testimony.call == Call::end_of_data ? "has no data for"
                                                            : "waits before";
  return fmt::format("rank {} {} batch {}", testimony.rank, doing, testimony.batch);
}

// Ranks may differ only in that some have run out of data.
void throw_if_out_of_step(const std::vector<Testimony>& testimonies) {
  const auto has_data = [](const Testimony& each) { return each.call != Call::end_of_data; };
  const auto found = std::ranges::find_if(testimonies, has_data);
  const Testimony& reference = found != testimonies.end() ? *found : testimonies.front();
  for (const Testimony& other : testimonies) {
    const bool fits =
        other.call == reference.call || (!has_data(other) && reference.call != Call::meet);
    if (fits && other.batch == reference.batch) continue;
    throw RankFailure(fmt::format("the ranks are out of step: {}, but {}", whereabouts(reference),
                                  whereabouts(other)));
  }
}

}  // namespace

Ballot& Assembly::open(Call call, std::int64_t batch) {
  if (dissolved_) throw RankFailure("the guard cannot go on, since a rank has left the run");
  call_ = call;
  batch_ = batch;
  wants_stop_ = stop_requested_ && (call == Call::check || call == Call::pass_over);
  ballot_.clear();
  ballot_.sign(call, batch);
  if (wants_stop_ || call == Call::fail) ballot_.raise_hand();
  return ballot_;
}

bool Assembly::vote() {
  dissolved_ = true;
  communicator_.sum(ballot_.sums());
  dissolved_ = call_ == Call::leave;
  in_step_ = ballot_.in_step(communicator_.size());
  return in_step_;
}

void Assembly::throw_if_failed(const std::vector<Testimony>& testimonies) {
  const auto left = std::ranges::find(testimonies, Call::leave, &Testimony::call);
  if (left != testimonies.end()) dissolved_ = true;

  const auto failed = std::ranges::find(testimonies, Call::fail, &Testimony::call);
  if (failed != testimonies.end()) {
    const auto alike = ranks_where(testimonies, [&](const Testimony& each) {
      return each.call == Call::fail && each.failure == failed->failure;
    });
    throw RankFailure(fmt::format("{} (host {}) failed at batch {}: {}", name_ranks(alike),
                                  printable(failed->host), failed->batch, failed->failure));
  }
  if (left != testimonies.end()) {
    throw RankFailure(fmt::format("rank {} (host {}) left the run at batch {}", left->rank,
                                  printable(left->host), left->batch));
  }
}

Hearing Assembly::hear(std::optional<Testimony> mine) {
  if (!mine && (!in_step_ || wants_stop_)) mine.emplace();
  if (mine) {
    mine->call = call_;
    mine->batch = batch_;
    mine->wants_stop = wants_stop_;
  }
  Hearing hearing{.testimonies = gather_testimonies(communicator_, mine)};
  throw_if_failed(hearing.testimonies);
  if (!in_step_) {
    throw_if_out_of_step(hearing.testimonies);
    hearing.stop = Stop::uneven_data;
    hearing.stopping_ranks = ranks_where(
        hearing.testimonies, [](const Testimony& each) { return each.call == Call::end_of_data; });
    return hearing;
  }
  hearing.stopping_ranks =
      ranks_where(hearing.testimonies, [](const Testimony& each) { return each.wants_stop; });
  if (!hearing.stopping_ranks.empty()) {
    hearing.stop = Stop::requested;
    stop_requested_ = false;
  }
  return hearing;
}

Hearing Assembly::meet(Call call, std::int64_t batch, std::optional<Testimony> mine) {
  open(call, batch);
  vote();
  return has_news() ? hear(std::move(mine)) : Hearing{};
}

}  // namespace spikeguard
