#include "probes/operator_traits.hpp"

#include <algorithm>
#include <initializer_list>

namespace spikeguard::probes {

OperatorTraits traits_of(std::string_view name) {
  if (name.starts_with("aten::")) name.remove_prefix(6);
  const bool in_place = name.ends_with('_') && !name.ends_with("__");
  if (in_place) name.remove_suffix(1);
  const auto has = [name](std::string_view part) { return name.find(part) != name.npos; };
  const auto is = [name](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  const bool patches = is({"masked_fill", "masked_scatter", "index_fill", "index_put", "index_copy",
                           "scatter", "fill_diagonal"});
  return {
      .allocates = has("empty") || is({"resize", "resize_as", "set"}),
      .in_place = in_place,
      .overwrites = in_place && is({"copy", "fill", "zero", "normal", "uniform", "bernoulli"}),
      .patches = in_place && patches,
      .fills = patches || is({"full", "full_like", "new_full", "fill", "scalar_tensor", "where",
                              "pad", "constant_pad_nd", "threshold"}),
      .selects =
          patches || is({"where", "nan_to_num", "masked_select", "index", "index_select", "nansum",
                         "nanmean", "fmax", "fmin", "clamp", "clamp_max", "clip", "triu", "tril"}),
      .builds_masks =
          is({"log", "log2", "log10", "log1p", "to", "_to_copy", "type_as", "copy", "add", "sub"}),
      .normalizes = has("softmax") || has("attention") || has("cross_entropy") || is({"logsumexp"}),
      .absorbs_masks = (has("softmax") && !has("log")) || has("attention"),
      .multiplies_matrices = is({"linear", "matmul", "mm", "bmm", "addmm", "einsum"}),
      .embeds = name.starts_with("embedding"),
  };
}

}  // namespace spikeguard::probes
