#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <map>

#include <fmt/format.h>
#include <rapidjson/document.h>
#include <rapidjson/error/en.h>

#include "logs/formats.hpp"
#include "logs/json_text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

using JsonValue = rapidjson::Value;

// Parses what `tidy_json` gave, in place. Numbers are kept as strings, so that one rule reads
// them whether they were quoted or not.
void parse_tidy_json(std::string& text, rapidjson::Document& document) {
  document.ParseInsitu<rapidjson::kParseNumbersAsStringsFlag | rapidjson::kParseTrailingCommasFlag>(
      text.data());
}

// Empty for anything but a string or a number.
std::string_view text_of(const JsonValue& value) {
  if (!value.IsString()) return {};
  return {value.GetString(), value.GetStringLength()};
}

// "path/key". The key is left out if it only says "value".
std::string join_path(std::string_view path, std::string_view key, Names& names) {
  key = key.substr(0, limits::name_bytes);
  if (path.empty()) return std::string(key);
  if (names[names.id(key)].meaning.anonymous) return std::string(path);
  return std::string(path.substr(0, limits::name_bytes)).append("/").append(key);
}

// Adds an object's values to a record, those of inner objects under their paths. Its step keeps
// its bare name, so that steps compare across the lists of one document.
void add_members(const JsonValue& object, const std::string& path, Names& names,
                 RecordBuilder& builder) {
  for (const auto& member : object.GetObject()) {
    const std::string_view key = text_of(member.name);
    // Some loggers wrap each number in a list of one.
    const bool wrapped = member.value.IsArray() && member.value.Size() == 1;
    const JsonValue& value = wrapped ? member.value[0] : member.value;
    if (value.IsObject()) {
      // Keys that count up would be a new name on every line.
      if (!is_whole_number(key)) add_members(value, join_path(path, key, names), names, builder);
    } else if (value.IsString()) {
      NameId name = names.id(key);
      const Meaning& meaning = names[name].meaning;
      // "value" takes the path as its name only if the path says what it measures.
      const bool unnamed = meaning.anonymous && !names[names.id(path)].meaning.measures();
      if (!path.empty() && !meaning.places() && !unnamed) {
        name = names.id(join_path(path, key, names));
      }
      builder.add_cell(name, text_of(value));
    }
  }
}

class JsonLinesSource final : public LineSource {
 public:
  using LineSource::LineSource;

  bool next(Record& record) override {
    for (std::string_view line; lines_.next(line);) {
      JsonText json = tidy_json(line);
      rapidjson::MemoryPoolAllocator<> allocator(pool_.data(), pool_.size());
      rapidjson::Document values(&allocator);
      parse_tidy_json(json.array, values);
      const bool whole = !values.HasParseError() && !json.cut_off && json.end == line.size();
      if (whole && values.Empty()) continue;  // a comment
      if (whole && values.Size() == 1 && values[0].IsObject()) {
        add_members(values[0], "", context_.names, builder_);
        if (builder_.finish(record, lines_.number())) return true;
      } else if (lines_.open_ended()) {
        context_.notes.warn_cut_off();
      } else {
        context_.notes.warn("json", fmt::format("left out lines that are not one JSON object, such "
                                                "as line {}: {}",
                                                lines_.number(), shown(line)));
      }
    }
    return false;
  }

 private:
  // Spares an ordinary line any allocation for its values.
  alignas(std::max_align_t) std::array<char, 1 << 14> pool_{};
};

// Only so short a list of objects can be a list of runs or plots, with series inside.
constexpr std::size_t most_containers = 32;
constexpr std::size_t rows_that_name_columns = 100;

const JsonValue* member_of(const JsonValue& object, const char* key) {
  const auto found = object.FindMember(key);
  return found == object.MemberEnd() ? nullptr : &found->value;
}

