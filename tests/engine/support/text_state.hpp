#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/training_state.hpp"

namespace spikeguard::test {

/// A training state whose tensors are texts. Those whose names begin with "weight" are trained.
struct TextState final : detail::TrainingState {
  using Texts = std::map<std::string, std::string>;

  Texts texts;
  std::map<std::string, double> numbers;
  std::function<void()> before_save = [] {};
  std::function<void()> after_load = [] {};
  /// The snapshots that fit into memory, before an allocation fails.
  std::size_t room = 100;
  std::map<int, Texts> snapshots;
  detail::WholeState whole;

  std::unique_ptr<detail::StateSource> begin_save(detail::Scope scope) override {
    return std::make_unique<Source>(texts_in(scope), numbers);
  }
  std::unique_ptr<detail::StateTarget> begin_load(std::string_view outline,
                                                  detail::Origin /*origin*/) override {
    return std::make_unique<Target>(*this, parse_json(outline, "the outline"));
  }
  void load_whole(const detail::WholeState& state, detail::Origin /*origin*/) override {
    whole = state;
  }
  std::uint64_t prepare_snapshot(detail::Scope scope) override {
    prepared_ = texts_in(scope);
    std::uint64_t bytes = 0;
    for (const auto& [name, text] : prepared_) bytes += text.size();
    return bytes;
  }
  bool take_snapshot(int slot) override {
    if (!snapshots.contains(slot) && snapshots.size() == room) throw std::bad_alloc();
    snapshots[slot] = prepared_;
    return false;
  }
  void load_snapshot(int slot, bool /*in_place*/) override {
    for (const auto& [name, text] : snapshots.at(slot)) texts[name] = text;
    after_load();
  }
  void free_snapshot(int slot) override { snapshots.erase(slot); }
  std::map<std::string, double> settings() override { return numbers; }
  bool change_setting(const std::string& name, double value) override {
    numbers[name] = value;
    return true;
  }

 private:
  static bool is_trained(const std::string& name) { return name.starts_with("weight"); }

  struct Source final : detail::StateSource {
    Source(const Texts& texts, std::map<std::string, double> given_numbers)
        : listed(texts.begin(), texts.end()), numbers(std::move(given_numbers)) {}

    std::vector<detail::StoredTensor> tensors() override {
      std::vector<detail::StoredTensor> found;
      found.reserve(listed.size());
      for (const auto& [name, text] : listed) {
        found.push_back({name, "uint8", {std::ssize(text)}, text.size(), is_trained(name)});
      }
      return found;
    }
    std::string outline() override {
      Json names = Json::array();
      for (const auto& [name, text] : listed) names.push_back(name);
      return dump_json({{"names", names}, {"numbers", numbers}});
    }
    void read(std::size_t tensor, std::uint64_t offset, std::span<char> bytes) override {
      listed.at(tensor).second.copy(bytes.data(), bytes.size(), offset);
    }

    std::vector<std::pair<std::string, std::string>> listed;
    std::map<std::string, double> numbers;
  };

  struct Target final : detail::StateTarget {
    Target(TextState& given_state, Json given_outline)
        : state(given_state), outline(std::move(given_outline)), texts(outline["names"].size()) {}

    void write(std::size_t tensor, std::uint64_t offset, std::string_view bytes) override {
      texts.at(tensor).resize(offset);
      texts[tensor] += bytes;
    }
    void finish() override {
      for (std::size_t i = 0; i < texts.size(); ++i) state.texts[outline["names"][i]] = texts[i];
      state.numbers = outline["numbers"].get<std::map<std::string, double>>();
      state.after_load();
    }

    TextState& state;
    Json outline;
    std::vector<std::string> texts;
  };

  Texts texts_in(detail::Scope scope) {
    if (scope == detail::Scope::all) before_save();
    Texts chosen = texts;
    std::erase_if(chosen, [&](const auto& each) {
      return scope != detail::Scope::all &&
             is_trained(each.first) == (scope == detail::Scope::rest);
    });
    return chosen;
  }

  Texts prepared_;
};

}  // namespace spikeguard::test
