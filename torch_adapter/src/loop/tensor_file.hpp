#pragma once

#include <map>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>

namespace spikeguard {

/// Named tensors and texts, stored as a dictionary of tensors that Python's `torch.load` reads.
class TensorFile {
 public:
  TensorFile() = default;
  /// Throws InputError for other bytes, or for a newer version.
  explicit TensorFile(std::string_view bytes);
  std::string bytes() const;

  void put(const std::string& key, const at::Tensor& tensor);
  void put_text(const std::string& key, std::string_view text);

  bool has(const std::string& key) const { return tensors_.contains(key); }
  /// On the host. These throw InputError that names a missing key.
  const at::Tensor& tensor(const std::string& key) const;
  std::string text(const std::string& key) const;
  const std::map<std::string, at::Tensor>& tensors() const { return tensors_; }

 private:
  std::map<std::string, at::Tensor> tensors_;
};

}  // namespace spikeguard
