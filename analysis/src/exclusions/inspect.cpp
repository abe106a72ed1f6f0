// An excluded-batches file as JSON, as a table and in sentences.

#include <algorithm>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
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

std::string rollback_detail(const RollbackLine& line) {
  const Rollback& rollback = line.rollback;
  std::string text = fmt::format("attempt {}: from batch {} back to batch {}", rollback.attempt,
                                 line.event.batch, rollback.to_batch);
  if (rollback.lr_batches > 0) {
    text += fmt::format(", learning rate times {:g} for {}", rollback.lr_scale,
                        counted(rollback.lr_batches, "batch", "batches"));
  }
  return text;
}

std::vector<std::string> recovery_details(const RecoveryLine& line) {
  using enum RecoveryLine::Kind;
  std::vector<std::string> details;
  if (line.kind == samples) details.push_back(name_samples(line, line.samples.size()));
  if (line.kind == go_back) {
    details.push_back(fmt::format("attempt {}: from batch {} back to batch {}", line.attempt,
                                  line.event.batch, line.batch) +
                      (line.in_place ? ", in place" : ""));
  }
  if (!line.note.empty()) details.push_back(line.note);
  if (line.kind == go_back || line.kind == cap) {
    details.push_back(line.cap ? fmt::format("learning rate capped at {:.3g}", *line.cap)
                               : "learning rate not capped");
  }
  if (line.kind == reached) details.emplace_back("the run came this far with no other decision");
  if (!line.layer.empty()) details.push_back("moved first: " + line.layer);
  return details;
}

std::vector<std::string> line_details(const ExclusionLine& line) {
  std::vector<std::string> details;
  if (const auto* recovery = std::get_if<RecoveryLine>(&line))
    details = recovery_details(*recovery);
  if (const auto* rollback = std::get_if<RollbackLine>(&line)) {
    details.push_back(rollback_detail(*rollback));
  }
  const Event* event = event_of(line);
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

// What is left of a line that is partly taken back; nothing for any other.
std::vector<BatchRange> rest_of_line(const Exclusions& exclusions, std::size_t line) {
  std::vector<BatchRange> rest = exclusions.ranges_of(line);
  std::erase(rest, range_of(exclusions.lines()[line]));
  return rest;
}

std::optional<std::string> fate_detail(const Exclusions& exclusions, std::size_t line) {
  if (exclusions.is_taken_back(line)) return "taken back by a later include";
  if (exclusions.is_superseded(line)) {
    const bool is_of_recovery = std::holds_alternative<RecoveryLine>(exclusions.lines()[line]);
    return is_of_recovery ? "superseded by a later line" : "superseded by a later rollback";
  }
  const std::vector<BatchRange> rest = rest_of_line(exclusions, line);
  if (rest.empty()) return std::nullopt;
  return "partly taken back; it still excludes " + name_ranges(rest);
}

Cells line_cells(const ExclusionLine& line) {
  const auto* skip = std::get_if<SkipLine>(&line);
  const Event* event = event_of(line);
  const char* by_hand = std::holds_alternative<IncludeLine>(line) ? "include" : "exclude";
  Cells cells = {name_range(range_of(line)), "",
                 event != nullptr ? std::string(to_string(event->action)) : by_hand,
                 exclusion_reason(line)};
  if (std::holds_alternative<RecoveryLine>(line)) {
    const Json json = line_to_json(line);
    cells[0] = dump_json(json["batch"]);
    cells[2] = json["type"] == "samples" ? "drop" : json["type"];
  }
  if (event == nullptr) return cells;
  if (skip != nullptr) cells[1] = fmt::format("{}:{}", skip->epoch, skip->batch_in_epoch);
  cells.insert(cells.end(), {short_number(event->value), number_or_dash(event->expected),
                             number_or_dash(event->limit), rank_list(*event), event->host});
  return cells;
}

}  // namespace

ExclusionRecord read_record(const std::filesystem::path& path, const Notify& warn) {
  ExclusionRecord record = read_exclusions(exclusion_path(path));
  for (const std::string& warning : record.warnings) warn(warning);
  return record;
}

