#include "loop/model_state.hpp"

#include <algorithm>
#include <mutex>
#include <set>
#include <typeinfo>
#include <unordered_set>

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <c10/util/Type.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {
namespace {

constexpr std::int64_t tensor_file_version = 1;

// LibTorch gives a scheduler no way to save itself.
unsigned& step_count(torch::optim::LRScheduler& scheduler) {
  struct Access : torch::optim::LRScheduler {
    using LRScheduler::step_count_;
  };
  return scheduler.*&Access::step_count_;
}

void require_same_names(const TensorFile& file, const std::string& kind,
                        const NamedTensors& tensors) {
  std::set<std::string> keys;
  for (const auto& [name, tensor] : tensors) {
    const std::string& key = *keys.insert(c10::str(kind, '/', name)).first;
    if (!file.has(key)) throw InputError(c10::str("it has no ", kind, ' ', printable(name)));
  }
  for (const auto& [key, tensor] : file.tensors()) {
    if (!key.starts_with(kind + "/") || keys.contains(key)) continue;
    throw InputError(c10::str("it has the ", kind, ' ', printable(key.substr(kind.size() + 1)),
                              ", which the model lacks"));
  }
}

std::string kinds_of(const Optimizers& optimizers, const TorchOptions& options) {
  std::string kinds;
  for (const torch::optim::Optimizer* optimizer : optimizers.list) {
    kinds += c10::demangle(typeid(*optimizer).name()) + ", ";
  }
  return c10::str(kinds, "schedulers: ", options.schedulers.size());
}

// Where an optimizer's state belongs; empty if its parameters are on several devices.
std::optional<at::Device> only_device(const torch::optim::Optimizer& optimizer) {
  std::unordered_set<at::Device> devices;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) devices.insert(parameter.device());
  }
  return devices.size() == 1 ? std::optional(*devices.begin()) : std::nullopt;
}

}  // namespace

Generators::Generators(const NamedTensors& parameters) {
  generators_["cpu"] = at::globalContext().defaultGenerator(at::kCPU);
  std::unordered_set<at::Device> devices;
  for (const auto& [name, parameter] : parameters) {
    const at::Device device = parameter.device();
    if (device.is_cpu() || !devices.insert(device).second) continue;
    // Not by index, since a resumed rank may be given another device.
    generators_[c10::DeviceTypeName(device.type(), true) + std::to_string(devices.size() - 1)] =
        at::globalContext().defaultGenerator(device);
  }
}

RandomState Generators::state() {
  RandomState state;
  for (auto& [name, generator] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    state[name] = generator.get_state();
  }
  return state;
}

void Generators::restore(const RandomState& state) {
  for (auto& [name, generator] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    const auto found = state.find(name);
    if (found == state.end()) continue;
    // Any call makes cuDNN seed the dropout of its RNNs anew.
    if (name == "cpu" || !generator.get_state().equal(found->second)) {
      generator.set_state(found->second);
    }
  }
}

void Generators::seed(std::uint64_t seed) {
  for (auto& [name, generator] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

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
  tensors_[key] = text_tensor(text);
}

const at::Tensor& TensorFile::tensor(const std::string& key) const {
  const auto found = tensors_.find(key);
  if (found == tensors_.end()) throw InputError("it has no " + printable(key));
  return found->second;
}

std::string TensorFile::text(const std::string& key) const { return text_in(tensor(key)); }

at::Tensor text_tensor(std::string_view text) {
  at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
  std::ranges::copy(text, static_cast<char*>(bytes.mutable_data_ptr()));
  return bytes;
}

std::string text_in(const at::Tensor& bytes) {
  if (bytes.numel() == 0) return {};
  const at::Tensor dense = bytes.contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

NamedTensors named_buffers(const torch::nn::Module& model) {
  NamedTensors named;
  for (const auto& item : model.named_buffers()) {
    if (item->defined()) named.emplace_back(item.pair());
  }
  return named;
}

std::string type_and_shape(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), ' ', tensor.sizes());
}

