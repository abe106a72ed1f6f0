#pragma once

#include <string_view>

namespace spikeguard::probes {

/// What the name of an operator says about the NaNs and infinities that it meets.
struct OperatorTraits {
  /// Its result is uninitialised memory, which can hold old NaNs.
  bool allocates = false;
  /// It writes into its first tensor.
  bool in_place = false;
  /// It writes all of that tensor, and reads none of it.
  bool overwrites = false;
  /// It writes chosen elements of that tensor, and does not look at the rest.
  bool patches = false;
  /// It writes a given constant.
  bool fills = false;
  /// It picks among values, so what it leaves out was not wanted.
  bool selects = false;
  /// Masks of -inf are built this way from finite values: log(0), or a cast or sum of the lowest.
  bool builds_masks = false;
  /// It takes -inf for a mask.
  bool normalizes = false;
  /// It also turns the mask into zeros, so an infinity in its result is another one.
  bool absorbs_masks = false;
  bool multiplies_matrices = false;
  bool embeds = false;
};

/// `name` is such as "aten::masked_fill_".
OperatorTraits traits_of(std::string_view name);

}  // namespace spikeguard::probes
