#include "loop/tensor_file.hpp"

#include <algorithm>
#include <vector>

#include <ATen/ops/empty.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

constexpr std::int64_t tensor_file_version = 1;

}  // namespace

TensorFile::TensorFile(std::string_view bytes) {
  std::int64_t version = 0;
  try {
    const c10::IValue stored = torch::jit::pickle_load({bytes.begin(), bytes.end()});
    for (const auto& item : stored.toGenericDict()) {
      tensors_[item.key().toStringRef()] = item.value().toTensor();
    }
    version = tensor("version").item<std::int64_t>();
  } catch (const c10::Error& error) {
    throw InputError(std::string("it holds no LibTorch state: ") + error.what_without_backtrace());
  }
  if (version > tensor_file_version) {
    throw InputError("its LibTorch state has version " + std::to_string(version) +
                     ", which needs a newer spikeguard");
  }
  tensors_.erase("version");
}

std::string TensorFile::bytes() const {
  c10::impl::GenericDict stored(c10::StringType::get(), c10::TensorType::get());
  stored.insert("version", at::empty({}, at::kLong).fill_(tensor_file_version));
  for (const auto& [key, tensor] : tensors_) stored.insert(key, tensor);
  const std::vector<char> bytes = torch::jit::pickle_save(stored);
  return {bytes.begin(), bytes.end()};
}

void TensorFile::put(const std::string& key, const at::Tensor& tensor) {
  at::Tensor on_host = tensor.detach().cpu();
  // A view would be stored with all of its storage, which may be a whole data set.
  if (on_host.has_storage() && on_host.storage().nbytes() > on_host.nbytes()) {
    on_host = on_host.clone();
  }
  tensors_[key] = on_host;
}

void TensorFile::put_text(const std::string& key, std::string_view text) {
  const at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
  std::ranges::copy(text, static_cast<char*>(bytes.mutable_data_ptr()));
  tensors_[key] = bytes;
}

const at::Tensor& TensorFile::tensor(const std::string& key) const {
  const auto found = tensors_.find(key);
  if (found == tensors_.end()) throw InputError("it has no " + printable(key));
  return found->second;
}

std::string TensorFile::text(const std::string& key) const {
  const at::Tensor bytes = tensor(key).contiguous();
  if (bytes.numel() == 0) return {};
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

}  // namespace spikeguard
