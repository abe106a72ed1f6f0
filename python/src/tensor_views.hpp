#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "spikeguard/scan.hpp"

// Finds the memory of Python arrays and tensors through DLPack.
namespace spikeguard::python {

namespace nb = nanobind;

// The start of DLPack's DLPackExchangeAPI. It describes a tensor without running any Python code.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* older_table;
  void* unused_functions[3];
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
};

inline const ExchangeTable* exchange_table(nb::handle capsule) {
  constexpr const char* name = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), name));
  return table->major_version == 1 && table->describe != nullptr ? table : nullptr;
}

inline bool has_exact_type(nb::handle item, const nb::tuple& types) {
  for (const nb::handle type : types) {
    if (item.type().is(type)) return true;
  }
  return false;
}

inline std::optional<ScalarType> scalar_type_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(type.code);
  if (type.lanes != 1) return std::nullopt;
  if (code == Code::Bfloat && type.bits == 16) return ScalarType::bf16;
  if (code == Code::Float && type.bits == 16) return ScalarType::fp16;
  if (code == Code::Float && type.bits == 32) return ScalarType::fp32;
  if (code == Code::Float && type.bits == 64) return ScalarType::fp64;
  return std::nullopt;
}

// Whether the elements lie side by side in some order of the dimensions, as channels-last ones do.
inline bool fills_its_span(const nb::dlpack::dltensor& tensor, std::int64_t size) {
  if (tensor.strides == nullptr) return true;
  for (std::int64_t covered = 1; covered < size;) {
    int next = tensor.ndim - 1;
    while (next >= 0 && (tensor.shape[next] == 1 || tensor.strides[next] != covered)) --next;
    if (next < 0) return false;
    covered *= tensor.shape[next];
  }
  return true;
}

/// The memory of Python arrays and tensors, as the scanner takes it. They must outlive this.
class TensorViews {
 public:
  /// Only objects of exactly these types are looked at, since a subclass may mean something else
  /// by its memory. `exchange` is the tensors' DLPack function table, or None in older PyTorch.
  /// `stream_of` gives a CUDA device's current stream. Of an item of `distributed_type`, which is
  /// DTensor or None, this rank's part is taken.
  TensorViews(const nb::list& items, nb::handle array_type, const nb::tuple& tensor_types,
              nb::handle distributed_type, nb::handle exchange, const nb::callable& stream_of);

  /// One for each item; empty for None and for those that were refused.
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

inline TensorViews::TensorViews(const nb::list& items, nb::handle array_type,
                                const nb::tuple& tensor_types, nb::handle distributed_type,
                                nb::handle exchange, const nb::callable& stream_of) {
  const ExchangeTable* table = exchange_table(exchange);
  views_.reserve(items.size());
  const nb::object local_name = nb::steal(PyUnicode_InternFromString("_local_tensor"));
  for (const nb::handle given : items) {
    if (given.is_none()) {
      views_.emplace_back();
      continue;
    }
    const nb::object item =
        given.type().is(distributed_type) ? nb::getattr(given, local_name) : nb::borrow(given);
    nb::dlpack::dltensor tensor;
    bool described = false;
    const bool is_tensor = has_exact_type(item, tensor_types);
    if (is_tensor && table != nullptr) {
      described = table->describe(item.ptr(), &tensor) == 0;
      if (!described) PyErr_Clear();
    } else if (is_tensor || item.type().is(array_type)) {
      described = describe_array(item, tensor);
    }
    if (!described || !add(tensor, stream_of)) {
      refused_.push_back(views_.size());
      views_.emplace_back();
    }
  }
}

inline bool TensorViews::describe_array(nb::handle item, nb::dlpack::dltensor& tensor) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(item, array, /*convert=*/false)) return false;
  tensor = {.data = const_cast<void*>(array.data()),
            .device = {array.device_type(), array.device_id()},
            .ndim = static_cast<std::int32_t>(array.ndim()),
            .dtype = array.dtype(),
            .shape = const_cast<std::int64_t*>(array.shape_ptr()),
            .strides = const_cast<std::int64_t*>(array.stride_ptr())};
  borrowed_.push_back(std::move(array));
  return true;
}

inline bool TensorViews::add(const nb::dlpack::dltensor& tensor, const nb::callable& stream_of) {
  std::int64_t size = 1;
  for (int dimension = 0; dimension < tensor.ndim; ++dimension) size *= tensor.shape[dimension];
  const std::optional<ScalarType> type = scalar_type_of(tensor.dtype);
  if (type && size == 0) {
    views_.emplace_back();
    return true;
  }
  if (!type || tensor.data == nullptr || !fills_its_span(tensor, size)) return false;
  TensorView view{.data = static_cast<char*>(tensor.data) + tensor.byte_offset,
                  .size = static_cast<std::size_t>(size),
                  .type = *type};
  if (reinterpret_cast<std::uintptr_t>(view.data) % (tensor.dtype.bits / 8) != 0) return false;

  const int device = tensor.device.device_id;
  if (tensor.device.device_type == nb::device::cuda::value && Scanner::has_cuda()) {
    if (!streams_.contains(device)) {
      streams_[device] = PyLong_AsVoidPtr(nb::int_(stream_of(device)).ptr());
    }
    view.cuda_device = device;
    view.stream = streams_[device];
  } else if (tensor.device.device_type != nb::device::cpu::value) {
    return false;
  }
  views_.push_back(view);
  return true;
}

}  // namespace spikeguard::python
