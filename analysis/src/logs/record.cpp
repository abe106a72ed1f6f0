#include "logs/record.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace spikeguard::logs {
namespace {

constexpr std::int64_t values_that_show_a_width = 10;
constexpr std::size_t longest_label = 200;
constexpr std::size_t most_run_names = 16;

}  // namespace

std::optional<double> Record::find(std::optional<NameId> name) const {
  const auto found = name ? std::ranges::find(fields, *name, &Field::name) : fields.end();
  return found != fields.end() ? std::optional(found->value) : std::nullopt;
}

std::optional<std::string> Record::label(std::optional<NameId> name) const {
  const auto found = labels([&](NameId other) { return other == name; });
  return found.empty() ? std::nullopt : std::optional(found[0].text);
}

std::vector<Record::Text> Record::labels(const std::function<bool(NameId)>& test) const {
  std::vector<Text> found;
  for (const auto& [name, value] : fields) {
    if (test(name)) found.push_back({name, fmt::to_string(value)});
  }
  std::ranges::copy_if(texts, std::back_inserter(found), test, &Text::name);
  return found;
}

std::size_t Record::count(const Names& names, bool (Meaning::*test)() const) const {
  return std::ranges::count_if(fields,
                               [&](auto field) { return (names[field.name].meaning.*test)(); });
}

std::optional<NameId> Record::step_name(const Names& names) const {
  const auto fit = [&](const Field& field) { return names[field.name].meaning.step; };
  const auto best = std::ranges::max_element(fields, {}, fit);
  if (best == fields.end() || fit(*best) <= StepFit::epoch) return std::nullopt;
  return best->name;
}

void RecordBuilder::add_written(NameId name, double value, std::size_t width, bool ends_file) {
  Name& known = context_.names[name];
  const bool narrower = known.values >= values_that_show_a_width && width < known.narrowest;
  if (ends_file && std::isfinite(value) && narrower) return context_.notes.warn_cut_off();
  if (ends_file && (known.meaning.measures() || known.meaning.anonymous)) {
    context_.notes.warn("its last line has no line end, so {} may be cut off", value);
  }
  ++known.values;
  if (std::isfinite(value)) known.narrowest = std::min(known.narrowest, width);
  add(name, value);
}

void RecordBuilder::add_cell(NameId name, std::string_view text, DecimalMark mark, bool ends_file) {
  const auto value = cell_number(text, mark);
  if (value) return add_written(name, *value, text.size(), ends_file);
  if (is_missing(text)) return;
  const Meaning& meaning = context_.names[name].meaning;
  if (ends_file && context_.names[name].values > 0) return context_.notes.warn_cut_off();
  text = trimmed(text).substr(0, longest_label);
  if (meaning.names_phase) phase_ = std::max(phase_, phase_of(text));
  if (meaning.names_metric || (meaning.names_phase && metric_.empty())) metric_ = text;
  add_text(name, text);
}

void RecordBuilder::add_text(NameId name, std::string_view text) {
  record_.texts.push_back({name, std::string(text.substr(0, longest_label))});
}

bool RecordBuilder::finish(Record& record, std::int64_t line) {
  Names& names = context_.names;
  for (Field& field : record_.fields) {
    if (names[field.name].meaning.closes_run) phase_ = Phase::summary;
    if (names[field.name].meaning.anonymous && !metric_.empty()) field.name = names.id(metric_);
  }
  for (Field& field : record_.fields) field.name = name_in_phase(names, field.name, phase_);
  const auto is_stray = [&](auto& text) {
    return names[text.name].meaning.series == SeriesFit::none;
  };
  if (phase_ > Phase::training) std::erase_if(record_.texts, is_stray);
  // A heading or a first row names the run of the records below it.
  const auto names_run = [&](NameId name) { return names[name].meaning.series == SeriesFit::run; };
  for (const auto& [name, run] : record_.labels(names_run)) {
    if (run_.size() < most_run_names) run_[name] = run;
  }
  for (const auto& [name, run] : run_) {
    if (!record_.label(name)) add_text(name, run);
  }
  record_.line = line;
  std::swap(record, record_);
  record_.fields.clear();
  record_.texts.clear();
  record_.shape = {};
  phase_ = Phase::unsaid;
  metric_.clear();
  return !record.fields.empty();
}

void fail_on_cell(const Record& record, const Record::Text& text, const Names& names) {
  const bool ambiguous = cell_number(text.text, DecimalMark::comma).has_value();
  fail("{}{} holds {}, {}", record.line > 0 ? fmt::format("in line {}, ", record.line) : "",
       shown(names[text.name].text), shown(text.text),
       ambiguous ? "whose comma could mark decimals or thousands; save the log with decimal points"
                 : "which is not a number");
}

bool same_when_rounded(double a, double b) {
  return a == b || std::abs(a - b) < 2e-3 * std::abs(a) || (std::isnan(a) && std::isnan(b));
}

NameId name_in_phase(Names& names, NameId name, Phase phase) {
  if (phase <= Phase::training) return name;
  const Meaning& meaning = names[name].meaning;
  if (meaning.places() || meaning.held_out()) return name;
  if (phase == Phase::validation && meaning.phase == Phase::training) return name;
  return names.id((phase == Phase::validation ? "val " : "summary ") + names[name].text);
}

std::vector<std::string> positional_names(const std::vector<std::vector<double>>& rows) {
  const auto always = [&](std::size_t column, auto test) {
    return std::ranges::all_of(rows, [&](const auto& row) { return test(row[column]); });
  };
  const auto whole = [](double value) { return value >= 0 && value == std::floor(value); };
  const auto unix_time = [](double value) { return value > 1e9; };
  const std::size_t width = rows.front().size();
  if (width == 1) return {"value"};
  if (width == 2 && always(0, whole)) return {"step", "value"};
  if (width == 3 && always(0, unix_time)) {
    // TensorBoard's download, then MLflow's metric file.
    if (always(1, whole)) return {"wall time", "step", "value"};
    if (always(2, whole)) return {"wall time", "value", "step"};
  }
  std::vector<std::string> names;
  for (std::size_t i = 1; i <= width; ++i) names.push_back(fmt::format("column {}", i));
  if (always(0, whole)) names[0] = "position";
  return names;
}

}  // namespace spikeguard::logs
