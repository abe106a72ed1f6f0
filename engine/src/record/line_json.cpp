#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"

// The lines of an excluded-batches file, as JSON.
namespace spikeguard {
namespace {

constexpr std::array event_number_fields{std::pair{"value", &Event::value},
                                         std::pair{"expected", &Event::expected},
                                         std::pair{"limit", &Event::limit}};
constexpr std::array event_text_fields{
    std::pair{"host", &Event::host}, std::pair{"parameters", &Event::parameters},
    std::pair{"origin", &Event::origin}, std::pair{"remedy", &Event::remedy}};

// `usual` is the action that the type of the line implies.
void put_event_fields(Json& json, const Event& event, Action usual) {
  json["batch"] = event.batch;
  // A skip that a person wrote has no signal, and must not gain a reason on its way through here.
  if (!event.signal.empty() || event.kind != Event().kind) json["reason"] = to_string(event.kind);
  if (!event.signal.empty()) json["signal"] = event.signal;
  if (event.action != usual) json["action"] = to_string(event.action);
  if (event.since_batch != event.batch) json["since_batch"] = event.since_batch;
  for (const auto& [key, member] : event_number_fields) {
    if (event.*member != 0 || std::signbit(event.*member)) json[key] = json_number(event.*member);
  }
  if (!event.ranks.empty()) json["ranks"] = event.ranks;
  if (event.micro_batch) json["micro_batch"] = *event.micro_batch;
  if (event.transient) json["transient"] = true;
  for (const auto& [key, member] : event_text_fields) {
    if (!(event.*member).empty()) json[key] = event.*member;
  }
}

bool is_rank_number(const Json& value) {
  const double rank = value.is_number() ? value.get<double>() : -1;
  return rank >= 0 && rank <= std::numeric_limits<int>::max() && rank == std::trunc(rank);
}

Event get_event_fields(const Fields& fields, std::int64_t batch, Action usual) {
  Event event{.action = usual, .batch = batch, .since_batch = batch};
  if (fields.has("reason")) event.kind = parse_event_kind(fields.text("reason"));
  if (fields.has("action")) event.action = parse_action(fields.text("action"));
  fields.read("signal", event.signal);
  fields.read("since_batch", event.since_batch);
  for (const auto& [key, member] : event_number_fields) fields.read(key, event.*member);
  for (const auto& [key, member] : event_text_fields) fields.read(key, event.*member);
  fields.read("micro_batch", event.micro_batch);
  fields.read("transient", event.transient);
  if (!fields.has("ranks")) return event;
  for (const Json& rank : fields.array("ranks")) {
    if (!is_rank_number(rank)) fields.refuse("ranks", "a list of rank numbers");
    event.ranks.push_back(rank.get<int>());
  }
  return event;
}

std::int64_t get_batch_field(const Fields& fields, std::string_view key,
                             std::optional<std::int64_t> otherwise = {}) {
  if (otherwise && !fields.has(key)) return *otherwise;
  const std::int64_t batch = fields.integer(key);
  if (batch < 0 || batch > max_batch) fields.refuse(key, fmt::format("from 0 to {}", max_batch));
  return batch;
}

int get_count_field(const Fields& fields, std::string_view key) {
  const int count = fields.has(key) ? fields.small_integer(key) : 1;
  if (count < 1) fields.refuse(key, "at least 1");
  return count;
}

BatchRange get_range_fields(const Fields& fields) {
  const BatchRange range{get_batch_field(fields, "first"), get_batch_field(fields, "last")};
  if (range.last < range.first) {
    fields.refuse("last", fmt::format("at least first, which is {}", range.first));
  }
  return range;
}

template <class Visit>
void for_each_object(const Fields& fields, const std::string& key, Visit visit) {
  for (const Json& entry : fields.array(key)) {
    if (!entry.is_object()) fields.refuse(key, "a list of objects");
    visit(Fields(entry, key + "."));
  }
}

Json typed_line_json(const SkipLine& line) {
  Json json = {{"type", "skip"},
               {"batch", line.event.batch},
               {"epoch", line.epoch},
               {"batch_in_epoch", line.batch_in_epoch}};
  put_event_fields(json, line.event, Action::skip);
  if (line.rank_count != 1) json["rank_count"] = line.rank_count;
  if (line.keeps_generators) json["keeps_generators"] = true;
  for (const FlaggedValue& flag : line.flags) {
    Json entry = {{"signal", flag.signal}};
    if (flag.rank) entry["rank"] = *flag.rank;
    entry["value"] = json_number(flag.value);
    json["flags"].push_back(std::move(entry));
  }
  return json;
}

SkipLine get_skip_line(const Fields& fields) {
  SkipLine line{.event = get_event_fields(fields, get_batch_field(fields, "batch"), Action::skip),
                .rank_count = get_count_field(fields, "rank_count")};
  fields.read("epoch", line.epoch);
  fields.read("batch_in_epoch", line.batch_in_epoch);
  fields.read("keeps_generators", line.keeps_generators);
  if (!fields.has("flags")) return line;
  for_each_object(fields, "flags", [&](const Fields& flag) {
    if (flag.has("rank") && !is_rank_number(flag.at("rank"))) flag.refuse("rank", "a rank number");
    line.flags.push_back({.signal = flag.text("signal"), .value = flag.number("value")});
    flag.read("rank", line.flags.back().rank);
  });
  return line;
}

Json noted_range_json(std::string_view type, BatchRange range, const std::string& note) {
  Json json = {{"type", type}, {"first", range.first}, {"last", range.last}};
  if (!note.empty()) json["note"] = note;
  return json;
}

Json typed_line_json(const ExcludeLine& line) {
  return noted_range_json("exclude", line.range, line.note);
}

Json typed_line_json(const IncludeLine& line) {
  return noted_range_json("include", line.range, line.note);
}

template <class Line>
Line get_noted_range(const Fields& fields) {
  Line line{.range = get_range_fields(fields)};
  fields.read("note", line.note);
  return line;
}

Json typed_line_json(const RollbackLine& line) {
  const Rollback& rollback = line.rollback;
  Json json = {{"type", "rollback"},
               {"first", rollback.excluded.first},
               {"last", rollback.excluded.last},
               {"to_batch", rollback.to_batch},
               {"attempt", rollback.attempt}};
  if (rollback.lr_scale != 1) json["lr_scale"] = json_number(rollback.lr_scale);
  if (rollback.lr_batches != 0) json["lr_batches"] = rollback.lr_batches;
  put_event_fields(json, line.event, Action::rollback);
  return json;
}

RollbackLine get_rollback_line(const Fields& fields) {
  const BatchRange range = get_range_fields(fields);
  Rollback rollback{.to_batch = get_batch_field(fields, "to_batch", range.first),
                    .excluded = range,
                    .attempt = get_count_field(fields, "attempt"),
                    .lr_batches = get_batch_field(fields, "lr_batches", 0)};
  fields.read("lr_scale", rollback.lr_scale);
  if (!std::isfinite(rollback.lr_scale) || rollback.lr_scale < 0) {
    fields.refuse("lr_scale", "finite and not negative");
  }
  const std::int64_t batch = get_batch_field(fields, "batch", range.last);
  return {rollback, get_event_fields(fields, batch, Action::rollback)};
}

// In the order of RecoveryLine::Kind.
constexpr auto recovery_types =
    std::to_array<std::string_view>({"samples", "return", "cap", "finding", "reached"});

Json sample_json(const DroppedSample& sample) {
  Json json = Json::object();
  if (sample.index) json["index"] = *sample.index;
  if (sample.rank != 0) json["rank"] = sample.rank;
  if (sample.micro_batch != 0) json["micro_batch"] = sample.micro_batch;
  json["place"] = sample.place;
  json["of"] = sample.of;
  json["loss"] = json_number(sample.loss);
  return json;
}

DroppedSample get_sample(const Fields& fields, int rank_count) {
  constexpr std::int64_t most_samples = 1 << 30;
  DroppedSample sample{.micro_batch = get_batch_field(fields, "micro_batch", 0),
                       .place = get_batch_field(fields, "place"),
                       .of = get_batch_field(fields, "of")};
  fields.read("rank", sample.rank);
  fields.read("index", sample.index);
  fields.read("loss", sample.loss);
  if (sample.rank < 0 || sample.rank >= rank_count) fields.refuse("rank", "below rank_count");
  if (sample.of <= sample.place || sample.of > most_samples) {
    fields.refuse("of", "the count of samples, which is above place");
  }
  return sample;
}

constexpr std::array in_place_fields{std::pair{"trained", &InPlace::trained},
                                     std::pair{"overflowed", &InPlace::overflowed}};

Json in_place_json(const InPlace& in_place) {
  Json json = {{"given_rate", in_place.given_rate}};
  for (const auto& [key, member] : in_place_fields) {
    for (const BatchRange range : in_place.*member) {
      json[key].push_back({{"first", range.first}, {"last", range.last}});
    }
  }
  return json;
}

InPlace get_in_place(const Fields& fields) {
  InPlace in_place;
  fields.read("given_rate", in_place.given_rate);
  if (!std::isfinite(in_place.given_rate)) fields.refuse("given_rate", "finite");
  for (const auto& [key, member] : in_place_fields) {
    if (!fields.has(key)) continue;
    std::vector<BatchRange>& ranges = in_place.*member;
    for_each_object(fields, key, [&](const Fields& range) {
      ranges.push_back(get_range_fields(range));
      if (ranges.size() > 1 && ranges.back().first <= ranges[ranges.size() - 2].last)
        range.refuse("first", "above the last of the range before it");
    });
  }
  return in_place;
}

Json typed_line_json(const RecoveryLine& line) {
  using enum RecoveryLine::Kind;
  Json json = {{"type", recovery_types.at(static_cast<std::size_t>(line.kind))},
               {"batch", line.kind == go_back ? line.event.batch : line.batch}};
  if (line.cause) json["cause"] = to_string(*line.cause);
  if (line.kind == go_back) {
    json["to_batch"] = line.batch;
    json["attempt"] = line.attempt;
  }
  if (line.cap) json["cap"] = *line.cap;
  if (line.in_place) json["in_place"] = in_place_json(*line.in_place);
  if (!line.layer.empty()) json["layer"] = line.layer;
  if (line.kind == go_back) put_event_fields(json, line.event, Action::rollback);
  if (line.kind == finding) put_event_fields(json, line.event, Action::observe);
  for (const DroppedSample& sample : line.samples) json["samples"].push_back(sample_json(sample));
  if (line.kind == samples) json["kept"] = line.kept;
  if (line.rank_count != 1) json["rank_count"] = line.rank_count;
  for (const auto& [batch, loss] : line.trail) {
    json["trail"].push_back({{"batch", batch}, {"loss", json_number(loss)}});
  }
  if (!line.note.empty()) json["note"] = line.note;
  return json;
}

RecoveryLine get_recovery_line(const Fields& fields, RecoveryLine::Kind kind) {
  using enum RecoveryLine::Kind;
  RecoveryLine line{.kind = kind,
                    .batch = get_batch_field(fields, "batch"),
                    .attempt = get_count_field(fields, "attempt"),
                    .rank_count = get_count_field(fields, "rank_count")};
  if (fields.has("cause")) line.cause = parse_cause(fields.text("cause"));
  fields.read("note", line.note);
  fields.read("layer", line.layer);
  fields.read("cap", line.cap);
  if (line.cap && !(std::isfinite(*line.cap) && *line.cap > 0)) {
    fields.refuse("cap", "finite and above 0");
  }
  if (kind == finding) line.event = get_event_fields(fields, line.batch, Action::observe);
  if (kind == go_back) {
    line.event = get_event_fields(fields, line.batch, Action::rollback);
    line.batch = get_batch_field(fields, "to_batch");
    if (line.batch > line.event.batch) fields.refuse("to_batch", "at most batch");
    if (fields.has("in_place")) line.in_place = get_in_place(fields.object("in_place"));
  }
  if (kind == samples) {
    for_each_object(fields, "samples", [&](const Fields& sample) {
      line.samples.push_back(get_sample(sample, line.rank_count));
    });
    if (line.samples.empty()) fields.refuse("samples", "a list of at least one");
    line.kept = fields.number("kept");
    if (!(line.kept > 0 && line.kept <= 1)) fields.refuse("kept", "above 0 and at most 1");
  }
  if (fields.has("trail")) {
    for_each_object(fields, "trail", [&](const Fields& mark) {
      line.trail[get_batch_field(mark, "batch")] = mark.number("loss");
    });
  }
  return line;
}

}  // namespace

Json line_to_json(const ExclusionLine& line) {
  return std::visit([](const auto& typed) { return typed_line_json(typed); }, line);
}

ExclusionLine line_from_json(const Json& json) {
  const Fields fields(json);
  const std::string type = fields.text("type");
  if (type == "skip") return get_skip_line(fields);
  if (type == "exclude") return get_noted_range<ExcludeLine>(fields);
  if (type == "include") return get_noted_range<IncludeLine>(fields);
  if (type == "rollback") return get_rollback_line(fields);
  const auto* kind = std::ranges::find(recovery_types, type);
  if (kind == recovery_types.end()) {
    fields.refuse("type", fmt::format("one of skip, exclude, include, rollback, {}",
                                      fmt::join(recovery_types, ", ")));
  }
  return get_recovery_line(fields, static_cast<RecoveryLine::Kind>(kind - recovery_types.begin()));
}

}  // namespace spikeguard
