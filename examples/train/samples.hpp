#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <torch/types.h>

#include "drills.hpp"
#include "settings.hpp"
#include "spikeguard/trainer.hpp"
#include "text.hpp"

namespace example {

/// An endless stream of windows of a text, as micro-batches of {bytes, next bytes, drill}. A
/// batch's samples depend on its index alone, so it can seek, and any rank count sees the same
/// ones.
class Samples final : public spikeguard::DataSource {
 public:
  enum class Part : std::uint8_t { training, validation };

  Samples(Text& text, Part part, const Settings& settings, std::vector<Drill> drills,
          const spikeguard::Communicator& communicator)
      : text_(text),
        settings_(settings),
        drills_(std::move(drills)),
        rank_(communicator.rank()),
        ranks_(communicator.size()),
        // Runs with different seeds are validated on the same samples.
        seed_(part == Part::training ? settings.seed : 0) {
    const std::int64_t held_out = std::max(text.size() / 10, settings.context + 1);
    first_ = part == Part::training ? 0 : text.size() - held_out;
    starts_ = (part == Part::training ? text.size() - held_out : held_out) - settings.context;
  }

  void start(std::int64_t /*epoch*/) override { drawn_ = 0; }

  bool seek(const spikeguard::Position& position, std::string_view /*told*/) override {
    drawn_ = position.batch * settings_.accumulation;
    return true;
  }

  std::optional<spikeguard::MicroBatch> next() override {
    const std::int64_t batch = drawn_ / settings_.accumulation;
    const std::int64_t share = (rank_ * settings_.accumulation) + (drawn_ % settings_.accumulation);
    const std::int64_t shares = ranks_ * settings_.accumulation;
    const std::int64_t first = share * settings_.batch_size / shares;
    const std::int64_t count = ((share + 1) * settings_.batch_size / shares) - first;
    const std::uint64_t faults = faults_at(drills_, batch, static_cast<int>(rank_));
    ++drawn_;

    std::seed_seq seeds{seed_, seed_ >> 32, batch, batch >> 32};
    std::mt19937_64 random(seeds);
    random.discard(first);
    const auto windows = torch::empty({count, settings_.context + 1}, torch::kByte);
    const std::span bytes(static_cast<char*>(windows.data_ptr()), windows.numel());
    offsets_.clear();
    for (std::int64_t sample = 0; sample < count; ++sample) {
      offsets_.push_back(first_ + static_cast<std::int64_t>(random() % starts_));
      text_.read(offsets_.back(), bytes.subspan(sample * windows.size(1), windows.size(1)));
    }
    if ((faults & garbage) != 0) {
      std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
    }
    const auto tokens = windows.to(torch::kLong);
    return spikeguard::MicroBatch{tokens.narrow(1, 0, settings_.context),
                                  tokens.narrow(1, 1, settings_.context),
                                  torch::tensor({static_cast<std::int64_t>(faults), drawn_})};
  }

  /// A sample goes by its offset in the text.
  std::vector<std::int64_t> indices() const override { return offsets_; }

  /// The drill is no sample's own.
  static spikeguard::MicroBatch select(const spikeguard::MicroBatch& batch,
                                       std::span<const std::int64_t> places) {
    const auto rows = torch::tensor(std::vector(places.begin(), places.end()));
    return {batch[0].index_select(0, rows), batch[1].index_select(0, rows), batch[2]};
  }

 private:
  Text& text_;
  const Settings& settings_;
  std::vector<Drill> drills_;
  std::int64_t rank_;
  std::int64_t ranks_;
  std::int64_t seed_;
  std::int64_t first_ = 0;
  std::int64_t starts_ = 0;
  std::int64_t drawn_ = 0;
  std::vector<std::int64_t> offsets_;
};

}  // namespace example