std::optional<double> number_at(const JsonValue& object, const char* key) {
  const JsonValue* value = member_of(object, key);
  return value != nullptr ? cell_number(text_of(*value)) : std::nullopt;
}

bool keyed_by_step(const JsonValue& object) {
  return !object.ObjectEmpty() &&
         std::all_of(object.MemberBegin(), object.MemberEnd(),
                     [](const auto& member) { return is_whole_number(text_of(member.name)); });
}

// An object has no order of its own: with sorted keys, step 10 stands before step 2.
std::vector<std::pair<double, const JsonValue*>> members_by_step(const JsonValue& object) {
  std::vector<std::pair<double, const JsonValue*>> members;
  members.reserve(object.MemberCount());
  for (const auto& member : object.GetObject()) {
    members.emplace_back(cell_number(text_of(member.name)).value_or(0), &member.value);
  }
  std::ranges::stable_sort(members, {}, [](const auto& member) { return member.first; });
  return members;
}

// Finds the series in a document, wherever they are nested: lists of objects, of rows or of
// numbers, and objects keyed by step. Each comes back as a list of records in its own order.
class SeriesFinder {
 public:
  explicit SeriesFinder(Context& context) : names_(context.names), builder_(context) {}

  std::vector<std::vector<Record>> find(const JsonValue& root) {
    Columns columns;
    visit(root, "", columns);
    add_columns(columns);
    if (series_.empty() && root.IsObject()) {
      add_members(root, "", names_, builder_);
      keep(series_.emplace_back());
    }
    return std::move(series_);
  }

 private:
  struct Column {
    NameId name;
    std::vector<std::string_view> cells;
  };
  // The columns of one object, by their steps. Those with the same steps make one table.
  using Columns = std::map<std::vector<double>, std::vector<Column>>;

  void keep(std::vector<Record>& series) {
    if (!builder_.finish(series.emplace_back(), 0)) series.pop_back();
  }

  NameId column_name(const std::string& path) {
    const NameId leaf = names_.id(leaf_of(path));
    const Meaning& meaning = names_[leaf].meaning;
    return meaning.places() ? leaf : names_.id(path.empty() ? "value" : path);
  }

  void visit(const JsonValue& value, const std::string& path, Columns& columns,
             const JsonValue* parent = nullptr) {
    if (value.IsObject()) {
      if (!keyed_by_step(value)) {
        visit_object(value, path);
      } else if (value.MemberBegin()->value.IsObject()) {
        add_keyed_objects(value, path);
      } else {
        add_column(value, path, columns, parent);
      }
    } else if (value.IsArray() && !value.Empty()) {
      if (value[0].IsObject()) {
        add_objects(value, path);
      } else if (value[0].IsArray()) {
        add_rows(value, path, columns, parent);
      } else {
        add_column(value, path, columns, parent);
      }
    }
  }

  void visit_object(const JsonValue& object, const std::string& path) {
    Columns columns;
    // Looked up once: an object may have very many members.
    const bool describes_series =
        member_of(object, "start_step") != nullptr || member_of(object, "columns") != nullptr;
    for (const auto& member : object.GetObject()) {
      if (!member.value.IsObject() && !member.value.IsArray()) continue;
      const std::string_view key = text_of(member.name);
      const bool described = describes_series && object.MemberCount() <= most_containers &&
                             (key == "values" || key == "data");
      visit(member.value, join_path(path, key, names_), columns, described ? &object : nullptr);
    }
    add_columns(columns);
  }

  void add_objects(const JsonValue& list, const std::string& path) {
    std::vector<Record> series;
    for (rapidjson::SizeType i = 0; i < list.Size(); ++i) {
      if (!list[i].IsObject()) continue;
      add_members(list[i], path, names_, builder_);
      keep(series);
      if (list.Size() > most_containers) continue;
      const JsonValue* name = member_of(list[i], "name");
      const bool named = name != nullptr && name->IsString();
      visit_object(list[i], join_path(path, named ? text_of(*name) : std::to_string(i), names_));
    }
    series_.push_back(std::move(series));
  }

