#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {
namespace {

constexpr std::array event_number_fields{std::pair{"value", &Event::value},
                                         std::pair{"expected", &Event::expected},
                                         std::pair{"limit", &Event::limit}};
constexpr std::array event_text_fields{
    std::pair{"host", &Event::host}, std::pair{"parameters", &Event::parameters},
    std::pair{"origin", &Event::origin}, std::pair{"remedy", &Event::remedy}};

// `usual` is the action that the type of the line implies.
void put_event_fields(Json& json, const Event& event, Action usual) {
  json["batch"] = event.batch;
  // A skip that a person wrote has no signal, and must not gain a reason on its way through here.
  if (!event.signal.empty() || event.kind != Event().kind) json["reason"] = to_string(event.kind);
  if (!event.signal.empty()) json["signal"] = event.signal;
  if (event.action != usual) json["action"] = to_string(event.action);
  if (event.since_batch != event.batch) json["since_batch"] = event.since_batch;
  for (const auto& [key, member] : event_number_fields) {
    if (event.*member != 0 || std::signbit(event.*member)) json[key] = json_number(event.*member);
  }
  if (!event.ranks.empty()) json["ranks"] = event.ranks;
  if (event.micro_batch) json["micro_batch"] = *event.micro_batch;
  if (event.transient) json["transient"] = true;
  for (const auto& [key, member] : event_text_fields) {
    if (!(event.*member).empty()) json[key] = event.*member;
  }
}

bool is_rank_number(const Json& value) {
  const double rank = value.is_number() ? value.get<double>() : -1;
  return rank >= 0 && rank <= std::numeric_limits<int>::max() && rank == std::trunc(rank);
}

Event get_event_fields(const Fields& fields, std::int64_t batch, Action usual) {
  Event event{.action = usual, .batch = batch, .since_batch = batch};
  if (fields.has("reason")) event.kind = parse_event_kind(fields.text("reason"));
  if (fields.has("action")) event.action = parse_action(fields.text("action"));
  fields.read("signal", event.signal);
  fields.read("since_batch", event.since_batch);
  for (const auto& [key, member] : event_number_fields) fields.read(key, event.*member);
  for (const auto& [key, member] : event_text_fields) fields.read(key, event.*member);
  fields.read("micro_batch", event.micro_batch);
  fields.read("transient", event.transient);
  if (!fields.has("ranks")) return event;
  for (const Json& rank : fields.array("ranks")) {
    if (!is_rank_number(rank)) fields.refuse("ranks", "a list of rank numbers");
    event.ranks.push_back(rank.get<int>());
  }
  return event;
}

std::int64_t get_batch_field(const Fields& fields, std::string_view key,
                             std::optional<std::int64_t> otherwise = {}) {
  if (otherwise && !fields.has(key)) return *otherwise;
  const std::int64_t batch = fields.integer(key);
  if (batch < 0 || batch > max_batch) fields.refuse(key, fmt::format("from 0 to {}", max_batch));
  return batch;
}

int get_count_field(const Fields& fields, std::string_view key) {
  const int count = fields.has(key) ? fields.small_integer(key) : 1;
  if (count < 1) fields.refuse(key, "at least 1");
  return count;
}

BatchRange get_range_fields(const Fields& fields) {
  const BatchRange range{get_batch_field(fields, "first"), get_batch_field(fields, "last")};
  if (range.last < range.first) {
    fields.refuse("last", fmt::format("at least first, which is {}", range.first));
  }
  return range;
}

Json typed_line_json(const SkipLine& line) {
  Json json = {{"type", "skip"},
               {"batch", line.event.batch},
               {"epoch", line.epoch},
               {"batch_in_epoch", line.batch_in_epoch}};
  put_event_fields(json, line.event, Action::skip);
  if (line.rank_count != 1) json["rank_count"] = line.rank_count;
  for (const FlaggedValue& flag : line.flags) {
    Json entry = {{"signal", flag.signal}};
    if (flag.rank) entry["rank"] = *flag.rank;
    entry["value"] = json_number(flag.value);
    json["flags"].push_back(std::move(entry));
  }
  return json;
}

SkipLine get_skip_line(const Fields& fields) {
  SkipLine line{.event = get_event_fields(fields, get_batch_field(fields, "batch"), Action::skip),
                .rank_count = get_count_field(fields, "rank_count")};
  fields.read("epoch", line.epoch);
  fields.read("batch_in_epoch", line.batch_in_epoch);
  if (!fields.has("flags")) return line;
  for (const Json& entry : fields.array("flags")) {
    if (!entry.is_object()) fields.refuse("flags", "a list of objects");
    const Fields flag(entry, "flags.");
    if (flag.has("rank") && !is_rank_number(flag.at("rank"))) flag.refuse("rank", "a rank number");
    line.flags.push_back({.signal = flag.text("signal"), .value = flag.number("value")});
    flag.read("rank", line.flags.back().rank);
  }
  return line;
}

Json noted_range_json(std::string_view type, BatchRange range, const std::string& note) {
  Json json = {{"type", type}, {"first", range.first}, {"last", range.last}};
  if (!note.empty()) json["note"] = note;
  return json;
}

Json typed_line_json(const ExcludeLine& line) {
  return noted_range_json("exclude", line.range, line.note);
}

Json typed_line_json(const IncludeLine& line) {
  return noted_range_json("include", line.range, line.note);
}

template <class Line>
Line get_noted_range(const Fields& fields) {
  Line line{.range = get_range_fields(fields)};
  fields.read("note", line.note);
  return line;
}

Json typed_line_json(const RollbackLine& line) {
  const Rollback& rollback = line.rollback;
  Json json = {{"type", "rollback"},
               {"first", rollback.excluded.first},
               {"last", rollback.excluded.last},
               {"to_batch", rollback.to_batch},
               {"attempt", rollback.attempt}};
  if (rollback.lr_scale != 1) json["lr_scale"] = json_number(rollback.lr_scale);
  if (rollback.lr_batches != 0) json["lr_batches"] = rollback.lr_batches;
  put_event_fields(json, line.event, Action::rollback);
  return json;
}

RollbackLine get_rollback_line(const Fields& fields) {
  const BatchRange range = get_range_fields(fields);
  Rollback rollback{.to_batch = get_batch_field(fields, "to_batch", range.first),
                    .excluded = range,
                    .attempt = get_count_field(fields, "attempt"),
                    .lr_batches = get_batch_field(fields, "lr_batches", 0)};
  fields.read("lr_scale", rollback.lr_scale);
  if (!std::isfinite(rollback.lr_scale) || rollback.lr_scale < 0) {
    fields.refuse("lr_scale", "finite and not negative");
  }
  const std::int64_t batch = get_batch_field(fields, "batch", range.last);
  return {rollback, get_event_fields(fields, batch, Action::rollback)};
}

}  // namespace

