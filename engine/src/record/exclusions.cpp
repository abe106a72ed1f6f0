#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "spikeguard/detail/record.hpp"

namespace spikeguard {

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
  if (const auto* other = std::get_if<RecoveryLine>(&line)) return {other->batch, other->batch - 1};
  return std::get<RollbackLine>(line).rollback.excluded;
}

void Exclusions::add(ExclusionLine line) {
  if (auto* recovery = std::get_if<RecoveryLine>(&line)) return add_recovery(std::move(*recovery));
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

void Exclusions::add_recovery(RecoveryLine line) {
  using enum RecoveryLine::Kind;
  if (line.kind == go_back) {
    supersede_from(line.batch);
    ++rollback_count_;
  } else if (line.kind == cap) {
    // Only a run that has parted from the one on record sets a cap with later lines in force.
    for (LinesByBatch& lines : recoveries_) abandon_from(lines, line.batch + 1);
  }
  if (line.kind == go_back || line.kind == cap) steering_.push_back(lines_.size());
  recoveries_.at(static_cast<std::size_t>(line.kind)).emplace(line.batch, lines_.size());
  fates_.push_back(Fate::in_force);
  remaining_.emplace_back();
  lines_.emplace_back(std::move(line));
}

void Exclusions::abandon_from(LinesByBatch& lines, std::int64_t batch) {
  for (auto line = lines.lower_bound(batch); line != lines.end(); line = lines.erase(line)) {
    abandon(line->second);
  }
}

void Exclusions::supersede_from(std::int64_t batch) {
  abandon_from(skips_, batch);
  for (LinesByBatch& lines : recoveries_) abandon_from(lines, batch);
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

Kept Exclusions::kept_of(std::int64_t batch) const {
  if (!contains(batch)) return Kept::nothing;
  if (const SkipLine* skip = skip_at(batch); skip != nullptr && skip->keeps_generators)
    return Kept::generators;
  const auto holds_it = [&](BatchRange range) {
    return range.first <= batch && batch <= range.last;
  };
  // Without going back in the data, each batch comes once, so superseded returns count too.
  for (const RecoveryLine* line : steering()) {
    if (!line->in_place) continue;
    if (std::ranges::any_of(line->in_place->trained, holds_it))
      return Kept::generators_and_schedule;
    if (std::ranges::any_of(line->in_place->overflowed, holds_it)) return Kept::generators;
  }
  return Kept::nothing;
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

const RecoveryLine* Exclusions::recovery_at(RecoveryLine::Kind kind, std::int64_t batch) const {
  const auto [first, end] = recoveries_.at(static_cast<std::size_t>(kind)).equal_range(batch);
  return first == end ? nullptr : &std::get<RecoveryLine>(lines_[std::prev(end)->second]);
}

std::vector<const RecoveryLine*> Exclusions::recoveries(RecoveryLine::Kind kind,
                                                        std::int64_t before) const {
  std::vector<const RecoveryLine*> found;
  for (const auto& [batch, line] : recoveries_.at(static_cast<std::size_t>(kind))) {
    if (batch < before) found.push_back(&std::get<RecoveryLine>(lines_[line]));
  }
  return found;
}

std::vector<const RecoveryLine*> Exclusions::steering() const {
  std::vector<const RecoveryLine*> found;
  found.reserve(steering_.size());
  for (const std::size_t line : steering_) found.push_back(&std::get<RecoveryLine>(lines_[line]));
  return found;
}

// Each line supersedes those at later batches, so the ones in force stand in the order of theirs.
std::optional<double> Exclusions::cap_at(std::int64_t batch) const {
  for (auto place = steering_.rbegin(); place != steering_.rend(); ++place) {
    const auto& line = std::get<RecoveryLine>(lines_[*place]);
    if (!is_superseded(*place) && line.batch <= batch) return line.cap;
  }
  return std::nullopt;
}

std::int64_t Exclusions::covered_until() const {
  using enum RecoveryLine::Kind;
  std::int64_t end = 0;
  // A run that was killed may have dropped samples while its state was already in doubt.
  for (const auto kind : {go_back, cap, reached}) {
    const LinesByBatch& lines = recoveries_.at(static_cast<std::size_t>(kind));
    if (!lines.empty()) end = std::max(end, lines.rbegin()->first + (kind == cap ? 1 : 0));
  }
  return end;
}

std::vector<std::int64_t> Exclusions::dropped_indices() const {
  std::set<std::int64_t> indices;
  for (const RecoveryLine* line : recoveries(RecoveryLine::Kind::samples)) {
    for (const DroppedSample& sample : line->samples) {
      if (sample.index) indices.insert(*sample.index);
    }
  }
  return {indices.begin(), indices.end()};
}

}  // namespace spikeguard
