#include "probes/origins.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace probes {
namespace {

using Kind = Origin::Kind;

/// Of the inputs that fit: the one least like a mask, then the earliest.
template <class Fits>
const BadInput* likeliest(std::span<const BadInput> inputs, Fits fits) {
  const auto rank = [](const BadInput& input) {
    return std::tuple(input.origin->kind, !input.counts.alarming(), input.origin->order);
  };
  const BadInput* best = nullptr;
  for (const auto& input : inputs) {
    if (fits(input.counts) && (!best || rank(input) < rank(*best))) best = &input;
  }
  return best;
}

Kind kind_of_new_infinity(const BadOutput& output) {
  const bool negative = output.counts.positive == 0;
  if (output.traits.fills) return negative ? Kind::mask : Kind::maybe_mask;
  const bool asked_for = !output.scalars.clean();
  const bool plausible = negative ? asked_for || output.constant || output.traits.builds_masks
                                  : asked_for && output.constant;
  return plausible ? Kind::maybe_mask : Kind::fault;
}

std::string in_backticks(const std::string& name) { return "`" + name + "`"; }

std::string bracketed(const std::vector<std::int64_t>& numbers) {
  std::string text;
  for (const auto number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

std::string name_operator(const Finding& finding) {
  std::string text = finding.op.empty() ? finding.node : finding.op;
  if (!finding.op.empty() && !finding.node.empty()) text += " (" + finding.node + ")";
  if (finding.module.empty()) {
    text += finding.exact ? " in the top module" : " before any module with parameters";
  } else {
    text += (finding.exact ? " in " : " after ") + in_backticks(finding.module);
  }
  return finding.after.empty() ? text : text + ", after " + in_backticks(finding.after);
}

std::string name_elements(const Finding& finding) {
  if (finding.shape.empty()) return "a scalar";
  std::int64_t size = 1;
  for (const auto extent : finding.shape) size *= extent;
  const auto count = finding.nans > 0 ? finding.nans : finding.infinities;
  std::string text = std::to_string(count) + " of " + std::to_string(size) + " values in shape " +
                     bracketed(finding.shape);
  const char* separator = ", at ";
  for (const auto& index : finding.indices)
    text += std::exchange(separator, ", ") + bracketed(index);
  if (!finding.indices.empty() && std::cmp_greater(count, finding.indices.size())) text += ", ...";
  return text;
}

}  // namespace

OriginPtr BlamedOrigins::add(Finding finding, Kind kind) {
  return std::make_shared<Origin>(Origin{std::move(finding), kind, births_++});
}

OriginPtr BlamedOrigins::trace(const BadOutput& output) {
  auto origin = output.counts.nans > 0 ? trace_nan(output) : trace_infinity(output);
  if (origin->kind == Kind::fault) blame(origin);
  return origin;
}

OriginPtr BlamedOrigins::trace_nan(const BadOutput& output) {
  if (const auto* nan = likeliest(output.inputs, [](auto& counts) { return counts.nans > 0; })) {
    nan->origin->kind = Kind::fault;
    return nan->origin;
  }
  const auto* infinite = likeliest(output.inputs, [](auto&) { return true; });
  if (!infinite || output.scalars.nans > 0) return add(output.finding(), Kind::fault);

  Origin& source = *infinite->origin;
  if (source.kind == Kind::fault) return infinite->origin;
  Finding here = output.finding();
  const bool masked_out = output.traits.normalizes && !infinite->counts.alarming();
  if (masked_out || source.kind == Kind::mask) {
    add_note(here, "it read -inf from " + name_origin(source.finding));
    if (masked_out) add_note(here, "a row that is fully masked gives NaN");
    return add(std::move(here), Kind::fault);
  }
  add_note(source.finding, "it became NaN in " + name_origin(here));
  source.kind = Kind::fault;
  return infinite->origin;
}

OriginPtr BlamedOrigins::trace_infinity(const BadOutput& output) {
  const bool discards = output.traits.selects && !output.counts.alarming();
  const auto* source = likeliest(output.inputs, [&](auto& counts) {
    return (counts.negative > 0 && !output.traits.absorbs_masks) ||
           (counts.positive > 0 && !discards);
  });
  if (discards) {
    for (const auto& input : output.inputs) {
      if (input.counts.alarming()) drop_blame(input.origin);
    }
  }
  if (!source) return add(output.finding(), kind_of_new_infinity(output));

  Origin& origin = *source->origin;
  // A mask that is still there cannot also be the +inf beside it.
  if (origin.kind == Kind::mask && !source->counts.alarming() && output.counts.positive > 0 &&
      output.counts.negative > 0) {
    Finding here = output.finding();
    add_note(here, "it read -inf from " + name_origin(origin.finding));
    return add(std::move(here), Kind::fault);
  }
  if (origin.kind == Kind::maybe_mask && output.traits.normalizes && !output.counts.alarming()) {
    origin.kind = Kind::mask;
  }
  return source->origin;
}

void BlamedOrigins::blame(const OriginPtr& origin) {
  // Only the earliest few can come first, however long a broken model goes on.
  constexpr std::size_t capacity = 1024;
  if (std::ranges::find(blamed_, origin) != blamed_.end()) return;
  const auto earlier = [](const auto& a, const auto& b) { return a->order < b->order; };
  blamed_.insert(std::ranges::upper_bound(blamed_, origin, earlier), origin);
  if (blamed_.size() > capacity) blamed_.pop_back();
}

void BlamedOrigins::drop_blame(const OriginPtr& origin) { std::erase(blamed_, origin); }

void BlamedOrigins::settle_on(const OriginPtr& origin) {
  if (!settled_on_) settled_on_ = origin;
}

OriginPtr BlamedOrigins::first_blamed() const {
  return settled_on_ || blamed_.empty() ? settled_on_ : blamed_.front();
}

std::string name_origin(const Finding& finding) {
  switch (finding.source) {
    case Finding::Source::input:
      return finding.key.empty() ? "a tensor that the model was given"
                                 : "the input " + in_backticks(finding.key);
    case Finding::Source::parameter:
      return "the parameter " + in_backticks(finding.key);
    case Finding::Source::buffer:
      return "the buffer " + in_backticks(finding.key);
    case Finding::Source::output:
      return "the output " + in_backticks(finding.key);
    case Finding::Source::loss:
      return "the loss";
    default:
      return name_operator(finding);
  }
}

void add_note(Finding& finding, std::string_view clause) {
  if (!finding.note.empty()) finding.note += "; ";
  finding.note += clause;
}

}  // namespace probes

std::string describe(const Finding& finding) {
  std::string text = finding.nans > 0 ? "NaN in " : "infinity in ";
  const bool forward = finding.source == Finding::Source::forward;
  if (forward || finding.source == Finding::Source::backward) {
    text += std::string(forward ? "the forward" : "the backward") + " pass of " +
            probes::name_operator(finding) + ": output " + std::to_string(finding.output) + ", ";
  } else {
    text += probes::name_origin(finding);
    if (!finding.op.empty()) text += ", read by " + probes::name_operator(finding);
    text += ": ";
  }
  text += probes::name_elements(finding);
  return printable(finding.note.empty() ? text : text + "; " + finding.note);
}

}  // namespace spikeguard