  void add_keyed_objects(const JsonValue& object, const std::string& path) {
    std::vector<Record> series;
    for (const auto& [step, value] : members_by_step(object)) {
      if (!value->IsObject()) continue;
      builder_.add(names_.id("position"), step);
      add_members(*value, path, names_, builder_);
      keep(series);
    }
    series_.push_back(std::move(series));
  }

  // Megatron gives `start_step` and `step_interval` beside the values, and a quoted "nan" for a
  // step that it did not log.
  void add_column(const JsonValue& values, const std::string& path, Columns& columns,
                  const JsonValue* parent) {
    const auto start = parent != nullptr ? number_at(*parent, "start_step") : std::nullopt;
    const double interval = start ? number_at(*parent, "step_interval").value_or(1) : 1;
    std::vector<double> steps;
    Column column{column_name(path)};
    const auto add = [&](double step, const JsonValue& value) {
      steps.push_back(std::isnan(step) ? 0 : step);
      column.cells.push_back(start && text_of(value) == "nan" ? "" : text_of(value));
    };
    if (values.IsObject()) {
      for (const auto& [step, value] : members_by_step(values)) add(step, *value);
    } else {
      for (const JsonValue& value : values.GetArray()) {
        add(start.value_or(0) + interval * static_cast<double>(steps.size()), value);
      }
    }
    columns[std::move(steps)].push_back(std::move(column));
  }

  void add_rows(const JsonValue& rows, const std::string& path, Columns& columns,
                const JsonValue* parent) {
    const std::vector<std::string> header = header_of(rows, parent);
    const bool unnamed = std::ranges::any_of(
        header, [](const std::string& name) { return name.starts_with("column "); });
    if (unnamed && names_[column_name(path)].meaning.measures()) {
      add_nested_lists(rows, path, columns);
      return;
    }
    std::vector<NameId> ids;
    ids.reserve(header.size());
    for (const std::string& name : header)
      ids.push_back(column_name(join_path(path, name, names_)));
    std::vector<Record> series;
    for (const JsonValue& row : rows.GetArray()) {
      if (!row.IsArray() || row.Size() != ids.size()) continue;
      for (rapidjson::SizeType i = 0; i < row.Size(); ++i)
        builder_.add_cell(ids[i], text_of(row[i]));
      keep(series);
    }
    series_.push_back(std::move(series));
  }

  static std::vector<std::string> header_of(const JsonValue& rows, const JsonValue* parent) {
    const JsonValue* given = parent != nullptr ? member_of(*parent, "columns") : nullptr;
    if (given != nullptr && given->IsArray()) {
      std::vector<std::string> header;
      for (const JsonValue& name : given->GetArray()) header.emplace_back(text_of(name));
      return header;
    }
    // So wide a row is a list of values, and one name is enough to say so.
    if (rows[0].Empty() || rows[0].Size() > most_containers) return {"column 1"};
    std::vector<std::vector<double>> first;
    for (const JsonValue& row : rows.GetArray()) {
      if (first.size() == rows_that_name_columns) break;
      if (!row.IsArray() || row.Size() != rows[0].Size()) continue;
      auto& numbers = first.emplace_back();
      for (const JsonValue& cell : row.GetArray()) {
        numbers.push_back(cell_number(text_of(cell)).value_or(-1));
      }
    }
    return positional_names(first);
  }

  // One list of losses for each epoch.
  void add_nested_lists(const JsonValue& lists, const std::string& path, Columns& columns) {
    std::vector<double> steps;
    Column column{column_name(path)};
    for (const JsonValue& list : lists.GetArray()) {
      if (!list.IsArray()) continue;
      for (const JsonValue& value : list.GetArray()) {
        steps.push_back(static_cast<double>(steps.size()));
        column.cells.push_back(text_of(value));
      }
    }
    columns[std::move(steps)].push_back(std::move(column));
  }

