// An excluded-batches file as JSON, as a table and in sentences.

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

// A rank, or a whole host, that spoilt several batches.
struct Culprit {
  // Empty for a host on which several ranks were at fault.
  std::optional<int> rank;
  std::string host;
  std::size_t batches = 0;
};

struct Recurrence {
  // The batches that one rank alone spoilt, in a job of several.
  std::size_t single_rank_batches = 0;
  // Those with more than one of them, most first.
  std::vector<Culprit> culprits;
};

// Superseded lines count too: a rollback undoes the damage, not the fault.
Recurrence find_recurrence(const Exclusions& exclusions) {
  using Batches = std::set<std::int64_t>;
  Batches all;
  std::map<std::string, std::map<int, Batches>> by_host;
  for (const ExclusionLine& line : exclusions.lines()) {
    const Event* event = event_of(line);
    const auto* skip = std::get_if<SkipLine>(&line);
    if (event == nullptr || event->ranks.size() != 1) continue;
    const auto* found = std::get_if<RecoveryLine>(&line);
    if (found != nullptr && (found->cause != Cause::hardware || found->rank_count == 1)) continue;
    // In a job of one rank, that rank is no clue.
    if (skip != nullptr ? skip->rank_count == 1 : event->host.empty()) continue;
    all.insert(event->batch);
    by_host[event->host][event->ranks.front()].insert(event->batch);
  }

  Recurrence found{.single_rank_batches = all.size()};
  for (const auto& [host, ranks] : by_host) {
    Batches of_host;
    for (const auto& [rank, batches] : ranks) {
      of_host.insert(batches.begin(), batches.end());
      found.culprits.push_back({rank, host, batches.size()});
    }
    if (ranks.size() > 1 && !host.empty()) found.culprits.push_back({{}, host, of_host.size()});
  }
  std::erase_if(found.culprits, [](const Culprit& culprit) { return culprit.batches < 2; });
  std::ranges::stable_sort(found.culprits, std::greater{}, &Culprit::batches);
  return found;
}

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

constexpr std::size_t most_named_ranges = 12;

// "3-5, 12". A long list is cut off.
std::string name_ranges(const std::vector<BatchRange>& ranges, std::string_view between = ", ") {
  std::string text;
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    if (i == most_named_ranges) return text + " and more";
    if (i > 0) text += between;
    text += name_range(ranges[i]);
  }
  return text;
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
  Json recurring = Json::array();
  for (const Culprit& culprit : find_recurrence(exclusions).culprits) {
    recurring.push_back({{"rank", culprit.rank ? Json(*culprit.rank) : Json()},
                         {"host", culprit.host},
                         {"batches", culprit.batches}});
  }
  return {{"version", output_version},         {"batches", batches_json(exclusions.ranges())},
          {"data_order", std::move(order)},    {"lines", std::move(lines)},
          {"recurring", std::move(recurring)}, {"samples", exclusions.dropped_indices()}};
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

std::vector<std::string> recurrence_sentences(const Exclusions& exclusions) {
  constexpr std::size_t most_named = 5;
  const Recurrence found = find_recurrence(exclusions);
  std::vector<std::string> sentences;
  for (const Culprit& culprit : found.culprits) {
    if (sentences.size() == most_named) break;
    std::string who = culprit.rank ? fmt::format("Rank {}", *culprit.rank) : "Ranks";
    if (!culprit.host.empty()) who += " on host " + printable(culprit.host);
    sentences.push_back(fmt::format("{} spoilt {} of the {} batches where one rank was at fault.",
                                    who, culprit.batches, found.single_rank_batches));
  }
  return sentences;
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
  BatchSet indices;
  for (const std::int64_t index : exclusions.dropped_indices()) indices.insert({index, index});
  if (indices.empty()) return text;
  return text + fmt::format(" In the dataset they are {}.", name_ranges(indices.ranges()));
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
                     included ? "exclude" : "include", shell_word(path.string()),
                     name_ranges(done.changed, " "));
}

}  // namespace spikeguard::analysis
