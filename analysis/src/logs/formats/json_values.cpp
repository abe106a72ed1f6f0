#include "logs/formats/json_values.hpp"

#include "logs/limits.hpp"
#include "logs/strings.hpp"

namespace spikeguard::logs {

void parse_tidy_json(std::string& text, rapidjson::Document& document) {
  document.ParseInsitu<rapidjson::kParseNumbersAsStringsFlag | rapidjson::kParseTrailingCommasFlag>(
      text.data());
}

std::string_view text_of(const JsonValue& value) {
  if (!value.IsString()) return {};
  return {value.GetString(), value.GetStringLength()};
}

std::string join_path(std::string_view path, std::string_view key, Names& names) {
  key = key.substr(0, limits::name_bytes);
  if (path.empty()) return std::string(key);
  if (names[names.id(key)].meaning.anonymous) return std::string(path);
  return std::string(path.substr(0, limits::name_bytes)).append("/").append(key);
}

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

}  // namespace spikeguard::logs