const Event* event_of(const ExclusionLine& line) {
  const Event* event = nullptr;
  if (const auto* skip = std::get_if<SkipLine>(&line)) event = &skip->event;
  if (const auto* rollback = std::get_if<RollbackLine>(&line)) event = &rollback->event;
  if (const auto* recovery = std::get_if<RecoveryLine>(&line)) event = &recovery->event;
  return event != nullptr && !event->signal.empty() ? event : nullptr;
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
    for (const BatchRange range : rest_of_line(exclusions, i)) {
      lines.back()["remaining"].push_back(Json::array({range.first, range.last}));
    }
  }
  return {{"version", output_version},
          {"batches", batches_json(exclusions.ranges())},
          {"data_order", std::move(order)},
          {"lines", std::move(lines)},
          {"recurring", recurrence_json(exclusions)},
          {"samples", exclusions.dropped_indices()}};
}

std::string exclusion_reason(const ExclusionLine& line) {
  if (const auto* recovery = std::get_if<RecoveryLine>(&line)) {
    if (recovery->cause) return std::string(to_string(*recovery->cause));
    return recovery->samples.empty() ? "" : counted(recovery->samples.size(), "sample");
  }
  if (const Event* event = event_of(line)) {
    return fmt::format("{} {}", event->signal, to_string(event->kind));
  }
  std::string note;
  if (const auto* exclude = std::get_if<ExcludeLine>(&line)) note = exclude->note;
  if (const auto* include = std::get_if<IncludeLine>(&line)) note = include->note;
  return note.empty() ? "by hand" : note;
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
    if (auto fate = fate_detail(exclusions, i)) details.push_back(std::move(*fate));
    for (std::string& detail : details) table.rows.push_back({"", "", std::move(detail)});
  }
  return table;
}

std::string exclusion_summary(const Exclusions& exclusions) {
  const std::vector<BatchRange> ranges = exclusions.ranges();
  std::string text = ranges.empty()
                         ? "No batch is excluded."
                         : fmt::format("{} excluded: {}.",
                                       counted(count_batches(ranges), "batch is", "batches are"),
                                       name_ranges(ranges));
  const auto thinned = exclusions.recoveries(RecoveryLine::Kind::samples);
  if (thinned.empty()) return text;
  text += fmt::format(" Broken samples are dropped from {}.",
                      counted(thinned.size(), "batch", "batches"));
  const std::vector<BatchRange> indices = dropped_ranges(exclusions);
  if (indices.empty()) return text;
  return text + fmt::format(" In the dataset they are {}.", name_ranges(indices));
}

std::string inclusion_sentence(const ExtendedRecord& done) {
  const std::string file = printable(done.file.string());
  if (done.changed.empty()) {
    return fmt::format("None of these batches is excluded, so nothing was added to {}.", file);
  }
  return fmt::format("Took back the exclusion of {} in {}.",
                     counted(count_batches(done.changed), "batch", "batches"), file);
}

std::optional<std::string> setback_note(const std::filesystem::path& path,
                                        const ExtendedRecord& done) {
  if (!done.setback) return std::nullopt;
  const auto& [newest, start, start_before, start_if_reversed] = *done.setback;
  std::string where = fmt::format(
      "The newest checkpoint, at batch {}, does not fit the exclusions, so the run will {}.",
      newest,
      start ? fmt::format("resume from the checkpoint at batch {}", *start)
            : "start from the beginning");
  if (start == start_before) return where;
  if (start_if_reversed != start_before || done.changed.size() > most_named_ranges) {
    return fmt::format("{} To undo this before then, delete the last {} of {}.", where,
                       done.lines_added == 1 ? "line" : counted(done.lines_added, "line"),
                       printable(done.file.string()));
  }
  const bool included = std::holds_alternative<IncludeLine>(done.exclusions.lines().back());
  return fmt::format("{} To undo this before then, run: spikeguard {} {} {}", where,
                     included ? "exclude" : "include", shell_path(path),
                     name_ranges(done.changed, " "));
}

}  // namespace spikeguard::analysis
