#include "logs/rows.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <utility>

namespace spikeguard::logs {
namespace {

// Past this, doubles no longer tell one step from the next.
constexpr std::int64_t largest_step = std::int64_t{1} << 53;

Values values_at(std::span<const std::optional<double>> slots) {
  return {slots[0], slots[1], {slots.begin() + 2, slots.end()}};
}

}  // namespace

LineFilter::LineFilter(const Choice& choice, const Survey& survey, Context& context)
    : choice_(choice), context_(context) {
  const Tally& loss = survey[*choice.loss];
  for (const NameId name : survey.seen()) {
    const Tally& other = survey[name];
    const std::size_t beside = other.beside(*choice.loss);
    if (other.count == 1 || other.overlaps(loss)) bystanders_.insert(name);
    if (name == choice.grad_norm) others_stand_apart_ = 2 * beside < other.count;
    if (name == choice.loss || context.names[name].meaning.places()) continue;
    if (2 * beside > loss.count) companions_.insert(name);
  }
  others_stand_apart_ = others_stand_apart_ || !choice.signals.empty();
}

bool LineFilter::looks_usual(const Record& record, bool has_step) const {
  if (!choice_.fits(record)) return false;
  if (record.shape.named_step) return has_step || !choice_.step;
  const auto accompanies = [&](const Field& field) { return companions_.contains(field.name); };
  return record.shape.counter || companions_.empty() ||
         std::ranges::any_of(record.fields, accompanies);
}

bool LineFilter::accept(Record& record) {
  const std::optional<double> step = record.find(choice_.step);
  if (!record.find(choice_.loss)) {
    if (accept_as_stage(record)) return true;
    // Beside another loss, a gradient norm is that of another series.
    if (record.count(context_.names, &Meaning::whole_loss) > 0) return !choice_.signals.empty();
    // A step that a loss scaler skipped may have only a gradient norm.
    return others_stand_apart_ || (step && record.shape.named_step && !record.shape.bar);
  }
  if (looks_usual(record, step.has_value())) {
    stage_loss_.reset();
    last_step_ = step;
    return true;
  }
  if (record.shape.bar) return false;
  context_.notes.warn(
      "left out lines with {} that are not built like the training lines, such as line {}",
      shown(choice_.columns.loss), record.line);
  return false;
}

// Unless the user named the loss, a later stage of the run may call it by another name.
bool LineFilter::accept_as_stage(Record& record) {
  if (!context_.options.loss.empty() || !choice_.step || !choice_.fits(record)) return false;
  const Names& names = context_.names;
  const auto loss = std::ranges::find_if(record.fields, [&](const Field& field) {
    return names[field.name].meaning.whole_loss() && !bystanders_.contains(field.name);
  });
  const auto step = record.find(record.step_name(names));
  if (loss == record.fields.end() || !step) return false;
  if (loss->name != stage_loss_) {
    // A stage counts its steps anew.
    const bool anew = !last_step_ || step < last_step_;
    if (!anew || record.count(names, &Meaning::validation_loss) > 0) return false;
    const std::string name = shown(names[loss->name].text);
    context_.notes.warn("from line {}, {} was taken as the loss", record.line, name);
  }
  stage_loss_ = loss->name;
  last_step_ = step;
  loss->name = *choice_.loss;
  record.fields.insert(record.fields.begin(), {*choice_.step, *step});
  return true;
}

RowAssembler::RowAssembler(const Choice& choice, Context& context)
    : choice_(choice), context_(context), slots_(context.names.size()) {
  const auto names = choice.values();
  for (std::size_t slot = 0; slot < width_ * (choice.columns.ranks + 1); ++slot) {
    std::optional<NameId> name = names[slot % width_];
    const int rank = static_cast<int>(slot / width_) - 1;
    if (name && rank >= 0) name = context.names.find(rank_column(context.names[*name].text, rank));
    if (name) slots_[*name].push_back(slot);
    columns_ += name ? 1 : 0;
  }
}

void RowAssembler::add(const Record& record) {
  next_.step = record.find(choice_.step);
  if (const auto text = next_.step ? std::nullopt : record.label(choice_.step)) {
    return context_.notes.warn("left out rows whose step is not a number, as in {}", shown(*text));
  }
  for (const Record::Text& text : record.texts) {
    const bool chosen = text.name < slots_.size() && !slots_[text.name].empty();
    if (chosen) fail_on_cell(record, text, context_.names);
  }
  next_.values.assign(width_ * (choice_.columns.ranks + 1), std::nullopt);
  next_.filled = 0;
  if (!std::isfinite(next_.step.value_or(0))) next_.step.reset();
  next_.epoch = record.find(choice_.epoch);
  for (const auto& [name, value] : record.fields) {
    if (name >= slots_.size()) continue;
    for (const std::size_t slot : slots_[name]) {
      if (next_.values[slot]) continue;
      next_.values[slot] = value;
      ++next_.filled;
    }
  }
  if (next_.filled == 0) return;
  const bool same_step = next_.step && next_.step == held_.step && next_.epoch == held_.epoch;
  if (same_step && next_.values[0] && held_.values[0] && !choice_.columns.own_log) {
    // Every rank or every logger may print the same line.
    if (choice_.shape && same_when_rounded(*next_.values[0], *held_.values[0])) return;
    if (3 * ++shared_steps_ > std::max<std::int64_t>(rows_, 30)) {
      context_.notes.warn("its steps have several losses each, read as one series");
    }
  }
  // Values of one step that were logged one after another make one row.
  const bool other_step = next_.step && held_.step && next_.step != held_.step;
  const auto clash = [](const auto& a, const auto& b) { return a && b; };
  if (other_step || !std::ranges::equal(next_.values, held_.values, std::not_fn(clash))) flush();
  if (held_.filled > 0) {
    for (std::size_t slot = 0; slot < next_.values.size(); ++slot) {
      if (next_.values[slot]) held_.values[slot] = next_.values[slot];
    }
    held_.filled += next_.filled;
    if (!held_.step) held_.step = next_.step;
    if (!held_.epoch) held_.epoch = next_.epoch;
  } else {
    std::swap(held_, next_);
  }
  if (held_.filled == columns_ || choice_.columns.own_log) flush();
  if (!choice_.columns.own_log) return;
  const auto value_of = [&](const auto& name) { return record.find(context_.names.find(name)); };
  std::ranges::transform(context_.options.asides, back_inserter(ready_.back().asides), value_of);
  ready_.back().events = record.label(context_.names.find("events")).value_or("");
}

void RowAssembler::flush() {
  if (held_.filled == 0) return;
  const std::span slots(held_.values);
  Row& row = ready_.emplace_back(Row{values_at(slots.first(width_))});
  for (std::size_t at = width_; at < slots.size(); at += width_) {
    row.ranks.push_back(values_at(slots.subspan(at, width_)));
  }
  const double epoch_before = std::floor(last_epoch_);
  place(row);
  if (row.restart) moves_.clear();
  if (row.loss) spot_running_mean(*row.loss, std::floor(last_epoch_) > epoch_before);
  held_.filled = 0;
}

void RowAssembler::place(Row& row) {
  // Other values may be logged late, which is no restart.
  const bool leads = held_.values[lead_slot_] || choice_.columns.own_log || !choice_.step;
  const double bounded = std::clamp<double>(held_.step.value_or(0), -largest_step, largest_step);
  const auto written = static_cast<std::int64_t>(bounded);
  row.step = held_.step ? earlier_epochs_ + written
                        : std::max<std::int64_t>(last_step_ + (leads ? 1 : 0), 0);
  if (!leads) return;
  if (held_.step && held_.epoch && rows_ > 0) {
    if (*held_.epoch >= last_epoch_ + 1 && row.step <= last_step_) {
      // The log counts its steps anew in each epoch.
      earlier_epochs_ = std::min(last_step_ + (written == 0 ? 1 : 0), largest_step);
    } else if (*held_.epoch < last_epoch_) {
      earlier_epochs_ = 0;
    }
    row.step = earlier_epochs_ + written;
  }
  row.restart = rows_++ > 0 && row.step < last_step_;
  last_step_ = row.step;
  last_epoch_ = held_.epoch.value_or(last_epoch_);
}

// A mean that starts anew in each epoch barely moves before an epoch ends, and jumps about after.
void RowAssembler::spot_running_mean(double loss, bool new_epoch) {
  constexpr std::int64_t span = 6;
  moves_.push_back(std::abs(loss - std::exchange(last_loss_, loss)));
  if (std::ssize(moves_) > 2 * span) moves_.pop_front();
  rows_in_epoch_ = new_epoch ? 1 : rows_in_epoch_ + 1;
  if (rows_in_epoch_ != span || std::ssize(moves_) < 2 * span || choice_.columns.own_log) return;
  // Of the losses of single batches, about one move in the six is larger than all six before.
  const double calm = *std::max_element(moves_.begin(), moves_.begin() + span);
  mean_signs_ += std::ranges::count_if(moves_, [&](double by) { return by > calm; }) - span / 2;
  if (mean_signs_ < span / 2) return;
  context_.notes.warn(
      "its loss moves like a running mean that starts anew in each epoch. That hides spikes, and "
      "raises false alarms early in an epoch; log the loss of each batch instead");
}

bool RowAssembler::take(Row& row) {
  if (ready_.empty()) return false;
  row = std::move(ready_.front());
  ready_.pop_front();
  return true;
}

}  // namespace spikeguard::logs