Json line_to_json(const ExclusionLine& line) {
  return std::visit([](const auto& typed) { return typed_line_json(typed); }, line);
}

ExclusionLine line_from_json(const Json& json) {
  const Fields fields(json);
  const std::string type = fields.text("type");
  if (type == "skip") return get_skip_line(fields);
  if (type == "exclude") return get_noted_range<ExcludeLine>(fields);
  if (type == "include") return get_noted_range<IncludeLine>(fields);
  if (type == "rollback") return get_rollback_line(fields);
  fields.refuse("type", "skip, exclude, include or rollback");
}

void BatchSet::insert(BatchRange range) {
  if (range.last < range.first) return;
  if (const auto before = range_around(range.first - 1)) range.first = before->first;
  auto next = last_by_first_.lower_bound(range.first);
  while (next != last_by_first_.end() && next->first - 1 <= range.last) {
    range.last = std::max(range.last, next->second);
    next = last_by_first_.erase(next);
  }
  last_by_first_.emplace_hint(next, range.first, range.last);
}

void BatchSet::erase(BatchRange range) {
  if (range.last < range.first) return;
  const auto at_start = range_around(range.first);
  const auto at_end = range_around(range.last);
  last_by_first_.erase(last_by_first_.lower_bound(range.first),
                       last_by_first_.upper_bound(range.last));
  if (at_start && at_start->first < range.first) last_by_first_[at_start->first] = range.first - 1;
  if (at_end && at_end->last > range.last) last_by_first_[range.last + 1] = at_end->last;
}

std::optional<BatchRange> BatchSet::range_around(std::int64_t batch) const {
  const auto after = last_by_first_.upper_bound(batch);
  if (after == last_by_first_.begin()) return std::nullopt;
  const auto [first, last] = *std::prev(after);
  if (last < batch) return std::nullopt;
  return BatchRange{first, last};
}

std::vector<BatchRange> BatchSet::ranges() const {
  std::vector<BatchRange> all;
  all.reserve(last_by_first_.size());
  for (const auto& [first, last] : last_by_first_) all.push_back({first, last});
  return all;
}

std::vector<BatchRange> BatchSet::ranges_in(BatchRange bounds) const {
  std::vector<BatchRange> parts;
  if (bounds.last < bounds.first) return parts;
  auto next = last_by_first_.lower_bound(range_around(bounds.first).value_or(bounds).first);
  for (; next != last_by_first_.end() && next->first <= bounds.last; ++next) {
    parts.push_back({std::max(next->first, bounds.first), std::min(next->second, bounds.last)});
  }
  return parts;
}

BatchRange range_of(const ExclusionLine& line) {
  if (const auto* skip = std::get_if<SkipLine>(&line)) {
    return {skip->event.batch, skip->event.batch};
  }
  if (const auto* exclude = std::get_if<ExcludeLine>(&line)) return exclude->range;
  if (const auto* include = std::get_if<IncludeLine>(&line)) return include->range;
  return std::get<RollbackLine>(line).rollback.excluded;
}

