#include "terminal/exclusion_table.hpp"

#include <cmath>

#include <fmt/format.h>

#include "analysis/known_faults.hpp"
#include "analysis/recurrence.hpp"
#include "spikeguard/detail/text.hpp"
#include "terminal/event_table.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {
namespace {

std::string rollback_detail(const RollbackLine& line) {
  const Rollback& rollback = line.rollback;
  std::string text = fmt::format("attempt {}: from batch {} back to the checkpoint at batch {}",
                                 rollback.attempt, line.event.batch, rollback.to_batch);
  if (rollback.lr_batches > 0) {
    text += fmt::format(", learning rate times {:g} for {}", rollback.lr_scale,
                        counted(rollback.lr_batches, "batch", "batches"));
  }
  return text;
}

std::vector<std::string> line_details(const ExclusionLine& line) {
  std::vector<std::string> details;
  if (const auto* rollback = std::get_if<RollbackLine>(&line)) {
    details.push_back(rollback_detail(*rollback));
  }
  const Event* event = analysis::event_of(line);
  if (event == nullptr) return details;
  if (!event->origin.empty()) details.push_back("origin: " + event->origin);
  if (event->micro_batch) details.push_back(fmt::format("micro-batch: {}", *event->micro_batch));
  if (!event->parameters.empty()) {
    const bool non_finite = event->kind == EventKind::non_finite;
    details.push_back((non_finite ? "first in: " : "largest gradients: ") + event->parameters);
  }
  if (event->transient) details.emplace_back("it did not come back when the batch was run again");
  return details;
}

Cells line_cells(const ExclusionLine& line) {
  const auto* skip = std::get_if<SkipLine>(&line);
  const Event* event = analysis::event_of(line);
  Cells cells = {analysis::name_range(range_of(line)), "",
                 event != nullptr ? std::string(to_string(event->action)) : "exclude",
                 exclusion_reason(line)};
  if (event == nullptr) return cells;
  if (skip != nullptr) cells[1] = fmt::format("{}:{}", skip->epoch, skip->batch_in_epoch);
  cells.insert(cells.end(), {short_number(event->value), number_or_dash(event->expected),
                             number_or_dash(event->limit), rank_list(*event), event->host});
  return cells;
}

}  // namespace

std::string exclusion_reason(const ExclusionLine& line) {
  if (const Event* event = analysis::event_of(line)) {
    return fmt::format("{} {}", event->signal, to_string(event->kind));
  }
  const auto* range = std::get_if<ExcludeLine>(&line);
  return range != nullptr && !range->note.empty() ? range->note : "by hand";
}

Table exclusion_table(const Exclusions& exclusions) {
  Table table{.columns = {{"batches", true},
                          {"epoch:place", true},
                          {"action"},
                          {"reason"},
                          {"value", true},
                          {"expected", true},
                          {"limit", true},
                          {"ranks"},
                          {"host"}}};
  for (std::size_t i = 0; i < exclusions.lines().size(); ++i) {
    const ExclusionLine& line = exclusions.lines()[i];
    table.rows.push_back(line_cells(line));
    std::vector<std::string> details = line_details(line);
    if (exclusions.is_superseded(i)) details.emplace_back("superseded by a later rollback");
    for (std::string& detail : details) table.rows.push_back({"", "", std::move(detail)});
  }
  return table;
}

std::vector<std::string> recurrence_sentences(const Exclusions& exclusions) {
  constexpr std::size_t most_named = 5;
  const analysis::Recurrence found = analysis::find_recurrence(exclusions);
  std::vector<std::string> sentences;
  for (const analysis::Suspect& suspect : found.suspects) {
    if (sentences.size() == most_named) break;
    std::string who = suspect.rank ? fmt::format("Rank {}", *suspect.rank) : "Ranks";
    if (!suspect.host.empty()) who += " on host " + printable(suspect.host);
    sentences.push_back(fmt::format("{} spoilt {} of the {} batches where one rank was at fault.",
                                    who, suspect.batches, found.single_rank_batches));
  }
  return sentences;
}

std::uint64_t count_batches(const std::vector<BatchRange>& ranges) {
  std::uint64_t count = 0;
  for (const BatchRange range : ranges) count += range.last - range.first + 1;
  return count;
}

std::string exclusion_summary(const Exclusions& exclusions) {
  constexpr std::size_t most_named = 12;
  const std::vector<BatchRange> ranges = exclusions.ranges();
  if (ranges.empty()) return "No batch is excluded.";
  std::string text = counted(count_batches(ranges), "batch is", "batches are") + " excluded: ";
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    if (i == most_named) return text + " and more.";
    text += (i > 0 ? ", " : "") + analysis::name_range(ranges[i]);
  }
  return text + ".";
}

}  // namespace spikeguard::cli