void overwrite(const at::Tensor& target, const at::Tensor& value) {
  const at::NoGradGuard no_grad;
  if (target.sizes() == value.sizes() && target.layout() == at::kStrided &&
      target.is_non_overlapping_and_dense()) {
    target.copy_(value);
  } else {
    target.set_data(value.to(target.device(), false, true));
  }
}

void save_weights(const NamedTensors& parameters, TensorFile& file) {
  for (const auto& [name, parameter] : parameters) file.put("parameter/" + name, parameter);
}

void load_weights(const TensorFile& file, const NamedTensors& parameters) {
  require_same_names(file, "parameter", parameters);
  for (const auto& [name, parameter] : parameters) {
    const std::string saved = type_and_shape(file.tensor("parameter/" + name));
    if (saved == type_and_shape(parameter)) continue;
    throw InputError(c10::str("its parameter ", printable(name), " is ", saved,
                              ", but the model's is ", type_and_shape(parameter)));
  }
  for (const auto& [name, parameter] : parameters) {
    overwrite(parameter, file.tensor("parameter/" + name));
  }
}

void save_buffers(const torch::nn::Module& model, TensorFile& file) {
  for (const auto& [name, buffer] : named_buffers(model)) file.put("buffer/" + name, buffer);
}

void load_buffers(const TensorFile& file, const torch::nn::Module& model) {
  const NamedTensors buffers = named_buffers(model);
  require_same_names(file, "buffer", buffers);
  for (const auto& [name, buffer] : buffers) overwrite(buffer, file.tensor("buffer/" + name));
}

void save_steppers(const Optimizers& optimizers, const TorchOptions& options, TensorFile& file) {
  file.put_text("optimizers", kinds_of(optimizers, options));
  for (std::size_t i = 0; i < options.schedulers.size(); ++i) {
    file.put_text(c10::str("scheduler/", i), std::to_string(step_count(*options.schedulers[i])));
  }
}

void require_same_steppers(const TensorFile& file, const Optimizers& optimizers,
                           const TorchOptions& options) {
  const std::string saved = file.text("optimizers");
  if (const std::string kinds = kinds_of(optimizers, options); saved != kinds) {
    throw InputError(
        c10::str("its optimizers are (", printable(saved), "), but this run's are (", kinds, ')'));
  }
}

void load_whole_optimizers(const TensorFile& file, const Optimizers& optimizers,
                           const TorchOptions& options) {
  require_same_steppers(file, optimizers, options);
  for (std::size_t i = 0; i < optimizers.list.size(); ++i) {
    torch::optim::Optimizer& optimizer = *optimizers.list[i];
    const std::string bytes = file.text(c10::str("optimizer/", i));
    try {
      torch::serialize::InputArchive archive;
      archive.load_from(bytes.data(), bytes.size(), only_device(optimizer));
      // Loading keeps the state of a parameter that had none when it was saved.
      optimizer.state().clear();
      optimizer.load(archive);
    } catch (const c10::Error& error) {
      throw InputError(c10::str("its optimizer ", i, " differs: ", error.what_without_backtrace()));
    }
  }
  load_steppers(file, options);
}

void load_steppers(const TensorFile& file, const TorchOptions& options) {
  for (std::size_t i = 0; i < options.schedulers.size(); ++i) {
    step_count(*options.schedulers[i]) = std::stoul(file.text(c10::str("scheduler/", i)));
  }
}

void save_random(const RandomState& state, const std::string& prefix, TensorFile& file) {
  for (const auto& [name, bytes] : state) file.put(prefix + name, bytes);
}

RandomState load_random(const TensorFile& file, const std::string& prefix) {
  RandomState state;
  for (const auto& [key, bytes] : file.tensors()) {
    if (key.starts_with(prefix)) state[key.substr(prefix.size())] = bytes;
  }
  return state;
}

}  // namespace spikeguard