void Exclusions::add(ExclusionLine line) {
  const BatchRange range = range_of(line);
  const std::size_t index = lines_.size();
  if (std::holds_alternative<SkipLine>(line)) {
    skips_.emplace(range.first, index);
  } else if (std::holds_alternative<ExcludeLine>(line)) {
    excludes_.emplace(range.first, index);
  } else if (std::holds_alternative<RollbackLine>(line)) {
    supersede_from(range.first);
    const std::int64_t reach = rollbacks_.empty() ? range.last : rollbacks_.back().reach;
    rollbacks_.push_back({index, std::max(reach, range.last)});
    ++rollback_count_;
  }
  fates_.push_back(Fate::in_force);
  remaining_.emplace_back();
  if (std::holds_alternative<IncludeLine>(line)) {
    take_back(range);
  } else {
    remaining_.back().insert(range);
    (std::holds_alternative<ExcludeLine>(line) ? by_hand_ : by_guard_).insert(range);
    included_.erase(range);
  }
  lines_.push_back(std::move(line));
}

void Exclusions::supersede_from(std::int64_t batch) {
  for (auto skip = skips_.lower_bound(batch); skip != skips_.end(); skip = skips_.erase(skip)) {
    abandon(skip->second);
  }
  while (!rollbacks_.empty() && rollback_line(rollbacks_.back()).rollback.excluded.first >= batch) {
    abandon(rollbacks_.back().line);
    rollbacks_.pop_back();
  }
  // The rollbacks that stay may reach past `batch`, with holes where batches were taken back.
  const BatchRange later{batch, max_batch};
  by_guard_.erase(later);
  for (auto kept = rollbacks_.rbegin(); kept != rollbacks_.rend() && kept->reach >= batch; ++kept) {
    for (const BatchRange part : remaining_[kept->line].ranges_in(later)) by_guard_.insert(part);
  }
}

void Exclusions::abandon(std::size_t line) {
  fates_[line] = Fate::abandoned;
  remaining_[line] = {};
}

void Exclusions::take_back(BatchRange range) {
  for (const BatchRange part : ranges_in(range)) {
    included_.insert(part);
    ever_included_.insert(part);
  }
  const auto take_from_each = [&](LinesByBatch& lines, std::int64_t earliest) {
    auto entry = lines.lower_bound(earliest);
    while (entry != lines.end() && entry->first <= range.last) {
      entry = take_from(entry->second, range) ? lines.erase(entry) : std::next(entry);
    }
  };
  take_from_each(skips_, range.first);
  // Exclude lines can be very many, and one that begins anywhere before may reach into the range.
  if (!by_hand_.ranges_in(range).empty()) take_from_each(excludes_, 0);
  std::erase_if(rollbacks_,
                [&](const RollbackInForce& entry) { return take_from(entry.line, range); });
  by_guard_.erase(range);
  by_hand_.erase(range);
}

bool Exclusions::take_from(std::size_t line, BatchRange range) {
  remaining_[line].erase(range);
  if (remaining_[line].empty()) fates_[line] = Fate::taken_back;
  return is_taken_back(line);
}

const RollbackLine& Exclusions::rollback_line(const RollbackInForce& entry) const {
  return std::get<RollbackLine>(lines_[entry.line]);
}

std::optional<BatchRange> Exclusions::some_range_around(std::int64_t batch) const {
  const auto range = by_guard_.range_around(batch);
  return range ? range : by_hand_.range_around(batch);
}

bool Exclusions::contains(std::int64_t batch) const { return some_range_around(batch).has_value(); }

std::vector<BatchRange> Exclusions::ranges() const {
  BatchSet all = by_hand_;
  for (const BatchRange range : by_guard_.ranges()) all.insert(range);
  return all.ranges();
}

std::vector<BatchRange> Exclusions::ranges_in(BatchRange bounds) const {
  BatchSet all;
  for (const BatchSet* set : {&by_hand_, &by_guard_}) {
    for (const BatchRange range : set->ranges_in(bounds)) all.insert(range);
  }
  return all.ranges();
}

std::int64_t Exclusions::trained_before(std::int64_t batch) const {
  while (const auto range = some_range_around(batch - 1)) batch = range->first;
  return batch - 1;
}

std::int64_t Exclusions::trained_from(std::int64_t batch) const {
  while (const auto range = some_range_around(batch)) batch = range->last + 1;
  return batch;
}

const SkipLine* Exclusions::skip_at(std::int64_t batch) const {
  const auto found = skips_.lower_bound(batch);
  if (found == skips_.end() || found->first != batch) return nullptr;
  return &std::get<SkipLine>(lines_[found->second]);
}

std::vector<const RollbackLine*> Exclusions::rollbacks() const {
  std::vector<const RollbackLine*> in_force;
  in_force.reserve(rollbacks_.size());
  for (const RollbackInForce& entry : rollbacks_) in_force.push_back(&rollback_line(entry));
  return in_force;
}

double Exclusions::lr_scale(std::int64_t batch) const {
  double scale = 1;
  for (const RollbackInForce& entry : rollbacks_) {
    const Rollback& rollback = rollback_line(entry).rollback;
    const std::int64_t since = batch - rollback.excluded.last;
    if (since > 0 && since <= rollback.lr_batches) scale *= rollback.lr_scale;
  }
  return scale;
}

}  // namespace spikeguard
