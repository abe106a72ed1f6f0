#pragma once

#include <string>

#include "loop/random_state.hpp"
#include "loop/tensor_file.hpp"
#include "loop/torch_gradients.hpp"

// Each part of the training state, into a TensorFile and back. A mismatch is an InputError that
// names the part.
namespace spikeguard {

NamedTensors named_buffers(const torch::nn::Module& model);
/// Such as "Float [3, 4]".
std::string type_and_shape(const at::Tensor& tensor);
/// Copies in place, or replaces the storage if the shape differs.
void overwrite(const at::Tensor& target, const at::Tensor& value);

void save_weights(const NamedTensors& parameters, TensorFile& file);
void load_weights(const TensorFile& file, const NamedTensors& parameters);
void save_buffers(const torch::nn::Module& model, TensorFile& file);
void load_buffers(const TensorFile& file, const torch::nn::Module& model);

void save_optimizers(const Optimizers& optimizers, const TorchOptions& options, TensorFile& file);
void load_optimizers(const TensorFile& file, const Optimizers& optimizers,
                     const TorchOptions& options);

void save_random(const RandomState& state, const std::string& prefix, TensorFile& file);
RandomState load_random(const TensorFile& file, const std::string& prefix);

}  // namespace spikeguard
