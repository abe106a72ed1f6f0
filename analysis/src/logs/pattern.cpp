#include "logs/formats.hpp"

namespace spikeguard::logs {
namespace {

class PatternSource final : public LineSource {
 public:
  PatternSource(std::unique_ptr<Input> input, Context& context)
      : LineSource(std::move(input), context), regex_(context.options.pattern, RE2::Quiet) {
    if (!regex_.ok()) fail("--pattern is not a regular expression: {}", printable(regex_.error()));
    for (const auto& [group, name] : regex_.CapturingGroupNames()) {
      columns_.emplace_back(group, context.names.id(name));
    }
    if (columns_.empty()) fail(R"(--pattern needs a named group, as in 'cost=(?P<loss>\S+)')");
    groups_.resize(regex_.NumberOfCapturingGroups() + 1);
  }

  bool next(Record& record) override {
    for (std::string_view line; lines_.next(line);) {
      if (!regex_.Match({line.data(), line.size()}, 0, line.size(), RE2::UNANCHORED, groups_.data(),
                        static_cast<int>(groups_.size()))) {
        continue;
      }
      for (const auto& [group, name] : columns_) {
        const std::string_view text(groups_[group].data(), groups_[group].size());
        const bool ends_file =
            lines_.open_ended() && text.data() + text.size() == line.data() + line.size();
        builder_.add_cell(name, text, DecimalMark::point, ends_file);
      }
      builder_.finish(record, lines_.number());
      return true;
    }
    return false;
  }

 private:
  RE2 regex_;
  std::vector<std::pair<std::size_t, NameId>> columns_;
  std::vector<re2::StringPiece> groups_;
};

}  // namespace

std::unique_ptr<Source> read_pattern(std::unique_ptr<Input> input, Context& context) {
  return std::make_unique<PatternSource>(std::move(input), context);
}

}  // namespace spikeguard::logs
