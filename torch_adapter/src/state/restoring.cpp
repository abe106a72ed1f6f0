#include "state/restoring.hpp"

#include <algorithm>
#include <set>
#include <sstream>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/from_blob.h>
#include <torch/optim/optimizer.h>

#include "loop/guarded_model.hpp"

namespace spikeguard {
namespace {

void refusing_misfits(GuardedModel& model, const std::function<void()>& work) {
  const auto refuse = [&](const char* why) {
    throw InputError(c10::str("the checkpoint at batch ", model.engine.position().batch, " in ",
                              printable(model.engine.options().directory.string()),
                              " does not fit this run: ", why));
  };
  detail::on_every_rank(model.communicator, [&] {
    const at::NoGradGuard no_grad;
    try {
      work();
    } catch (const InputError& error) {
      refuse(error.what());
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& error) {
      refuse(error.what_without_backtrace());
    }
  });
}

void require_same_samples(const GuardedModel& model, detail::Origin origin, bool is_sharded) {
  const int ranks = model.communicator.size();
  if (origin.rank_count == ranks) return;
  if (!is_sharded && model.engine.options().data_order.global_batch_size) return;
  throw InputError(
      c10::str("it was saved on ", origin.rank_count, " ranks and this run has ", ranks,
               is_sharded ? ", but its parameters are sharded"
                          : "; set data_order.global_batch_size if the same samples follow"));
}

// Collective. Where each rank has a seed of its own, a new rank must not take an old one's.
bool keeps_own_generators(GuardedModel& model, detail::Origin origin) {
  Communicator& communicator = model.communicator;
  if (communicator.size() <= origin.rank_count) return false;
  const std::string own =
      std::to_string(detail::checksum(text_in(model.generators.state()["cpu"])));
  return std::ranges::count(communicator.all_gather(own), own) < communicator.size() &&
         communicator.rank() >= origin.rank_count;
}

void load_generators(GuardedModel& model, const TensorFile& file, detail::Origin origin,
                     bool keeps_own) {
  ++model.loads;
  model.loaded_rank_count = origin.rank_count;
  model.epoch_random = keeps_own ? model.generators.state() : load_random(file, "epoch_random/");
  model.loaded_random = keeps_own ? model.epoch_random : load_random(file, "random/");
  model.generators.restore(*model.loaded_random);
  model.first_items.clear();
  if (origin.rank_count != model.communicator.size() || !file.has("first_items")) return;
  for (const std::string& line : names_in(file.text("first_items"))) {
    std::istringstream numbers(line);
    auto& item = model.first_items.emplace_back();
    for (std::uint32_t number = 0; numbers >> number;) item.push_back(number);
  }
}

bool is_same_memory(const at::Tensor& one, const at::Tensor& other) {
  return one.const_data_ptr() == other.const_data_ptr() && one.strides() == other.strides();
}

bool fits(const at::Tensor& live, const at::Tensor& saved) {
  return live.sizes() == saved.sizes() && live.scalar_type() == saved.scalar_type();
}

std::string_view kind_of(std::string_view name) { return name.substr(0, name.find('/')); }

// "parameter/head.bias" as "parameter head.bias".
std::string spoken(std::string name) {
  name[name.find('/')] = ' ';
  return printable(name);
}

// All that a store of the user's may load.
std::vector<StateEntry> model_and_optimizers(GuardedModel& model) {
  std::vector<StateEntry> entries = Capture(model, detail::Scope::trained).entries;
  for (const auto& [name, buffer] : named_buffers(model.model)) {
    if (buffer.layout() == at::kStrided) entries.push_back({"buffer/" + name, buffer});
  }
  return entries;
}

std::set<std::string> names_of_tensors(const Capture& capture) {
  std::set<std::string> names;
  for (const StateEntry& entry : capture.entries) names.insert(entry.name);
  for (const auto& [name, tensor] : capture.rest.tensors()) names.insert(name);
  return names;
}

}  // namespace

Restoring::Restoring(GuardedModel& model, Capture saved, detail::Origin origin)
    : model_(model), saved_(std::move(saved)), origin_(origin) {
  refusing_misfits(model, [&] {
    require_same_samples(model, origin, false);
    require_same_steppers(saved_.rest, model.optimizers, model.options);
    for (std::size_t i = 0; i < model.optimizers.list.size(); ++i) match_groups(i);
    const Capture live(model, saved_.scope);
    require_same_names(live);
    choose_targets(live);
    if (saved_.scope != detail::Scope::rest) return;
    for (const StateEntry& entry : model_and_optimizers(model)) {
      before_[entry.name] = entry.tensor.variable_data();
    }
  });
}

// Only a group that the run has added can be taken away again.
void Restoring::match_groups(std::size_t number) {
  torch::optim::Optimizer& optimizer = *model_.optimizers.list[number];
  const NamedTensors known = known_parameters(model_);
  const std::map<std::string, at::Tensor> parameters(known.begin(), known.end());
  std::vector<std::vector<at::Tensor>> saved;
  for (std::string key; saved_.rest.has(key = c10::str("group/", number, '/', saved.size()));) {
    auto& members = saved.emplace_back();
    for (const std::string& name : names_in(saved_.rest.text(key))) {
      if (!parameters.contains(name)) {
        throw InputError(c10::str("its optimizer has the parameter ", printable(name),
                                  ", which the model lacks"));
      }
      members.push_back(parameters.at(name));
    }
  }
  auto& groups = optimizer.param_groups();
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
  std::size_t kept = 0;
  while (kept < std::min(groups.size(), saved.size()) &&
         std::ranges::equal(groups[kept].params(), saved[kept], is_same)) {
    ++kept;
  }
  if (kept < model_.given_groups[number]) {
    require_same_names(Capture(model_, saved_.scope));
    throw InputError(c10::str("its optimizer ", number, " differs in its parameter group ", kept));
  }
  for (; groups.size() > kept; groups.pop_back()) {
    for (const at::Tensor& each : groups.back().params()) {
      optimizer.state().erase(each.unsafeGetTensorImpl());
    }
  }
  for (; kept < saved.size(); ++kept) optimizer.add_param_group(saved[kept]);
}

void Restoring::require_same_names(const Capture& live) const {
  const std::set<std::string> now = names_of_tensors(live);
  const std::set<std::string> then = names_of_tensors(saved_);
  for (const std::string& name : now) {
    const std::string_view kind = kind_of(name);
    if (then.contains(name) || (kind != "parameter" && kind != "buffer" && kind != "extra"))
      continue;
    throw InputError("it has no " + spoken(name));
  }
  for (const std::string& name : then) {
    if (now.contains(name) || (kind_of(name) != "parameter" && kind_of(name) != "buffer")) continue;
    throw InputError("it has the " + spoken(name) + ", which the model lacks");
  }
}

void Restoring::choose_targets(const Capture& live) {
  std::map<std::string, at::Tensor> tensors;
  for (const StateEntry& entry : live.entries) tensors[entry.name] = entry.tensor;
  const at::Device device = known_parameters(model_).front().second.device();
  // An optimizer may hold one tensor in two places now, and have held two then.
  std::set<const void*> taken;
  for (const StateEntry& entry : saved_.entries) {
    const at::Tensor now = tensors[entry.name];
    const bool is_fit = now.defined() && fits(now, entry.tensor);
    if (!is_fit && kind_of(entry.name) == "parameter") {
      throw InputError(c10::str("its ", spoken(entry.name), " is ", type_and_shape(entry.tensor),
                                ", but the model's is ", type_and_shape(now)));
    }
    const bool is_free =
        is_fit && now.is_non_overlapping_and_dense() && !now.is_conj() &&
        (kind_of(entry.name) != "optimizer" || taken.insert(now.const_data_ptr()).second);
    const at::Device home = entry.is_on_host ? at::kCPU : now.defined() ? now.device() : device;
    targets_.push_back(is_free ? now : at::empty_like(entry.tensor, at::TensorOptions(home)));
    targets_by_name_[entry.name] = targets_.back();
  }
}

void Restoring::write(std::size_t tensor, std::uint64_t offset, std::string_view bytes) {
  const at::NoGradGuard no_grad;
  const at::Tensor& target = targets_.at(tensor);
  if (offset == 0) {
    staged_ = target.is_contiguous() ? target : at::empty(target.sizes(), target.options());
  }
  const at::Tensor piece =
      at::from_blob(const_cast<char*>(bytes.data()), {std::ssize(bytes)}, at::kByte);
  as_bytes(staged_).narrow(0, static_cast<std::int64_t>(offset), piece.numel()).copy_(piece);
  if (offset + bytes.size() == target.nbytes() && !staged_.is_same(target)) target.copy_(staged_);
}

// Undefined if the checkpoint has none of that name.
at::Tensor Restoring::loaded(const std::string& name) const {
  const auto found = targets_by_name_.find(name);
  if (found != targets_by_name_.end()) return found->second;
  return saved_.rest.has(name) ? saved_.rest.tensor(name) : at::Tensor();
}

// torch::load gives every tensor new memory.
void Restoring::move_back_into_old_tensors() {
  std::set<const void*> taken;
  const std::vector<StateEntry> now = model_and_optimizers(model_);
  for (const StateEntry& entry : now) taken.insert(entry.tensor.const_data_ptr());
  for (const StateEntry& entry : now) {
    const at::Tensor old = before_[entry.name];
    if (!old.defined() || !fits(old, entry.tensor) || old.device() != entry.tensor.device())
      continue;
    if (!taken.insert(old.const_data_ptr()).second) continue;
    old.copy_(entry.tensor);
    entry.tensor.set_data(old);
  }
}

void Restoring::load_optimizers() {
  const auto tensor_named = [&](const std::string& name) { return loaded(name); };
  for (std::size_t i = 0; i < model_.optimizers.list.size(); ++i) {
    torch::optim::Optimizer& optimizer = *model_.optimizers.list[i];
    const auto whole = saved_.archives.find(c10::str("optimizer/", i));
    if (whole != saved_.archives.end()) {
      // Loading keeps the state of a parameter that had none when it was saved.
      optimizer.state().clear();
      whole->second.read([&](auto& in) { optimizer.load(in); }, tensor_named);
    }
    for (std::size_t index = 0; index < optimizer.param_groups().size(); ++index) {
      torch::optim::OptimizerOptions& options = optimizer.param_groups()[index].options();
      const std::string place = c10::str(i, '/', index);
      if (const auto own = saved_.archives.find("options/" + place); own != saved_.archives.end()) {
        own->second.read([&](auto& in) { options.serialize(in); }, tensor_named);
      }
      if (const at::Tensor rate = loaded("rate/" + place); rate.defined()) {
        options.set_lr(rate.item<double>());
      }
    }
  }
  if (!in_place) load_steppers(saved_.rest, model_.options);
}

void Restoring::load_the_rest() {
  const auto put = [&](const std::string& name, const at::Tensor& live) {
    const at::Tensor value = loaded(name);
    if (value.defined() && !value.is_same(live)) overwrite(live, value);
    return value.defined();
  };
  const std::vector<std::string> toggled = names_in(saved_.rest.text("requires_grad"));
  for (const auto& [name, parameter] : known_parameters(model_)) {
    put("parameter/" + name, parameter);
    const auto given = model_.given_requires_grad.find(name);
    if (in_place || given == model_.given_requires_grad.end()) continue;
    const bool is_toggled = std::ranges::count(toggled, (given->second ? "-" : "+") + name) > 0;
    if (parameter.is_leaf()) parameter.set_requires_grad(given->second != is_toggled);
  }
  for (const auto& [name, buffer] : named_buffers(model_.model)) put("buffer/" + name, buffer);
  // Its `load` may be what makes an extra's tensors, such as those of a list that has grown.
  for (const auto& [name, extra] : model_.options.extra_state) {
    if (extra.load) extra.load(text_in(loaded("extra/" + name)));
  }
  for (const auto& [name, tensor] : extra_tensors(model_.options)) {
    if (put("extra_tensor/" + name, tensor)) continue;
    warnings_.push_back(c10::str("the checkpoint has no extra_state ", printable(name),
                                 ", so that stays as it is"));
  }
}

// An optimizer's `load`, or an extra's, may drop or change what it is given.
void Restoring::check() {
  std::map<std::string, at::Tensor> now;
  for (const StateEntry& entry : Capture(model_, saved_.scope).entries)
    now[entry.name] = entry.tensor;
  for (const auto& [name, target] : targets_by_name_) {
    const at::Tensor& live = now[name];
    if (live.defined() && fits(live, target) &&
        (is_same_memory(live, target) || at::equal(as_bytes(live).cpu(), as_bytes(target).cpu()))) {
      continue;
    }
    if (kind_of(name) != "extra")
      throw InputError(spoken(name) + " did not come back as it was saved");
    if (!live.defined() || origin_.rank_count != model_.communicator.size()) continue;
    warnings_.push_back(c10::str("extra_state ", printable(name.substr(name.find('/') + 1)),
                                 " did not come back as it was saved"));
  }
}

void Restoring::finish() {
  const bool keeps_own = keeps_own_generators(model_, origin_);
  refusing_misfits(model_, [&] {
    if (saved_.scope == detail::Scope::rest) move_back_into_old_tensors();
    load_optimizers();
    load_the_rest();
    if (!in_place) load_generators(model_, saved_.rest, origin_, keeps_own);
    check();
  });
  std::set<std::string> told;
  for (const std::string& lines : model_.communicator.all_gather(lines_of(warnings_))) {
    for (const std::string& warning : names_in(lines)) {
      if (told.insert(warning).second) model_.run.tell(warning);
    }
  }
}

void load_whole_state(GuardedModel& model, const detail::WholeState& state, detail::Origin origin) {
  const bool keeps_own = keeps_own_generators(model, origin);
  refusing_misfits(model, [&] {
    const TensorFile shared(state.shared);
    const TensorFile own(state.own);
    const bool sharded = own.has("optimizers");
    require_same_samples(model, origin, sharded);
    load_weights(sharded ? own : shared, named_parameters(model.model, model.optimizers));
    load_whole_optimizers(sharded ? own : shared, model.optimizers, model.options);
    load_buffers(own, model.model);
    for (const auto& [name, extra] : model.options.extra_state) {
      if (extra.load) extra.load(own.text("extra/" + name));
      if (extra.tensors) {
        model.run.tell(c10::str("a checkpoint of format version 1 has no tensors of extra_state ",
                                printable(name), ", so those stay as they are"));
      }
    }
    load_generators(model, own, origin, keeps_own);
  });
}

}  // namespace spikeguard
