#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include "probes/sandwich.hpp"
#include "train/model.hpp"

namespace spikeguard::test {

inline constexpr example::ModelSize tiny_size{.width = 8, .layers = 2, .heads = 2, .context = 4};

/// One call of an operator in the example model, and the words that must place it.
struct Site {
  std::string op;
  int earlier_calls;
  std::string place;
};

/// Every operator of the example that computes, in order, as read from its source.
inline std::vector<Site> example_sites() {
  std::vector<Site> sites;
  const auto add = [&](const std::string& name, std::string place) {
    const auto op = "aten::" + name;
    sites.push_back(
        {op, static_cast<int>(std::ranges::count(sites, op, &Site::op)), std::move(place)});
  };
  const auto in = [](const std::string& path) { return "in `" + path + "`"; };
  const auto linear = [&](const std::string& path) {
    add("matmul", in(path));
    add("add_", in(path));
  };
  add("embedding", in("bytes"));
  add("embedding", in("places"));
  add("add", "after `places`");
  for (const std::string block : {"blocks.0", "blocks.1"}) {
    const auto within = [&](const char* scope, const char* last) {
      return c10::str(in(block + scope), ", after `", block, last, "`");
    };
    add("layer_norm", in(block + ".attn_norm"));
    linear(block + ".attn.qkv");
    for (const char* op : {"div", "matmul", "softmax", "matmul"})
      add(op, within(".attn", ".attn.qkv"));
    linear(block + ".attn.out");
    for (const char* op : {"dropout", "add"}) add(op, within("", ".attn"));
    add("layer_norm", in(block + ".mlp_norm"));
    linear(block + ".mlp.up");
    add("gelu", within(".mlp", ".mlp.up"));
    linear(block + ".mlp.down");
    for (const char* op : {"dropout", "add"}) add(op, within("", ".mlp"));
  }
  add("layer_norm", in("norm"));
  linear("head");
  add("cross_entropy_loss", in("loss"));
  return sites;
}

struct Fault {
  Site site;
  bool backward;
  double value;

  /// Whether `text` names this fault's kind, direction, operator and place, and its one element.
  boost::test_tools::predicate_result is_told_by(const std::string& text) const {
    const auto start = std::string(std::isnan(value) ? "NaN" : "infinity") + " in the " +
                       (backward ? "backward" : "forward") + " pass of " + site.op + " ";
    const auto has = [&](const std::string& words) { return text.find(words) != text.npos; };
    const auto place = " " + site.place + ": output 0, ";
    boost::test_tools::predicate_result result(text.starts_with(start) &&
                                               (has(place + "1 of ") || has(place + "a scalar")));
    result.message() << "\nplanted: " << start << site.place << "\nit says: " << text;
    return result;
  }
};

inline std::vector<Fault> example_faults(std::initializer_list<double> values) {
  std::vector<Fault> faults;
  for (const auto& site : example_sites()) {
    for (const double value : values) {
      faults.insert(faults.end(), {{site, false, value}, {site, true, value}});
    }
  }
  return faults;
}

/// Spoils the last element of an operator's result, or of its gradient, as a broken kernel would.
/// Make it before the probes, so that it acts before they look.
class PlantedFault {
 public:
  explicit PlantedFault(Fault fault)
      : fault_(std::move(fault)),
        callback_(at::addThreadLocalCallback(
            at::RecordFunctionCallback(began, ended).needsOutputs(true))) {
    planted = this;
  }
  PlantedFault(const PlantedFault&) = delete;
  PlantedFault& operator=(const PlantedFault&) = delete;
  ~PlantedFault() { at::removeCallback(callback_); }

  /// Call it before each forward pass that is to meet the fault.
  void arm() { calls_left_ = fault_.site.earlier_calls; }

 private:
  struct Nesting : at::ObserverContext {
    Nesting() { ++planted->depth_; }
    ~Nesting() override { --planted->depth_; }
  };
  struct GradientHook : torch::autograd::FunctionPostHook {
    torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                              const torch::autograd::variable_list&) override {
      auto spoiled = outputs;
      spoiled[0] = outputs[0].clone();
      planted->spoil(spoiled[0]);
      return spoiled;
    }
  };

  static std::unique_ptr<at::ObserverContext> began(const at::RecordFunction&) {
    return std::make_unique<Nesting>();
  }

  static void ended(const at::RecordFunction& record, at::ObserverContext*) {
    const auto& [site, backward, value] = planted->fault_;
    if (planted->depth_ > 1 || site.op != record.name()) return;
    if (planted->calls_left_-- != 0) return;
    const auto& output = record.outputs().front().toTensor();
    if (backward) {
      output.grad_fn()->add_post_hook(std::make_unique<GradientHook>());
    } else {
      planted->spoil(output);
    }
  }

  void spoil(const Tensor& tensor) const {
    std::int64_t last = 0;
    for (int d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
    tensor.data_ptr<float>()[last] = static_cast<float>(fault_.value);
  }

  static inline PlantedFault* planted = nullptr;
  Fault fault_;
  at::CallbackHandle callback_;
  int calls_left_ = -1;
  int depth_ = 0;
};

inline Tensor random_text() {
  return torch::randint(example::byte_values, {2, tiny_size.context + 1}, torch::kLong);
}

inline Tensor example_loss(example::ByteTransformer& model, const Tensor& text) {
  return example::next_byte_loss(model(text.slice(1, 0, -1)), text.slice(1, 1));
}

inline Tensor example_pass(example::ByteTransformer& model) {
  auto loss = example_loss(model, random_text());
  loss.backward();
  return loss;
}

inline Tensor weight_bits(const torch::nn::Module& model) {
  std::vector<Tensor> parts;
  for (const auto& weight : model.parameters()) parts.push_back(weight.detach().flatten());
  return torch::cat(parts).view(torch::kInt);
}

}  // namespace spikeguard::test
