#include "spikeguard/detail/json.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

// Copying and printing a parsed value recurse.
constexpr std::size_t max_json_depth = 32;

struct JsonFlaw {
  // Goes after the text's name, as in "is not valid JSON (...)".
  std::string message;
  bool ends_early = false;
};

// A pass of its own, since the parser's callback takes quadratic time on a list of objects.
class FlawFinder final : public Json::json_sax_t {
 public:
  explicit FlawFinder(std::string_view text) : text_(text) {}

  const std::optional<JsonFlaw>& flaw() const { return flaw_; }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }

  bool start_object(std::size_t) override { return enter(); }
  bool start_array(std::size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  // The parser would keep the last value, and drop the first in silence.
  bool key(string_t& name) override {
    return keys_by_depth_.back().insert(name).second ||
           stop({fmt::format("has the key \"{}\" twice", excerpt(name))});
  }

  bool parse_error(std::size_t byte, const std::string&, const Json::exception& error) override {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1);
    // A caller that splits a file into lines knows the real line.
    constexpr std::string_view first_line = "parse error at line 1, ";
    if (reason.starts_with(first_line) && text_.find('\n') == std::string_view::npos) {
      reason.remove_prefix(first_line.size());
    }
    return stop({fmt::format("is not valid JSON ({})", excerpt(reason, 160)), byte > text_.size()});
  }

 private:
  bool enter() {
    keys_by_depth_.emplace_back();
    return keys_by_depth_.size() <= max_json_depth ||
           stop({fmt::format("is nested more than {} deep", max_json_depth)});
  }
  bool leave() {
    keys_by_depth_.pop_back();
    return true;
  }
  bool stop(JsonFlaw flaw) {
    flaw_ = std::move(flaw);
    return false;
  }

  std::string_view text_;
  std::vector<std::set<std::string>> keys_by_depth_;
  std::optional<JsonFlaw> flaw_;
};

// The first reason not to parse `text`: bad syntax, a repeated key, or deep nesting.
std::optional<JsonFlaw> find_json_flaw(std::string_view text) {
  // The parser would take a NUL for the end of the text.
  if (text.find('\0') != std::string_view::npos) {
    return JsonFlaw{"holds NUL bytes, so it is damaged or was not saved as UTF-8"};
  }
  FlawFinder finder(text);
  Json::sax_parse(text, &finder);
  return finder.flaw();
}

std::optional<double> as_number(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (value == "inf") return std::numeric_limits<double>::infinity();
  if (value == "-inf") return -std::numeric_limits<double>::infinity();
  return std::nullopt;
}

}  // namespace

Json json_number(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

double number_from_json(const Json& value) {
  if (const auto number = as_number(value)) return *number;
  throw InputError(fmt::format("{} is not a number", excerpt(dump_json(value))));
}

std::string dump_json(const Json& value, int indent) {
  return printable_json(value.dump(indent, ' ', false, Json::error_handler_t::replace));
}

Json parse_json(std::string_view text, std::string_view what) {
  if (const auto flaw = find_json_flaw(text)) {
    throw InputError(fmt::format("{} {}", what, flaw->message));
  }
  return Json::parse(text);
}

bool is_unfinished_json(std::string_view text) {
  const auto flaw = find_json_flaw(text);
  return flaw && flaw->ends_early;
}

Fields::Fields(const Json& object, std::string prefix)
    : object_(&object), prefix_(std::move(prefix)) {
  if (!object.is_object()) {
    throw InputError(fmt::format("expected a JSON object, not {}", excerpt(dump_json(object))));
  }
}

bool Fields::has(std::string_view key) const {
  const auto found = object_->find(key);
  return found != object_->end() && !found->is_null();
}

const Json& Fields::at(std::string_view key) const {
  if (!has(key)) throw InputError(fmt::format("{}{} is missing", prefix_, printable(key)));
  return *object_->find(key);
}

const Json& Fields::array(std::string_view key) const {
  if (!at(key).is_array()) refuse(key, "a list");
  return at(key);
}

Fields Fields::object(std::string_view key) const {
  if (!at(key).is_object()) refuse(key, "an object");
  return Fields(at(key), fmt::format("{}{}.", prefix_, printable(key)));
}

double Fields::number(std::string_view key) const {
  if (const auto number = as_number(at(key))) return *number;
  refuse(key, "a number");
}

std::int64_t Fields::integer(std::string_view key) const {
  const Json& value = at(key);
  // Data frames write 17 as 17.0. From 2^53 on, a double may have been rounded.
  if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (std::abs(number) < 0x1p53 && number == std::trunc(number)) return std::llround(number);
  }
  if (!value.is_number_integer() ||
      (value.is_number_unsigned() && !std::in_range<std::int64_t>(value.get<std::uint64_t>()))) {
    refuse(key, "a whole number");
  }
  return value.get<std::int64_t>();
}

int Fields::small_integer(std::string_view key) const {
  const std::int64_t value = integer(key);
  if (!std::in_range<int>(value)) refuse(key, "a whole number of at most 2147483647");
  return static_cast<int>(value);
}

bool Fields::boolean(std::string_view key) const {
  if (!at(key).is_boolean()) refuse(key, "true or false");
  return at(key).get<bool>();
}

std::string Fields::text(std::string_view key) const {
  if (!at(key).is_string()) refuse(key, "text");
  return at(key).get<std::string>();
}

void Fields::read(std::string_view key, double& target) const {
  if (has(key)) target = number(key);
}

void Fields::read(std::string_view key, int& target) const {
  if (has(key)) target = small_integer(key);
}

void Fields::read(std::string_view key, std::int64_t& target) const {
  if (has(key)) target = integer(key);
}

void Fields::read(std::string_view key, bool& target) const {
  if (has(key)) target = boolean(key);
}

void Fields::read(std::string_view key, std::string& target) const {
  if (has(key)) target = text(key);
}

int Fields::version(int newest) const {
  const int found = small_integer("version");
  if (found > newest) {
    throw InputError(fmt::format(
        "it has format version {}, and this spikeguard reads up to {}; upgrade spikeguard", found,
        newest));
  }
  if (found < 1) refuse("version", "at least 1");
  return found;
}

void Fields::allow_only(std::initializer_list<std::string_view> keys) const {
  for (const auto& item : object_->items()) {
    if (std::ranges::find(keys, item.key()) != keys.end()) continue;
    throw InputError(fmt::format("{}{} is not an option; here there are {}", prefix_,
                                 excerpt(item.key()), fmt::join(keys, ", ")));
  }
}

void Fields::refuse(std::string_view key, std::string_view rule) const {
  throw InputError(fmt::format("{}{} is {}, but must be {}", prefix_, printable(key),
                               excerpt(dump_json(at(key))), rule));
}

}  // namespace spikeguard
