#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include <nanobind/ndarray.h>

#include "bindings.hpp"
#include "spikeguard/scan.hpp"

namespace spikeguard::python {

/// The memory of Python arrays and tensors, as the scanner takes it. They must outlive this.
class TensorViews {
 public:
  /// Only objects of exactly these types are looked at, since a subclass may mean something else
  /// by its memory. `exchange` is the tensors' DLPack function table, or None in older PyTorch.
  /// `stream_of` gives a CUDA device's current stream.
  TensorViews(const nb::list& items, nb::handle array_type, const nb::tuple& tensor_types,
              nb::handle exchange, const nb::callable& stream_of);

  /// One for each item; empty for those that were refused.
  std::span<const TensorView> views() const { return views_; }
  /// The items that the scanner cannot read as they are.
  const std::vector<std::size_t>& refused() const { return refused_; }

 private:
  bool describe_array(nb::handle item, nb::dlpack::dltensor& tensor);
  bool add(const nb::dlpack::dltensor& tensor, const nb::callable& stream_of);

  std::vector<TensorView> views_;
  std::vector<std::size_t> refused_;
  std::vector<nb::ndarray<nb::ro>> borrowed_;
  std::map<int, void*> streams_;
};

}  // namespace spikeguard::python
