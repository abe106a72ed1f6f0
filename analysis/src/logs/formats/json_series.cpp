#include "logs/formats/json_series.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "logs/strings.hpp"

namespace spikeguard::logs {
namespace {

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
  /// The columns of one object, by their steps. Those with the same steps make one table.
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

}  // namespace

std::vector<std::vector<Record>> find_series(const JsonValue& root, Context& context) {
  return SeriesFinder(context).find(root);
}

}  // namespace spikeguard::logs
