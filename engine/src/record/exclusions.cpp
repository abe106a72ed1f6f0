#include "spikeguard/detail/record.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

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

void BatchSet::erase_from(std::int64_t batch) {
  last_by_first_.erase(last_by_first_.lower_bound(batch), last_by_first_.end());
  if (const auto cut = range_around(batch)) last_by_first_[cut->first] = batch - 1;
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

BatchRange range_of(const ExclusionLine& line) {
  if (const auto* skip = std::get_if<SkipLine>(&line)) {
    return {skip->event.batch, skip->event.batch};
  }
  if (const auto* exclude = std::get_if<ExcludeLine>(&line)) return exclude->range;
  return std::get<RollbackLine>(line).rollback.excluded;
}

void Exclusions::add(ExclusionLine line) {
  const BatchRange range = range_of(line);
  const std::size_t index = lines_.size();
  if (std::holds_alternative<SkipLine>(line)) {
    skips_.emplace(range.first, index);
  } else if (std::holds_alternative<RollbackLine>(line)) {
    supersede_from(range.first);
    const std::int64_t reach = rollbacks_.empty() ? range.last : rollbacks_.back().reach;
    rollbacks_.push_back({index, std::max(reach, range.last)});
    ++rollback_count_;
  }
  (std::holds_alternative<ExcludeLine>(line) ? by_hand_ : by_guard_).insert(range);
  lines_.push_back(std::move(line));
  superseded_.push_back(false);
}

void Exclusions::supersede_from(std::int64_t batch) {
  for (auto skip = skips_.lower_bound(batch); skip != skips_.end(); skip = skips_.erase(skip)) {
    superseded_[skip->second] = true;
  }
  while (!rollbacks_.empty() && rollback_line(rollbacks_.back()).rollback.excluded.first >= batch) {
    superseded_[rollbacks_.back().line] = true;
    rollbacks_.pop_back();
  }
  by_guard_.erase_from(batch);
  if (!rollbacks_.empty()) by_guard_.insert({batch, rollbacks_.back().reach});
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
