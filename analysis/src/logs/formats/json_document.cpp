#include <algorithm>
#include <limits>
#include <utility>

#include <fmt/format.h>
#include <rapidjson/error/en.h>

#include "logs/formats/formats.hpp"
#include "logs/formats/json_series.hpp"
#include "logs/formats/json_text.hpp"
#include "logs/limits.hpp"
#include "logs/strings.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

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
  return find_series(values.Size() == 1 ? values[0] : values, context);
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

std::unique_ptr<Source> read_json_document(std::unique_ptr<Input> input, Context& context) {
  if (context.follow != Follow::no) {
    context.notes.warn("follow", "a JSON document cannot be followed, so it was read once");
  }
  return std::make_unique<JsonDocumentSource>(*input, context);
}

}  // namespace spikeguard::logs
