#include "support/json_flaw.hpp"

#include <cstddef>
#include <set>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

// Copying and printing a parsed value recurse.
constexpr std::size_t max_json_depth = 32;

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

}  // namespace

std::optional<JsonFlaw> find_json_flaw(std::string_view text) {
  // The parser would take a NUL for the end of the text.
  if (text.find('\0') != std::string_view::npos) {
    return JsonFlaw{"holds NUL bytes, so it is damaged or was not saved as UTF-8"};
  }
  FlawFinder finder(text);
  Json::sax_parse(text, &finder);
  return finder.flaw();
}

}  // namespace spikeguard
