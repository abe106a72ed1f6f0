#include "probes/suspects.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "probes/wording.hpp"

namespace spikeguard::probes {
namespace {

using Kind = Suspect::Kind;

/// Of the carriers that fit: the one least like a mask, then the earliest.
template <class Fits>
const Carrier* likeliest(std::span<const Carrier> carriers, Fits fits) {
  const auto rank = [](const Carrier& carrier) {
    return std::tuple(carrier.suspect->kind, !carrier.census.alarming(), carrier.suspect->order);
  };
  const Carrier* best = nullptr;
  for (const auto& carrier : carriers) {
    if (fits(carrier.census) && (!best || rank(carrier) < rank(*best))) best = &carrier;
  }
  return best;
}

Kind kind_of_new_infinity(const Evidence& evidence) {
  const bool negative = evidence.output.positive == 0;
  if (evidence.traits.fills) return negative ? Kind::mask : Kind::maybe_mask;
  const bool asked_for = !evidence.scalars.clean();
  const bool plausible = negative ? asked_for || evidence.constant || evidence.traits.builds_masks
                                  : asked_for && evidence.constant;
  return plausible ? Kind::maybe_mask : Kind::fault;
}

}  // namespace

SuspectPtr Suspects::add(Finding finding, Kind kind) {
  return std::make_shared<Suspect>(Suspect{std::move(finding), kind, births_++});
}

SuspectPtr Suspects::trace(const Evidence& evidence) {
  auto suspect = evidence.output.nans > 0 ? trace_nan(evidence) : trace_infinity(evidence);
  if (suspect->kind == Kind::fault) blame(suspect);
  return suspect;
}

SuspectPtr Suspects::trace_nan(const Evidence& evidence) {
  if (const auto* nan = likeliest(evidence.inputs, [](auto& census) { return census.nans > 0; })) {
    nan->suspect->kind = Kind::fault;
    return nan->suspect;
  }
  const auto* infinite = likeliest(evidence.inputs, [](auto&) { return true; });
  if (!infinite || evidence.scalars.nans > 0) return add(evidence.finding(), Kind::fault);

  Suspect& source = *infinite->suspect;
  if (source.kind == Kind::fault) return infinite->suspect;
  Finding here = evidence.finding();
  const bool masked_out = evidence.traits.normalizes && !infinite->census.alarming();
  if (masked_out || source.kind == Kind::mask) {
    add_note(here, "it read -inf from " + name_origin(source.finding));
    if (masked_out) add_note(here, "a row that is fully masked gives NaN");
    return add(std::move(here), Kind::fault);
  }
  add_note(source.finding, "it became NaN in " + name_origin(here));
  source.kind = Kind::fault;
  return infinite->suspect;
}

SuspectPtr Suspects::trace_infinity(const Evidence& evidence) {
  const bool discards = evidence.traits.selects && !evidence.output.alarming();
  const auto* source = likeliest(evidence.inputs, [&](auto& census) {
    return (census.negative > 0 && !evidence.traits.absorbs_masks) ||
           (census.positive > 0 && !discards);
  });
  if (discards) {
    for (const auto& input : evidence.inputs) {
      if (input.census.alarming()) acquit(input.suspect);
    }
  }
  if (!source) return add(evidence.finding(), kind_of_new_infinity(evidence));

  Suspect& suspect = *source->suspect;
  // A mask that is still there cannot also be the +inf beside it.
  if (suspect.kind == Kind::mask && !source->census.alarming() && evidence.output.positive > 0 &&
      evidence.output.negative > 0) {
    Finding here = evidence.finding();
    add_note(here, "it read -inf from " + name_origin(suspect.finding));
    return add(std::move(here), Kind::fault);
  }
  if (suspect.kind == Kind::maybe_mask && evidence.traits.normalizes &&
      !evidence.output.alarming()) {
    suspect.kind = Kind::mask;
  }
  return source->suspect;
}

void Suspects::blame(const SuspectPtr& suspect) {
  // Only the earliest few can come first, however long a broken model goes on.
  constexpr std::size_t capacity = 1024;
  if (std::ranges::find(blamed_, suspect) != blamed_.end()) return;
  const auto earlier = [](const auto& a, const auto& b) { return a->order < b->order; };
  blamed_.insert(std::ranges::upper_bound(blamed_, suspect, earlier), suspect);
  if (blamed_.size() > capacity) blamed_.pop_back();
}

void Suspects::acquit(const SuspectPtr& suspect) { std::erase(blamed_, suspect); }

void Suspects::convict(const SuspectPtr& suspect) {
  if (!convicted_) convicted_ = suspect;
}

SuspectPtr Suspects::culprit() const {
  return convicted_ || blamed_.empty() ? convicted_ : blamed_.front();
}

}  // namespace spikeguard::probes
