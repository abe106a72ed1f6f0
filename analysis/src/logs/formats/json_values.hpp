#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <rapidjson/document.h>

#include "logs/record.hpp"

namespace spikeguard::logs {

using JsonValue = rapidjson::Value;

/// Parses what `tidy_json` gave, in place. Numbers are kept as strings, so that one rule reads
/// them whether they were quoted or not.
void parse_tidy_json(std::string& text, rapidjson::Document& document);

/// Empty for anything but a string or a number.
std::string_view text_of(const JsonValue& value);

/// "path/key". The key is left out if it only says "value".
std::string join_path(std::string_view path, std::string_view key, Names& names);

/// Adds an object's values to a record, those of inner objects under their paths. Its step keeps
/// its bare name, so that steps compare across the lists of one document.
void add_members(const JsonValue& object, const std::string& path, Names& names,
                 RecordBuilder& builder);

}  // namespace spikeguard::logs
