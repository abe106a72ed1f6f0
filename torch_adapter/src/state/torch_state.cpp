#include "state/torch_state.hpp"

#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "loop/guarded_model.hpp"
#include "state/restoring.hpp"

namespace spikeguard {
namespace {

class CaptureSource final : public detail::StateSource {
 public:
  CaptureSource(GuardedModel& model, detail::Scope scope)
      : capture_(model, scope),
        outline_(scope == detail::Scope::trained ? "" : capture_.outline()) {
    // A tied weight is among the entries under its first name only.
    for (const auto& item : model.model.named_parameters()) {
      weight_names_[item->unsafeGetTensorImpl()].push_back(item.key());
    }
  }

  std::vector<detail::StoredTensor> tensors() override {
    std::vector<detail::StoredTensor> tensors;
    for (const auto& [name, tensor, is_on_host, is_trained] : capture_.entries) {
      tensors.push_back({.name = name,
                         .type = std::string(c10::getDtypeNames(tensor.scalar_type()).first),
                         .shape = tensor.sizes().vec(),
                         .bytes = tensor.nbytes(),
                         .is_trained = is_trained});
      auto& names = tensors.back().weight_names;
      if (name.starts_with("parameter/")) names = weight_names_[tensor.unsafeGetTensorImpl()];
      if (name.starts_with("buffer/")) names = {name.substr(name.find('/') + 1)};
    }
    return tensors;
  }

  std::string outline() override { return outline_; }

  void read(std::size_t tensor, std::uint64_t offset, std::span<char> bytes) override {
    // One that is not contiguous is copied once, and not for each piece.
    if (offset == 0) in_hand_ = as_bytes(capture_.entries.at(tensor).tensor);
    at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)
        .copy_(in_hand_.narrow(0, static_cast<std::int64_t>(offset), std::ssize(bytes)));
  }

 private:
  Capture capture_;
  std::string outline_;
  std::map<const void*, std::vector<std::string>> weight_names_;
  at::Tensor in_hand_;
};

}  // namespace

std::unique_ptr<detail::StateSource> TorchState::begin_save(detail::Scope scope) {
  std::unique_ptr<detail::StateSource> source;
  model_.run.or_fail_together([&] { source = std::make_unique<CaptureSource>(model_, scope); });
  return source;
}

std::unique_ptr<detail::StateTarget> TorchState::begin_load(std::string_view outline,
                                                            detail::Origin origin) {
  std::optional<Capture> saved;
  detail::on_every_rank(model_.communicator, [&] { saved.emplace(outline); });
  copier.hold_back_devices();
  return std::make_unique<Restoring>(model_, std::move(saved).value(), origin);
}

void TorchState::load_whole(const detail::WholeState& state, detail::Origin origin) {
  copier.hold_back_devices();
  load_whole_state(model_, state, origin);
}

std::uint64_t TorchState::prepare_snapshot(detail::Scope scope) {
  std::uint64_t bytes = 0;
  model_.run.or_fail_together(
      [&] { bytes = HostCopier::bytes_for(prepared_.emplace(model_, scope).entries); });
  return bytes;
}

bool TorchState::take_snapshot(int slot) {
  Snapshot& snapshot = snapshots_[slot];
  Capture& capture = snapshot.capture.emplace(std::exchange(prepared_, std::nullopt).value());
  const bool is_finite = copier.take(capture.entries, snapshot.tensors);
  std::unordered_set<const void*> trained;
  for (const auto& [name, parameter] : named_parameters(model_.model, model_.optimizers)) {
    if (parameter.requires_grad() && parameter.has_storage())
      trained.insert(parameter.const_data_ptr());
  }
  snapshot.weights.clear();
  for (StateEntry& entry : capture.entries) {
    if (trained.contains(entry.tensor.const_data_ptr()))
      snapshot.weights[entry.name] = entry.tensor;
    entry.tensor = snapshot.tensors.at(entry.name);
  }
  return is_finite && std::ranges::none_of(capture.rest.tensors(), [](const auto& each) {
           return each.first.starts_with("parameter/");
         });
}

void TorchState::load_snapshot(int slot, bool in_place) {
  const Capture& saved = snapshots_.at(slot).capture.value();
  copier.wait();
  // In place, the moment at which the run has added a group will not come again.
  std::vector<std::vector<torch::optim::OptimizerParamGroup>> present;
  for (const auto* optimizer : model_.optimizers.list) {
    if (in_place) present.push_back(optimizer->param_groups());
  }
  Restoring restoring(model_, saved, {model_.communicator.rank(), model_.communicator.size()});
  restoring.in_place = in_place;
  {
    const at::NoGradGuard no_grad;
    for (std::size_t i = 0; i < saved.entries.size(); ++i) {
      restoring.targets()[i].copy_(saved.entries[i].tensor);
    }
  }
  restoring.finish();
  for (std::size_t i = 0; i < present.size(); ++i) {
    auto& groups = model_.optimizers.list[i]->param_groups();
    for (std::size_t index = 0; index < present[i].size(); ++index) {
      if (index == groups.size()) groups.push_back(present[i][index]);
      groups[index].set_options(present[i][index].options().clone());
    }
  }
}

void TorchState::swap_weights(int slot) {
  Snapshot& snapshot = snapshots_.at(slot);
  copier.wait();
  const at::NoGradGuard no_grad;
  for (auto& [name, live] : snapshot.weights) {
    const at::Tensor present = live.clone();
    live.copy_(snapshot.tensors.at(name));
    snapshot.tensors.at(name).copy_(present);
  }
  // It holds casts of the weights, if the caller's autocast spans the whole step.
  at::autocast::clear_cache();
}

// Gives each group's options, with the words that follow the name of one of them.
template <class Visit>
void TorchState::for_each_group(Visit visit) {
  const auto& list = model_.optimizers.list;
  for (std::size_t i = 0; i < list.size(); ++i) {
    const std::string of_optimizer = list.size() > 1 ? c10::str(" of optimizer ", i) : "";
    for (std::size_t index = 0; index < list[i]->param_groups().size(); ++index) {
      visit(list[i]->param_groups()[index].options(), c10::str(" of group ", index, of_optimizer));
    }
  }
}

std::map<std::string, double> TorchState::settings() {
  std::map<std::string, double> found;
  for_each_group([&](const torch::optim::OptimizerOptions& options, const std::string& of_group) {
    if (const auto archive = options_archive(options)) {
      for (const auto& [key, value] : archive->numbers()) found[key + of_group] = value;
    }
    if (const auto rate = rate_of(options)) found["lr" + of_group] = *rate;
    if (rates_are_set_anew) found.erase("lr" + of_group);
  });
  return found;
}

bool TorchState::change_setting(const std::string& name, double value) {
  bool is_changed = false;
  for_each_group([&](torch::optim::OptimizerOptions& options, const std::string& of_group) {
    if (!name.ends_with(of_group)) return;
    const std::string key = name.substr(0, name.size() - of_group.size());
    if (key == "lr") {
      options.set_lr(value);
      is_changed = true;
    } else if (auto archive = options_archive(options);
               archive && archive->set_number(key, value)) {
      archive->read([&](auto& in) { options.serialize(in); }, {});
      is_changed = true;
    }
  });
  return is_changed;
}

}  // namespace spikeguard
