#include <algorithm>
#include <cmath>

#include "logs/formats.hpp"

namespace spikeguard::logs {
namespace {

struct OpenBracket {
  char closer;
  /// The size of the output after the last whole element.
  std::size_t whole_up_to;
};

// The index after the string, or past the text if it never ends.
std::size_t skip_json_string(std::string_view text, std::size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
  return at + 1;
}

// The index after a comment, or `at` if none begins there.
std::size_t skip_json_comment(std::string_view text, std::size_t at) {
  const std::string_view rest = text.substr(at);
  if (rest.starts_with("/*")) return std::min(text.find("*/", at + 2), text.size() - 2) + 2;
  if (!rest.starts_with("//") && !rest.starts_with("```") && !rest.starts_with('#')) return at;
  return std::min(text.find_first_of("\r\n", at), text.size());
}

// Where the JSON begins, past comments and the fence of a Markdown code block.
std::size_t json_start(std::string_view text) {
  for (std::size_t at = 0;;) {
    at = skip_while(text, at, is_blank);
    const std::size_t after = skip_json_comment(text, at);
    if (after == at) return at;
    at = after;
  }
}

// Copies a number or a bare word, and returns the index after it.
std::size_t copy_bare_value(std::string_view text, std::size_t at, std::string& out) {
  const std::size_t end = skip_while(text, at + 1, [](char c) {
    return is_letter(c) || is_digit(c) || c == '.' || c == '+' || c == '-';
  });
  const std::string_view word = text.substr(at, end - at);
  const auto number = is_letter(word.back()) ? cell_number(word) : std::nullopt;
  if (number && !std::isfinite(*number)) {
    out += std::isnan(*number) ? "\"NaN\"" : *number > 0 ? "\"inf\"" : "\"-inf\"";
  } else {
    out += word;
  }
  return end;
}

// An unfinished object in an array is dropped whole, since its step may be the missing part.
void close_after_cut(std::vector<OpenBracket>& open, std::string& out) {
  const auto array = std::find_if(open.rbegin(), open.rend(),
                                  [](const OpenBracket& bracket) { return bracket.closer == ']'; });
  if (array != open.rend()) open.erase(array.base(), open.end());
  out.resize(open.back().whole_up_to);
  for (; !open.empty(); open.pop_back()) out += open.back().closer;
}

}  // namespace

JsonText tidy_json(std::string_view text) {
  JsonText json{.array = "["};
  std::string& out = json.array;
  std::vector<OpenBracket> open;
  std::size_t at = 0;
  std::size_t values = 0;
  while (at < text.size()) {
    const char c = text[at];
    std::size_t end = at + 1;
    if ((c == ',' || c == '{' || c == '[') && ++values > limits::json_values) {
      fail(
          "it has more than the limit of {} values for one JSON document; JSON Lines have no limit",
          limits::json_values);
    }
    if (c == '{' || c == '[') {
      if (open.size() == limits::json_depth) {
        fail("its JSON is nested deeper than the limit of {} levels", open.size());
      }
      out += c;
      open.push_back({c == '{' ? '}' : ']', out.size()});
    } else if (is_blank(c)) {
      if (c == '\n') out += c;
    } else if (const std::size_t after = skip_json_comment(text, at); after > at) {
      end = after;
      out.append(std::ranges::count(text.substr(at, end - at), '\n'), '\n');
    } else if (open.empty()) {
      if (c != ',') break;
    } else if (c == '"') {
      end = skip_json_string(text, at);
      out += text.substr(at, end - at);
    } else if (c == '}' || c == ']') {
      out += c;
      open.pop_back();
      if (open.empty()) out += ',';
      if (!open.empty()) open.back().whole_up_to = out.size();
    } else if (c == ',' || c == ':') {
      if (c == ',') open.back().whole_up_to = out.size();
      out += c;
    } else {
      end = copy_bare_value(text, at, out);
      out += ' ';
    }
    at = end;
  }
  json.end = std::min(at, text.size());
  json.cut_off = !open.empty();
  if (json.cut_off) close_after_cut(open, out);
  out += ']';
  return json;
}

bool looks_like_json_document(std::string_view head) {
  head.remove_prefix(json_start(head));
  if (!head.starts_with('{') && !head.starts_with('[')) return false;
  // "{'loss': ..." and "[2024-05-01 ..." begin console lines.
  static const Regex member(R"(^["}])");
  static const Regex element(
      R"(^([][{"]|null|(?i:[-+]?([\d.]+(e[-+]?\d+)?|nan|inf(inity)?))\s*[],]))");
  const std::string_view first = head.substr(1 + json_start(head.substr(1)));
  // A console log may also begin with its settings as JSON.
  return (head[0] == '{' ? member : element).is_in(first) && tidy_json(head).end == head.size();
}

bool looks_like_json_lines(const std::vector<std::string>& lines) {
  static const Regex opens_document(R"(^\s*(\{\s*$|\[\{)|\[\s*$)");
  static const Regex object(R"(^\s*\{\s*".*\}\s*$)");
  if (lines.empty() || opens_document.is_in(lines[0])) return false;
  const auto objects = std::ranges::count_if(lines, [](auto& line) { return object.is_in(line); });
  return objects > 1 && 2 * objects >= std::ssize(lines);
}

}  // namespace spikeguard::logs
