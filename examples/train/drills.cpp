#include "drills.hpp"

#include <charconv>
#include <map>
#include <string_view>

#include <fmt/format.h>

namespace example {
namespace {

bool take(std::string_view& text, char expected) {
  if (!text.starts_with(expected)) return false;
  text.remove_prefix(1);
  return true;
}

template <class Number>
bool take_number(std::string_view& text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc() && number >= 0;
}

}  // namespace

Drill parse_drill(const std::string& text, int ranks) {
  const auto refuse = [&](const std::string& why) {
    return spikeguard::InputError(fmt::format("--inject {}: {}", text, why));
  };
  const std::map<std::string, Fault> kinds{{"garbage", garbage},
                                           {"nan-loss", nan_loss},
                                           {"nan-grad", nan_grad},
                                           {"bad-update", bad_update},
                                           {"transient", transient}};
  const auto kind = kinds.find(text.substr(0, text.find('@')));
  if (kind == kinds.end()) {
    throw refuse("the kinds are garbage, nan-loss, nan-grad, bad-update and transient");
  }
  Drill drill{.fault = kind->second};
  std::string_view rest = std::string_view(text).substr(kind->first.size());
  bool valid = take(rest, '@') && take_number(rest, drill.batches.first);
  drill.batches.last = drill.batches.first;
  if (valid && take(rest, '-')) valid = take_number(rest, drill.batches.last);
  if (valid && take(rest, ':')) valid = take_number(rest, drill.rank.emplace());
  if (!valid || !rest.empty()) throw refuse("the form is KIND@BATCH[:RANK] or KIND@A-B[:RANK]");
  if (drill.batches.last < drill.batches.first) throw refuse("the range runs backwards");
  if (drill.rank >= ranks) throw refuse(fmt::format("the last rank of this job is {}", ranks - 1));
  // All ranks make the same update, or their weights would part.
  if (drill.fault == bad_update) drill.rank.reset();
  return drill;
}

std::uint64_t faults_at(const std::vector<Drill>& drills, std::int64_t batch, int rank) {
  std::uint64_t faults = 0;
  for (const Drill& drill : drills) {
    const bool hits = batch >= drill.batches.first && batch <= drill.batches.last;
    if (hits && drill.rank.value_or(rank) == rank) faults |= drill.fault;
  }
  return faults;
}

}  // namespace example
