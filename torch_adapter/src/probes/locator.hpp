#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "probes/place.hpp"
#include "probes/tap.hpp"
#include "probes/weak_map.hpp"

namespace spikeguard::probes {

/// Works out which module an operator runs in, from the parameters among its inputs and from the
/// named scopes around it.
class Locator {
 public:
  struct Module {
    std::string path;
    bool is_embedding = false;
  };
  /// A parameter or a buffer. A tied one appears once, under its first name.
  struct Held {
    std::string name;
    at::Tensor tensor;
    bool is_buffer = false;
    std::vector<std::size_t> owners;
  };
  /// The module whose parameter an operator uses.
  struct Use {
    std::size_t module;
    const Held* parameter;
  };

  explicit Locator(const torch::nn::Module& model);

  /// The model itself comes first, with an empty path.
  std::span<const Module> modules() const { return modules_; }
  std::span<const Held> held() const { return held_; }
  std::optional<std::size_t> index_of(const torch::nn::Module* module) const;
  /// What this tensor is, or was computed from without any data (a view, a cast); else null.
  const Held* source_of(const at::Tensor& tensor) const;

  /// Call these two around each operator.
  std::optional<Use> enter(const Call& call);
  void leave(const Call& call, std::span<const at::Tensor> outputs);
  void enter_scope(std::uint64_t id, const torch::nn::Module* module, std::string_view label);
  void leave_scope(std::uint64_t id);
  /// A new forward pass begins.
  void restart();

  /// Of the operator that is running, or else of whatever runs now.
  Place place() const;

 private:
  struct Scope {
    std::uint64_t id;
    std::string name;
    std::string last_inside;
  };

  void add_module(const torch::nn::Module& module, const std::string& path);
  void hold(const at::Tensor& tensor, std::string name, bool is_buffer, std::size_t owner);
  std::optional<Use> find_use(const Call& call) const;

  std::vector<Module> modules_;
  std::vector<Held> held_;
  std::unordered_map<const torch::nn::Module*, std::size_t> module_indices_;
  WeakMap<c10::TensorImpl, std::size_t> sources_;
  std::vector<Scope> scopes_;
  std::optional<Use> running_;
  std::optional<std::size_t> last_module_;
  std::string last_name_;
};

}  // namespace spikeguard::probes
