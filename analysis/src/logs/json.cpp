#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <deque>
#include <limits>
#include <map>
#include <span>

#include <rapidjson/document.h>
#include <rapidjson/error/en.h>

#include "logs/formats.hpp"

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
    Names& names = context_.names;
    for (std::string_view line; lines_.next(line);) {
      JsonText json = tidy_json(line);
      rapidjson::MemoryPoolAllocator<> allocator(pool_.data(), pool_.size());
      rapidjson::Document values(&allocator);
      parse_tidy_json(json.array, values);
      const bool whole = !values.HasParseError() && !json.cut_off && json.end == line.size();
      if (whole && values.Empty()) continue;  // a comment
      if (whole && values.Size() == 1 && values[0].IsObject()) {
        add_members(values[0], "", names, builder_);
        // The names in a line tell its kind.
        std::string kind;
        for (auto field : builder_.so_far().fields) kind += names[field.name].text + ' ';
        builder_.add_text(names.id(kind_of_line), trimmed(kind));
        if (builder_.finish(record, lines_.number())) return true;
      } else if (lines_.open_ended()) {
        context_.notes.warn_cut_off();
      } else {
        context_.notes.warn("left out lines that are not one JSON object, such as line {}: {}",
                            lines_.number(), shown(line));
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

const JsonValue no_value;

const JsonValue& member_of(const JsonValue& object, const char* key) {
  return object.IsObject() && object.HasMember(key) ? object[key] : no_value;
}

bool keyed_by_step(const JsonValue& object) {
  const auto is_step = [](const auto& member) { return is_whole_number(text_of(member.name)); };
  return !object.ObjectEmpty() && std::all_of(object.MemberBegin(), object.MemberEnd(), is_step);
}

// The elements of a list, or of an object keyed by step, each with its place. An object has no
// order of its own: with sorted keys, step 10 stands before step 2.
auto by_place(const JsonValue& series) {
  std::vector<std::pair<double, const JsonValue*>> elements;
  if (series.IsArray()) {
    for (const JsonValue& value : series.GetArray()) elements.emplace_back(elements.size(), &value);
    return elements;
  }
  for (const auto& member : series.GetObject()) {
    elements.emplace_back(cell_number(text_of(member.name)).value_or(0), &member.value);
  }
  std::ranges::stable_sort(elements, {}, [](const auto& element) { return element.first; });
  return elements;
}

// Finds the series in a document, wherever they are nested: lists of objects, of rows or of
// numbers, and objects keyed by step. They are interleaved by step, so that values of one step
// meet, but each keeps its own order.
class JsonDocumentSource final : public Source {
 public:
  JsonDocumentSource(const JsonValue& root, Context& context)
      : names_(context.names), builder_(context) {
    Columns columns;
    visit(root, "", columns, no_value);
    add_columns(columns);
    if (records_.empty() && root.IsObject()) {
      add_members(root, "", names_, builder_);
      if (builder_.so_far().count(names_, &Meaning::whole_loss) == 0) {
        fail("it is not a training log: it holds settings or a summary, and no series of values");
      }
      Series only;
      keep(only);
    }
    std::ranges::stable_sort(records_, {}, &std::pair<double, Record>::first);
  }

  bool next(Record& record) override {
    if (next_ == records_.size()) return false;
    record = std::move(records_[next_++].second);
    return true;
  }

  bool ended() const override { return true; }

 private:
  struct Series {
    double length = 0;
    double reached = std::numeric_limits<double>::lowest();
  };
  using Column = std::pair<NameId, std::vector<std::string_view>>;
  // The columns of one object, by their steps. Those with the same steps make one table.
  using Columns = std::map<std::vector<double>, std::vector<Column>>;

  void keep(Series& series) {
    Record record;
    if (!builder_.finish(record, 0)) return;
    const double step = record.find(record.step_name(names_)).value_or(series.length++);
    series.reached = std::max(series.reached, step);
    records_.emplace_back(series.reached, std::move(record));
  }

  NameId column_name(const std::string& path) {
    const NameId leaf = names_.id(leaf_of(path));
    return names_[leaf].meaning.places() ? leaf : names_.id(path.empty() ? "value" : path);
  }

  void visit(const JsonValue& value, const std::string& path, Columns& columns,
             const JsonValue& parent) {
    if (value.IsObject() && !keyed_by_step(value)) return visit_object(value, path);
    if (value.IsArray() && value.Empty()) return;
    const JsonValue& first = value.IsArray() ? value[0] : value.MemberBegin()->value;
    if (first.IsObject()) return add_objects(value, path);
    if (first.IsArray() && value.IsArray() && add_rows(value, path, parent)) return;
    add_column(value, path, columns, parent);
  }

  void visit_object(const JsonValue& object, const std::string& path) {
    Columns columns;
    for (const auto& member : object.GetObject()) {
      if (!member.value.IsObject() && !member.value.IsArray()) continue;
      const std::string_view key = text_of(member.name);
      const bool described =
          object.MemberCount() <= most_containers && (key == "values" || key == "data");
      visit(member.value, join_path(path, key, names_), columns, described ? object : no_value);
    }
    add_columns(columns);
  }

  void add_objects(const JsonValue& list, const std::string& path) {
    Series series;
    for (const auto& [place, object] : by_place(list)) {
      if (!object->IsObject()) continue;
      if (list.IsObject()) builder_.add(names_.id("position"), place);
      add_members(*object, path, names_, builder_);
      keep(series);
      if (list.IsObject() || list.Size() > most_containers) continue;
      const std::string_view name = text_of(member_of(*object, "name"));
      visit_object(*object, join_path(path, name.empty() ? fmt::to_string(place) : name, names_));
    }
  }

  // Megatron gives `start_step` and `step_interval` beside the values, and a quoted "nan" for a
  // step that it did not log.
  void add_column(const JsonValue& values, const std::string& path, Columns& columns,
                  const JsonValue& parent) {
    const auto start = cell_number(text_of(member_of(parent, "start_step")));
    const double interval = cell_number(text_of(member_of(parent, "step_interval"))).value_or(1);
    std::vector<double> steps;
    std::vector<std::string_view> cells;
    for (const auto& [place, value] : by_place(values)) {
      // The losses of each epoch may have a list of their own.
      const bool nested = value->IsArray() && values.IsArray();
      for (const JsonValue& cell :
           nested ? std::span(value->Begin(), value->End()) : std::span(value, 1)) {
        const double counted = start.value_or(0) + interval * static_cast<double>(steps.size());
        steps.push_back(values.IsObject() ? place : std::isnan(counted) ? 0 : counted);
        cells.push_back(start && text_of(cell) == "nan" ? "" : text_of(cell));
      }
    }
    columns[std::move(steps)].emplace_back(column_name(path), std::move(cells));
  }

  // False if the lists are no rows of a table, but parts of one column.
  bool add_rows(const JsonValue& rows, const std::string& path, const JsonValue& parent) {
    std::vector<NameId> ids;
    for (const std::string& name : header_of(rows, parent)) {
      if (name.starts_with("column ") && names_[column_name(path)].meaning.measures()) return false;
      ids.push_back(column_name(join_path(path, name, names_)));
    }
    Series series;
    for (const JsonValue& row : rows.GetArray()) {
      if (!row.IsArray() || row.Size() != ids.size()) continue;
      for (rapidjson::SizeType i = 0; i < row.Size(); ++i)
        builder_.add_cell(ids[i], text_of(row[i]));
      keep(series);
    }
    return true;
  }

  static std::vector<std::string> header_of(const JsonValue& rows, const JsonValue& parent) {
    if (const JsonValue& given = member_of(parent, "columns"); given.IsArray()) {
      std::vector<std::string> header;
      for (const JsonValue& name : given.GetArray()) header.emplace_back(text_of(name));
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

  void add_columns(const Columns& columns) {
    for (const auto& [steps, table] : columns) {
      Series series;
      for (std::size_t row = 0; row < steps.size(); ++row) {
        for (const auto& [name, cells] : table) builder_.add_cell(name, cells[row]);
        if (builder_.so_far().fields.empty() && builder_.so_far().texts.empty()) continue;
        builder_.add(names_.id("position"), steps[row]);
        keep(series);
      }
    }
  }

  Names& names_;
  RecordBuilder builder_;
  std::deque<std::pair<double, Record>> records_;
  std::size_t next_ = 0;
};

[[noreturn]] void fail_in_json(std::string_view text, std::size_t at, std::string_view why) {
  const auto line = 1 + std::ranges::count(text.substr(0, at), '\n');
  const std::string_view rest = text.substr(std::min(at, text.size()), 30);
  fail("line {} is not valid JSON at {}: {}", line,
       shown(rest.substr(0, rest.find_first_of("\r\n"))), why);
}

}  // namespace

std::unique_ptr<Source> read_json_lines(std::unique_ptr<Input> input, Context& context) {
  return std::make_unique<JsonLinesSource>(std::move(input), context);
}

std::unique_ptr<Source> read_json_document(std::unique_ptr<Input> input, Context& context) {
  if (context.follow != Follow::no) {
    context.notes.warn("a JSON document cannot be followed, so it was read once");
  }
  if (input->fill(limits::json_bytes + 1)) {
    fail("it is larger than the limit of {} MiB for one JSON document; JSON Lines have no limit",
         limits::json_bytes / limits::mebibyte);
  }
  const std::string_view text = input->pending();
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
  return std::make_unique<JsonDocumentSource>(values.Size() == 1 ? values[0] : values, context);
}

}  // namespace spikeguard::logs
