#include <array>
#include <cstddef>
#include <utility>

#include <fmt/format.h>

#include "logs/formats/formats.hpp"
#include "logs/formats/json_text.hpp"
#include "logs/formats/json_values.hpp"
#include "logs/lines.hpp"
#include "logs/strings.hpp"

namespace spikeguard::logs {
namespace {

class JsonLinesSource final : public Source {
 public:
  JsonLinesSource(std::unique_ptr<Input> input, Context& context)
      : context_(context), lines_(std::move(input), context.notes), builder_(context) {}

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

  bool ended() const override { return lines_.ended(); }

 private:
  Context& context_;
  Lines lines_;
  RecordBuilder builder_;
  // Spares an ordinary line any allocation for its values.
  alignas(std::max_align_t) std::array<char, 1 << 14> pool_{};
};

}  // namespace

std::unique_ptr<Source> read_json_lines(std::unique_ptr<Input> input, Context& context) {
  return std::make_unique<JsonLinesSource>(std::move(input), context);
}

}  // namespace spikeguard::logs