  void add_columns(const Columns& columns) {
    for (const auto& [steps, table] : columns) {
      std::vector<Record> series;
      for (std::size_t row = 0; row < steps.size(); ++row) {
        for (const Column& column : table) builder_.add_cell(column.name, column.cells[row]);
        if (!builder_.so_far().fields.empty() || !builder_.so_far().texts.empty()) {
          builder_.add(names_.id("position"), steps[row]);
        }
        keep(series);
      }
      series_.push_back(std::move(series));
    }
  }

  Names& names_;
  RecordBuilder builder_;
  std::vector<std::vector<Record>> series_;
};

[[noreturn]] void fail_in_json(std::string_view text, std::size_t at, std::string_view why) {
  const auto line = 1 + std::ranges::count(text.substr(0, at), '\n');
  const std::string_view rest = text.substr(std::min(at, text.size()), 30);
  throw InputError(fmt::format("line {} is not valid JSON at {}: {}", line,
                               shown(rest.substr(0, rest.find_first_of("\r\n"))), why));
}

std::vector<std::vector<Record>> read_series(Input& input, Context& context) {
  if (input.fill(limits::json_bytes + 1)) {
    throw InputError(
        fmt::format("it is larger than the limit of {} MiB for one JSON document; "
                    "JSON Lines have no limit",
                    limits::json_bytes / limits::mebibyte));
  }
  const std::string_view text = input.pending();
  JsonText json = tidy_json(text);
  if (json.end < text.size()) fail_in_json(text, json.end, "Text stands outside the document.");
  if (json.cut_off) context.notes.warn_cut_off();
  rapidjson::Document values;
  parse_tidy_json(json.array, values);
  if (values.HasParseError()) {
    // Parsing in place has spoilt the first copy.
    fail_in_json(tidy_json(text).array, values.GetErrorOffset(),
                 rapidjson::GetParseError_En(values.GetParseError()));
  }
  return SeriesFinder(context).find(values.Size() == 1 ? values[0] : values);
}

std::optional<double> best_step(const Record& record, const Names& names) {
  const auto fit = [&](const Field& field) { return names[field.name].meaning.step; };
  const auto best = std::ranges::max_element(record.fields, {}, fit);
  if (fit(*best) <= StepFit::epoch) return std::nullopt;
  return best->value;
}

// The series are interleaved by step, so that values of one step meet. Each keeps its own order.
class JsonDocumentSource final : public Source {
 public:
  JsonDocumentSource(Input& input, Context& context) : series_(read_series(input, context)) {
    for (std::vector<Record>& series : series_) {
      double reached = std::numeric_limits<double>::lowest();
      for (std::size_t i = 0; i < series.size(); ++i) {
        const auto step = best_step(series[i], context.names);
        reached = std::max(reached, step.value_or(static_cast<double>(i)));
        order_.emplace_back(reached, &series[i]);
      }
    }
    std::ranges::stable_sort(order_, {}, &std::pair<double, Record*>::first);
  }

  bool next(Record& record) override {
    if (next_ == order_.size()) return false;
    record = std::move(*order_[next_++].second);
    return true;
  }

  bool ended() const override { return true; }

 private:
  std::vector<std::vector<Record>> series_;
  std::vector<std::pair<double, Record*>> order_;
  std::size_t next_ = 0;
};

}  // namespace

std::unique_ptr<Source> read_json_lines(std::unique_ptr<Input> input, Context& context) {
  return std::make_unique<JsonLinesSource>(std::move(input), context);
}

std::unique_ptr<Source> read_json_document(std::unique_ptr<Input> input, Context& context) {
  if (context.follow != Follow::no) {
    context.notes.warn("follow", "a JSON document cannot be followed, so it was read once");
  }
  return std::make_unique<JsonDocumentSource>(*input, context);
}

}  // namespace spikeguard::logs
