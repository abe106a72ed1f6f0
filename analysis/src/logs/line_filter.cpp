#include "logs/line_filter.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "logs/strings.hpp"

namespace spikeguard::logs {

LineFilter::LineFilter(const Choice& choice, const Survey& survey, bool follow_stages,
                       Context& context)
    : choice_(choice), context_(context), follow_stages_(follow_stages) {
  const Tally& loss = survey[*choice.loss];
  for (const NameId name : survey.seen()) {
    const Tally& other = survey[name];
    if (other.count == 1 || other.overlaps(loss)) {
      bystanders_.insert(name);
    }
  }
  for (const NameId name : survey.seen()) {
    const bool as_frequent = 2 * survey[name].count > loss.count;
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

}  // namespace spikeguard::logs
