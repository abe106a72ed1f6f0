#include <fmt/format.h>

#include "analysis/recurrence.hpp"
#include "analysis/results_json.hpp"
#include "commands/commands.hpp"
#include "commands/input_file.hpp"
#include "flags/exit_code.hpp"
#include "record/exclusion_file.hpp"
#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/text.hpp"
#include "terminal/exclusion_table.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {
namespace {

Json batches_json(const std::vector<BatchRange>& ranges) {
  constexpr std::uint64_t most_listed = 10'000'000;
  if (count_batches(ranges) > most_listed) {
    throw InputError(fmt::format("{} batches are excluded, and --json lists at most {}",
                                 with_commas(count_batches(ranges)), with_commas(most_listed)));
  }
  Json batches = Json::array();
  for (const BatchRange range : ranges) {
    for (std::int64_t batch = range.first; batch <= range.last; ++batch) batches.push_back(batch);
  }
  return batches;
}

Json record_json(const ExclusionRecord& record) {
  const Exclusions& exclusions = record.exclusions;
  Json order = Json::object();
  for (const auto& [key, member] : data_order_fields) {
    if (record.order.*member) order[key] = *(record.order.*member);
  }
  Json lines = Json::array();
  for (std::size_t i = 0; i < exclusions.lines().size(); ++i) {
    lines.push_back(line_to_json(exclusions.lines()[i]));
    lines.back()["superseded"] = exclusions.is_superseded(i);
  }
  Json recurring = Json::array();
  for (const analysis::Suspect& suspect : analysis::find_recurrence(exclusions).suspects) {
    recurring.push_back({{"rank", suspect.rank ? Json(*suspect.rank) : Json()},
                         {"host", suspect.host},
                         {"batches", suspect.batches}});
  }
  return {{"version", analysis::output_version},
          {"batches", batches_json(exclusions.ranges())},
          {"data_order", std::move(order)},
          {"lines", std::move(lines)},
          {"recurring", std::move(recurring)}};
}

void print_record(const std::filesystem::path& file, const ExclusionRecord& record) {
  std::string title = printable(file.string());
  for (const auto& [key, member] : data_order_fields) {
    if (record.order.*member) title += fmt::format(", {} {}", key, *(record.order.*member));
  }
  print(title + "\n\n");
  if (!record.exclusions.lines().empty()) print(exclusion_table(record.exclusions).text() + '\n');
  print(exclusion_summary(record.exclusions) + '\n');
  for (const std::string& sentence : recurrence_sentences(record.exclusions)) {
    print(sentence + '\n');
  }
}

}  // namespace

int InspectCommand::run() const {
  const std::filesystem::path file = exclusion_path(path);
  const ExclusionRecord record = read_with_notes(file);
  if (json) {
    print(dump_json(record_json(record)) + '\n');
  } else {
    print_record(file, record);
  }
  return exit_done;
}

}  // namespace spikeguard::cli
