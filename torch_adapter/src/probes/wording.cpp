#include "probes/wording.hpp"

#include <utility>

#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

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

std::string probes::name_origin(const Finding& finding) {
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

void probes::add_note(Finding& finding, std::string_view clause) {
  if (!finding.note.empty()) finding.note += "; ";
  finding.note += clause;
}

std::string probes::short_node_name(std::string name) {
  constexpr std::string_view wrapper = "torch::autograd::CppNode<";
  constexpr std::string_view anonymous = "(anonymous namespace)::";
  if (name.starts_with(wrapper))
    name = name.substr(wrapper.size(), name.size() - wrapper.size() - 1);
  if (const auto at = name.find(anonymous); at != name.npos) name.erase(at, anonymous.size());
  return name;
}

std::string describe(const Finding& finding) {
  std::string text = finding.nans > 0 ? "NaN in " : "infinity in ";
  const bool forward = finding.source == Finding::Source::forward;
  if (forward || finding.source == Finding::Source::backward) {
    text += std::string(forward ? "the forward" : "the backward") + " pass of " +
            name_operator(finding) + ": output " + std::to_string(finding.output) + ", ";
  } else {
    text += probes::name_origin(finding);
    if (!finding.op.empty()) text += ", read by " + name_operator(finding);
    text += ": ";
  }
  text += name_elements(finding);
  return printable(finding.note.empty() ? text : text + "; " + finding.note);
}

AnomalyError::AnomalyError(Finding finding)
    : Error(describe(finding)), finding_(std::make_shared<const Finding>(std::move(finding))) {}

}  // namespace spikeguard
