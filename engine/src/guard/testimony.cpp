#include "guard/testimony.hpp"

#include <unistd.h>

#include <array>

#include "spikeguard/detail/json.hpp"

namespace spikeguard {
namespace {

std::string this_host() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

Json flag_to_json(const Flag& flag) {
  const Judgement& judgement = flag.judgement;
  Json json{{"signal", flag.signal},
            {"value", json_number(flag.value)},
            {"expected", json_number(judgement.expected)},
            {"limit", json_number(judgement.limit)},
            {"score", json_number(judgement.score)},
            {"age", judgement.age}};
  if (judgement.event) json["event"] = static_cast<int>(*judgement.event);
  if (flag.micro_batch) json["micro_batch"] = *flag.micro_batch;
  return json;
}

Flag flag_from_json(const Fields& fields) {
  Flag flag{.signal = static_cast<std::size_t>(fields.integer("signal")),
            .value = fields.number("value"),
            .judgement = {.expected = fields.number("expected"),
                          .limit = fields.number("limit"),
                          .score = fields.number("score"),
                          .age = fields.integer("age")}};
  if (fields.has("event")) flag.judgement.event = static_cast<EventKind>(fields.integer("event"));
  fields.read("micro_batch", flag.micro_batch);
  return flag;
}

Json testimony_to_json(const Testimony& testimony) {
  Json json{{"host", this_host()},
            {"call", static_cast<int>(testimony.call)},
            {"batch", testimony.batch},
            {"wants_stop", testimony.wants_stop},
            {"failure", testimony.failure},
            {"flags", Json::array()},
            {"origin", testimony.origin},
            {"non_finite_gradient", testimony.non_finite_gradient},
            {"largest_gradients", testimony.largest_gradients},
            {"gradient_norm", json_number(testimony.gradient_norm)}};
  for (const Flag& flag : testimony.flags) json["flags"].push_back(flag_to_json(flag));
  if (testimony.non_finite_weight) json["non_finite_weight"] = *testimony.non_finite_weight;
  return json;
}

Testimony testimony_from_json(const Fields& fields, int rank) {
  Testimony testimony{.rank = rank,
                      .host = fields.text("host"),
                      .call = static_cast<Call>(fields.integer("call")),
                      .batch = fields.integer("batch"),
                      .wants_stop = fields.boolean("wants_stop"),
                      .failure = fields.text("failure"),
                      .origin = fields.text("origin"),
                      .non_finite_gradient = fields.text("non_finite_gradient"),
                      .largest_gradients = fields.text("largest_gradients"),
                      .gradient_norm = fields.number("gradient_norm")};
  for (const Json& flag : fields.array("flags")) {
    testimony.flags.push_back(flag_from_json(Fields(flag)));
  }
  fields.read("non_finite_weight", testimony.non_finite_weight);
  return testimony;
}

}  // namespace

std::vector<Testimony> gather_testimonies(Communicator& communicator,
                                          const std::optional<Testimony>& mine) {
  const auto texts = communicator.all_gather(mine ? dump_json(testimony_to_json(*mine)) : "");
  std::vector<Testimony> testimonies;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (texts[rank].empty()) continue;
    const Json json = parse_json(texts[rank], "a rank's report");
    testimonies.push_back(testimony_from_json(Fields(json), rank));
  }
  return testimonies;
}

}  // namespace spikeguard
