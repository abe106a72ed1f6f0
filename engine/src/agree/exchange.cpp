#include "agree/exchange.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {

std::string this_host() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

namespace {

Json flag_to_json(const Flag& flag) {
  const Judgement& judgement = flag.judgement;
  Json json{{"signal", flag.signal},
            {"value", json_number(flag.value)},
            {"expected", json_number(judgement.expected)},
            {"limit", json_number(judgement.limit)},
            {"score", json_number(judgement.score)},
            {"age", judgement.age},
            {"grade", static_cast<int>(flag.grade)}};
  if (judgement.event) json["event"] = static_cast<int>(*judgement.event);
  if (flag.micro_batch) json["micro_batch"] = *flag.micro_batch;
  return json;
}

Flag flag_from_json(const Fields& fields) {
  Flag flag{.signal = static_cast<std::size_t>(fields.integer("signal")),
            .value = fields.number("value"),
            .judgement = {.expected = fields.number("expected"),
                          .limit = fields.number("limit"),
                          .score = fields.number("score"),
                          .age = fields.integer("age")},
            .grade = static_cast<Grade>(fields.integer("grade"))};
  if (fields.has("event")) flag.judgement.event = static_cast<EventKind>(fields.integer("event"));
  fields.read("micro_batch", flag.micro_batch);
  return flag;
}

Json report_to_json(const RankReport& report) {
  Json json{{"host", this_host()},
            {"call", static_cast<int>(report.call)},
            {"batch", report.batch},
            {"wants_stop", report.wants_stop},
            {"announces_change", report.announces_change},
            {"has_suspects", report.has_suspects},
            {"failure", report.failure},
            {"flags", Json::array()},
            {"origin", report.origin},
            {"non_finite_gradient", report.non_finite_gradient},
            {"largest_gradients", report.largest_gradients},
            {"gradient_norm", json_number(report.gradient_norm)}};
  for (const Flag& flag : report.flags) json["flags"].push_back(flag_to_json(flag));
  if (report.drop_reason) json["drop_reason"] = *report.drop_reason;
  if (report.non_finite_weight) json["non_finite_weight"] = *report.non_finite_weight;
  return json;
}

RankReport report_from_json(const Fields& fields, int rank) {
  RankReport report{.rank = rank,
                    .host = fields.text("host"),
                    .call = static_cast<Call>(fields.integer("call")),
                    .batch = fields.integer("batch"),
                    .wants_stop = fields.boolean("wants_stop"),
                    .announces_change = fields.boolean("announces_change"),
                    .has_suspects = fields.boolean("has_suspects"),
                    .failure = fields.text("failure"),
                    .origin = fields.text("origin"),
                    .non_finite_gradient = fields.text("non_finite_gradient"),
                    .largest_gradients = fields.text("largest_gradients"),
                    .gradient_norm = fields.number("gradient_norm")};
  for (const Json& flag : fields.array("flags")) {
    report.flags.push_back(flag_from_json(Fields(flag)));
  }
  fields.read("drop_reason", report.drop_reason);
  fields.read("non_finite_weight", report.non_finite_weight);
  return report;
}

// In rank order, with rank and host set.
std::vector<RankReport> gather_from_all(Communicator& communicator,
                                        const std::optional<RankReport>& mine) {
  const auto texts = communicator.all_gather(mine ? dump_json(report_to_json(*mine)) : "");
  std::vector<RankReport> reports;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (texts[rank].empty()) continue;
    const Json json = parse_json(texts[rank], "a rank's report");
    reports.push_back(report_from_json(Fields(json), rank));
  }
  return reports;
}

template <class Test>
std::vector<int> ranks_where(const std::vector<RankReport>& reports, Test test) {
  std::vector<int> ranks;
  for (const RankReport& report : reports) {
    if (test(report)) ranks.push_back(report.rank);
  }
  return ranks;
}

std::string whereabouts(const RankReport& report) {
  const char* doing = report.call == Call::check         ? "checks"
                      : report.call == Call::pass_over   ? "leaves out"
                      : report.call == Call::end_of_data ? "has no data for"
                                                         : "waits before";
  return fmt::format("rank {} {} batch {}", report.rank, doing, report.batch);
}

