#include "logs/record.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

constexpr std::int64_t values_that_show_a_width = 10;
constexpr std::size_t longest_label = 200;

Phase phase_of_label(std::string_view label) {
  Phase phase = Phase::unsaid;
  for (const std::string& word : words_of(label)) phase = std::max(phase, phase_of_word(word));
  return phase;
}

}  // namespace

std::optional<double> Record::find(NameId name) const {
  const auto found = std::ranges::find(fields, name, &Field::name);
  if (found == fields.end()) return std::nullopt;
  return found->value;
}

void RecordBuilder::add_written(NameId name, double value, std::size_t width, bool ends_file) {
  Name& known = context_.names[name];
  if (ends_file && std::isfinite(value) && known.values >= values_that_show_a_width &&
      width < known.narrowest) {
    context_.notes.warn_cut_off();
    return;
  }
  if (ends_file && (known.meaning.measures() || known.meaning.anonymous)) {
    context_.notes.warn("open",
                        fmt::format("its last line has no line end, so {} may be cut off", value));
  }
  ++known.values;
  if (std::isfinite(value)) known.narrowest = std::min(known.narrowest, width);
  add(name, value);
}

void RecordBuilder::add_cell(NameId name, std::string_view text, DecimalMark mark, bool ends_file) {
  if (text.empty()) return;
  if (const auto value = cell_number(text, mark)) {
    add_written(name, *value, text.size(), ends_file);
    return;
  }
  if (is_missing(text)) return;
  const Meaning& meaning = context_.names[name].meaning;
  if (ends_file && context_.names[name].values > 0) {
    context_.notes.warn_cut_off();
    return;
  }
  text = trimmed(text).substr(0, longest_label);
  if (meaning.names_phase) phase_ = std::max(phase_, phase_of_label(text));
  if (meaning.names_metric || (meaning.names_phase && metric_.empty())) metric_ = text;
  record_.texts.push_back({name, std::string(text)});
}

bool RecordBuilder::finish(Record& record, std::int64_t line) {
  Names& names = context_.names;
  for (Field& field : record_.fields) {
    if (names[field.name].meaning.closes_run) phase_ = Phase::summary;
    if (names[field.name].meaning.anonymous && !metric_.empty()) field.name = names.id(metric_);
  }
  for (Field& field : record_.fields) field.name = name_in_phase(names, field.name, phase_);
  if (phase_ > Phase::training) record_.texts.clear();
  record_.line = line;
  std::swap(record, record_);
  record_.fields.clear();
  record_.texts.clear();
  record_.shape = {};
  phase_ = Phase::unsaid;
  metric_.clear();
  return !record.fields.empty();
}

bool has_validation_loss(const Record& record, const Names& names) {
  return std::ranges::any_of(record.fields, [&](const Field& field) {
    const Meaning& meaning = names[field.name].meaning;
    return meaning.loss != LossFit::none && meaning.phase == Phase::validation;
  });
}

void fail_on_cell(const Record& record, const Record::Text& text, const Names& names) {
  const bool ambiguous = cell_number(text.text, DecimalMark::comma).has_value();
  throw InputError(fmt::format(
      "{}{} holds {}, {}", record.line > 0 ? fmt::format("in line {}, ", record.line) : "",
      shown(names[text.name].text), shown(text.text),
      ambiguous ? "whose comma could mark decimals or thousands; save the log with decimal points"
                : "which is not a number"));
}

std::uint64_t mixed(std::uint64_t digest, double value) {
  constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  return std::rotl((digest ^ std::bit_cast<std::uint64_t>(value)) * golden_ratio, 31) + 1;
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
