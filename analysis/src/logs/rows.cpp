#include "logs/rows.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

namespace spikeguard::logs {
namespace {

// Past this, doubles no longer tell one step from the next.
constexpr std::int64_t largest_step = std::int64_t{1} << 53;

std::int64_t as_step(double value) {
  constexpr auto limit = static_cast<double>(largest_step);
  return static_cast<std::int64_t>(std::clamp(value, -limit, limit));
}

template <class Iterator>
Values values_at(Iterator first, std::size_t width) {
  return {first[0], first[1], {first + 2, first + static_cast<std::ptrdiff_t>(width)}};
}

}  // namespace

LineFilter::LineFilter(const Choice& choice, const Survey& survey, bool follow_stages,
                       Context& context)
    : choice_(choice), context_(context), follow_stages_(follow_stages) {
  const Tally& loss = survey[*choice.loss];
  for (const NameId name : survey.seen()) {
    const Tally& other = survey[name];
    if (other.count == 1 || other.overlaps(loss)) bystanders_.insert(name);
    const bool as_frequent = 2 * other.count > loss.count;
    if (as_frequent && name != choice.loss && !context.names[name].meaning.places()) {
      companions_.insert(name);
    }
  }
  const auto is_accompanied = [&](const Record& record) {
    return record.find(*choice.loss) && accompanied(record);
  };
  const std::size_t with_company = std::ranges::count_if(survey.records, is_accompanied);
  if (2 * with_company <= loss.count) companions_.clear();

  const auto values = choice.values();
  std::size_t apart = 0;
  std::size_t together = 0;
  for (const Record& record : survey.records) {
    const auto on_line = [&](std::optional<NameId> name) { return name && record.find(*name); };
    const auto others = std::count_if(values.begin() + 1, values.end(), on_line);
    if (others > 0) ++(on_line(choice.loss) ? together : apart);
  }
  others_stand_apart_ = apart > together || !choice.signals.empty();
}

bool LineFilter::accompanied(const Record& record) const {
  return std::ranges::any_of(record.fields,
                             [&](const Field& field) { return companions_.contains(field.name); });
}

bool LineFilter::looks_usual(const Record& record, bool has_step) const {
  if (!record.shape.fits(*choice_.shape)) return false;
  if (record.shape.named_step) return has_step || !choice_.step;
  return record.shape.counter || companions_.empty() || accompanied(record);
}

bool LineFilter::accept(Record& record) {
  const std::optional<double> step = choice_.step ? record.find(*choice_.step) : std::nullopt;
  if (!record.find(*choice_.loss)) {
    if (accept_as_stage(record)) return true;
    // A step that a loss scaler skipped may have only a gradient norm.
    return others_stand_apart_ || (step && record.shape.named_step && !record.shape.bar);
  }
  if (looks_usual(record, step.has_value())) {
    stage_loss_.reset();
    last_step_ = step;
    return true;
  }
  if (!record.shape.bar) {
    context_.notes.warn("shape", fmt::format("left out lines with {} that are not built like the "
                                             "training lines, such as line {}",
                                             shown(choice_.columns.loss), record.line));
  }
  return false;
}

bool LineFilter::accept_as_stage(Record& record) {
  if (!follow_stages_ || !choice_.step || !record.shape.fits(*choice_.shape)) return false;
  const Names& names = context_.names;
  const auto loss = std::ranges::find_if(record.fields, [&](const Field& field) {
    const Meaning& meaning = names[field.name].meaning;
    return meaning.training_loss() && meaning.loss >= LossFit::objective &&
           !bystanders_.contains(field.name);
  });
  const auto step = std::ranges::max_element(
      record.fields, {}, [&](const Field& field) { return names[field.name].meaning.step; });
  if (loss == record.fields.end() || names[step->name].meaning.step <= StepFit::epoch) return false;
  if (loss->name != stage_loss_) {
    // A stage counts its steps anew.
    if (last_step_ && *last_step_ <= step->value) return false;
    if (has_validation_loss(record, names)) return false;
    const std::string& name = names[loss->name].text;
    context_.notes.warn("stage " + name, fmt::format("from line {}, {} was taken as the loss",
                                                     record.line, shown(name)));
  }
  stage_loss_ = loss->name;
  last_step_ = step->value;
  loss->name = *choice_.loss;
  step->name = *choice_.step;
  return true;
}

RowAssembler::RowAssembler(const Choice& choice, Context& context)
    : choice_(choice),
      context_(context),
      slots_(context.names.size()),
      width_(choice.values().size()),
      lead_slot_(choice.loss        ? 0
                 : choice.grad_norm ? 1
                                    : 2) {
  const auto names = choice.values();
  const auto route = [&](std::optional<NameId> name, std::size_t slot) {
    if (!name) return;
    slots_[*name].push_back(slot);
    ++columns_;
  };
  for (std::size_t column = 0; column < width_; ++column) {
    route(names[column], column);
    for (int rank = 0; names[column] && rank < choice.columns.ranks; ++rank) {
      route(context.names.find(rank_column(context.names[*names[column]].text, rank)),
            (rank + 1) * width_ + column);
    }
  }
}

void RowAssembler::add(const Record& record) {
  for (const Record::Text& text : record.texts) {
    if (text.name != choice_.step) continue;
    context_.notes.warn("step",
                        "left out rows whose step is not a number, such as " + shown(text.text));
    return;
  }
  for (const Record::Text& text : record.texts) {
    if (text.name < slots_.size() && !slots_[text.name].empty()) {
      fail_on_cell(record, text, context_.names);
    }
  }
  next_.values.assign(width_ * (choice_.columns.ranks + 1), std::nullopt);
  next_.filled = 0;
  next_.step = next_.epoch = next_.rank = std::nullopt;
  for (const auto& [name, value] : record.fields) {
    if (name == choice_.step && !next_.step && std::isfinite(value)) next_.step = value;
    if (name == choice_.epoch) next_.epoch = value;
    if (name == choice_.rank) next_.rank = value;
    if (name >= slots_.size()) continue;
    for (const std::size_t slot : slots_[name]) {
      if (next_.values[slot]) continue;
      next_.values[slot] = value;
      ++next_.filled;
    }
  }
  if (next_.filled == 0) return;
  if (joins(next_)) {
    for (std::size_t slot = 0; slot < next_.values.size(); ++slot) {
      if (next_.values[slot]) held_.values[slot] = next_.values[slot];
    }
    held_.filled += next_.filled;
    if (!held_.step) held_.step = next_.step;
    if (!held_.epoch) held_.epoch = next_.epoch;
  } else {
    flush();
    std::swap(held_, next_);
  }
  if (held_.filled == columns_ || choice_.columns.own_log) flush();
}

bool RowAssembler::joins(const Draft& next) const {
  if (held_.filled == 0 || (next.step && held_.step && next.step != held_.step)) return false;
  for (std::size_t slot = 0; slot < next.values.size(); ++slot) {
    if (next.values[slot] && held_.values[slot]) return false;
  }
  return true;
}

void RowAssembler::flush() {
  if (held_.filled == 0) return;
  Row& row = ready_.emplace_back(Row{values_at(held_.values.begin(), width_)});
  for (std::size_t at = width_; at < held_.values.size(); at += width_) {
    row.ranks.push_back(values_at(held_.values.begin() + static_cast<std::ptrdiff_t>(at), width_));
  }
  // Other values may be logged late, and other ranks may lag: neither is a restart.
  bool leads = held_.values[lead_slot_] || choice_.columns.own_log || !choice_.step;
  if (held_.rank && choice_.step) {
    if (!first_rank_) first_rank_ = held_.rank;
    if (held_.rank != first_rank_) {
      leads = false;
      context_.notes.warn("ranks", "it has rows of several ranks, which were read as one series");
    }
  }
  place(row, leads);
  held_.filled = 0;
}

void RowAssembler::place(Row& row, bool leads) {
  if (!held_.step) {
    row.step = leads ? ++last_step_ : std::max<std::int64_t>(last_step_, 0);
    return;
  }
  const std::int64_t written = as_step(*held_.step);
  row.step = earlier_epochs_ + written;
  if (!leads) return;
  const bool both_have_epochs = held_.epoch && last_epoch_;
  if (placed_any_ && both_have_epochs && *held_.epoch >= *last_epoch_ + 1 &&
      row.step <= last_step_) {
    // The log counts its steps anew in each epoch.
    earlier_epochs_ = std::min(last_step_ + (written == 0 ? 1 : 0), largest_step);
  } else if (both_have_epochs && *held_.epoch < *last_epoch_) {
    earlier_epochs_ = 0;
  }
  row.step = earlier_epochs_ + written;
  row.restart = placed_any_ && row.step < last_step_;
  placed_any_ = true;
  last_step_ = row.step;
  if (held_.epoch) last_epoch_ = held_.epoch;
}

bool RowAssembler::take(Row& row) {
  if (ready_.empty()) return false;
  row = std::move(ready_.front());
  ready_.pop_front();
  return true;
}

}  // namespace spikeguard::logs