// Ranks may differ only in that some have run out of data.
void throw_if_out_of_step(const std::vector<RankReport>& reports) {
  const auto has_data = [](const RankReport& each) { return each.call != Call::end_of_data; };
  const auto found = std::ranges::find_if(reports, has_data);
  const RankReport& reference = found != reports.end() ? *found : reports.front();
  for (const RankReport& other : reports) {
    const bool fits =
        other.call == reference.call || (!has_data(other) && reference.call != Call::meet);
    if (fits && other.batch == reference.batch) continue;
    throw RankFailure(fmt::format("the ranks are out of step: {}, but {}", whereabouts(reference),
                                  whereabouts(other)));
  }
}

}  // namespace

void Exchange::start_sums(Call call, std::int64_t batch) {
  sums_.clear();
  sums_.add_place(call, batch);
  for (const detail::Claim claim : claims) {
    if (call == Call::check && own_claims_[index_of(claim)]) sums_.add_claim(claim);
  }
}

bool Exchange::foresee(std::int64_t batch, detail::Forecast& forecast) {
  if (broken_ || stop_requested_ || tallied_) return false;
  start_sums(Call::check, batch);
  std::ranges::copy(sums_.values(), forecast.sums.begin());
  return true;
}

StepSums& Exchange::begin(Call call, std::int64_t batch) {
  if (broken_) throw RankFailure("the guard cannot go on, since a rank has left the run");
  call_ = call;
  batch_ = batch;
  // A request that came after the tally is heard in the next check.
  wants_stop_ = stop_requested_ && !tallied_ && (call == Call::check || call == Call::pass_over);
  start_sums(call, batch);
  if (wants_stop_ || call == Call::fail) sums_.ask_for_reports();
  return sums_;
}

void Exchange::add_up() {
  own_sums_ = sums_;
  if (tallied_) {
    std::copy_n(tallied_->begin(), sums_.values().size(), sums_.values().begin());
    tallied_.reset();
  } else {
    communicator_.sum(sums_.values());
  }
  if (!sums_.is_in_doubt()) return;
  sums_ = own_sums_;
  communicator_.sum(sums_.values());
}

bool Exchange::all_reduce() {
  broken_ = true;
  add_up();
  if (own_sums_.reports_wanted() && !sums_.reports_wanted()) {
    throw Error("the device has passed values that the guard flags; this is a bug in spikeguard");
  }
  broken_ = call_ == Call::leave;
  in_step_ = sums_.in_step(communicator_.size());
  for (const detail::Claim claim : claims) {
    if (call_ != Call::check) break;
    own_claims_[index_of(claim)] = false;
    common_claims_[index_of(claim)] = sums_.is_claimed_by(communicator_.size(), claim);
  }
  return in_step_;
}

void Exchange::throw_if_failed(const std::vector<RankReport>& reports) {
  const auto left = std::ranges::find(reports, Call::leave, &RankReport::call);
  if (left != reports.end()) broken_ = true;

  const auto failed = std::ranges::find(reports, Call::fail, &RankReport::call);
  if (failed != reports.end()) {
    const auto alike = ranks_where(reports, [&](const RankReport& each) {
      return each.call == Call::fail && each.failure == failed->failure;
    });
    throw RankFailure(fmt::format("{} (host {}) failed at batch {}: {}", name_ranks(alike),
                                  printable(failed->host), failed->batch, failed->failure));
  }
  if (left != reports.end()) {
    throw RankFailure(fmt::format("rank {} (host {}) left the run at batch {}", left->rank,
                                  printable(left->host), left->batch));
  }
}

Gathered Exchange::gather(std::optional<RankReport> mine) {
  if (!mine && (!in_step_ || wants_stop_)) mine.emplace();
  if (mine) {
    mine->call = call_;
    mine->batch = batch_;
    mine->wants_stop = wants_stop_;
  }
  Gathered gathered{.reports = gather_from_all(communicator_, mine)};
  throw_if_failed(gathered.reports);
  if (!in_step_) {
    throw_if_out_of_step(gathered.reports);
    gathered.stop = Stop::uneven_data;
    gathered.stopping_ranks = ranks_where(
        gathered.reports, [](const RankReport& each) { return each.call == Call::end_of_data; });
    return gathered;
  }
  gathered.stopping_ranks =
      ranks_where(gathered.reports, [](const RankReport& each) { return each.wants_stop; });
  if (!gathered.stopping_ranks.empty()) {
    gathered.stop = Stop::requested;
    stop_requested_ = false;
  }
  return gathered;
}

Gathered Exchange::meet(Call call, std::int64_t batch, std::optional<RankReport> mine) {
  begin(call, batch);
  all_reduce();
  return needs_reports() ? gather(std::move(mine)) : Gathered{};
}

}  // namespace spikeguard
