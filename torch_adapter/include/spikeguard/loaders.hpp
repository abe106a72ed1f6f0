#pragma once

#include <cstdint>
#include <iterator>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace spikeguard {
class GuardedModel;
}

// How TorchGuard and the trainer walk over a user's loader. Nothing here is for direct use.
namespace spikeguard::detail {

template <class Loader>
auto& pointee(Loader& loader) {
  if constexpr (requires { std::begin(loader); }) {
    return loader;
  } else {
    return *loader;
  }
}

// A stock loader refuses to start again while its workers still hold batches.
template <class Loader>
void drop_prefetched(Loader& loader) {
  if constexpr (requires {
                  typename Loader::BatchRequestType;
                  loader.options().workers;
                }) {
    struct Access : Loader {
      using Loader::shuttle_;
    };
    (loader.*&Access::shuttle_).drain();
  }
}

/// One pass over a range, or over a pointer to one. `Loader` is a reference unless it is owned.
template <class Loader>
class LoaderPass {
  using Range = std::remove_reference_t<decltype(pointee(std::declval<Loader&>()))>;
  using Iterator = decltype(std::begin(std::declval<Range&>()));

 public:
  using Item = std::remove_cvref_t<decltype(*std::declval<Iterator&>())>;

  explicit LoaderPass(Loader&& loader) : loader_(std::forward<Loader>(loader)) {}

  void restart() {
    iterator_.reset();
    ended_ = false;
    drop_prefetched(pointee(loader_));
  }

  /// After `restart`. False if the loader cannot seek.
  bool seek([[maybe_unused]] std::int64_t epoch, [[maybe_unused]] std::int64_t items) {
    if constexpr (requires(Range& range) { range.seek(epoch, items); }) {
      pointee(loader_).seek(epoch, items);
      return true;
    }
    return false;
  }

  bool advance() {
    if (ended_) return false;
    if (iterator_) {
      ++*iterator_;
    } else {
      iterator_.emplace(std::begin(pointee(loader_)));
    }
    ended_ = *iterator_ == std::end(pointee(loader_));
    return !ended_;
  }

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only after `advance`
  Item item() { return **iterator_; }

 private:
  Loader loader_;
  std::optional<Iterator> iterator_;
  bool ended_ = false;
};

/// What the guard needs from a loop over one epoch.
class BatchCursor {
 public:
  BatchCursor() = default;
  BatchCursor(const BatchCursor&) = delete;
  BatchCursor& operator=(const BatchCursor&) = delete;
  virtual ~BatchCursor() = default;

  /// Goes to just before a batch of an epoch. False if the data ends earlier.
  virtual bool place(std::int64_t epoch, std::int64_t batch) = 0;
  virtual bool draw() = 0;

  // How many checkpoints had been loaded when it was placed.
  std::optional<std::int64_t> placed_after_loads;
};

/// Draws `count` items of a loader as one batch.
template <class Loader>
class LoaderCursor final : public BatchCursor {
 public:
  LoaderCursor(Loader&& loader, int count) : pass_(std::forward<Loader>(loader)), count_(count) {}

  bool place(std::int64_t epoch, std::int64_t batch) override {
    pass_.restart();
    if (pass_.seek(epoch, batch * count_)) return true;
    for (std::int64_t item = 0; item < batch * count_; ++item) {
      // The last batch of an epoch may be short.
      if (!pass_.advance()) return item > (batch - 1) * count_;
    }
    return true;
  }

  bool draw() override {
    items.clear();
    while (std::ssize(items) < count_ && pass_.advance()) items.push_back(pass_.item());
    return !items.empty();
  }

  std::vector<typename LoaderPass<Loader>::Item> items;

 private:
  LoaderPass<Loader> pass_;
  int count_;
};

/// Lets a range-based `for` run over anything that has `bool next(bool first)` and `current()`.
template <class Loop>
class LoopIterator {
 public:
  explicit LoopIterator(Loop& loop) : loop_(&loop), more_(loop.next(true)) {}

  decltype(auto) operator*() const { return loop_->current(); }
  LoopIterator& operator++() {
    more_ = loop_->next(false);
    return *this;
  }
  bool operator==(std::default_sentinel_t /*end*/) const { return !more_; }

 private:
  Loop* loop_;
  bool more_;
};

class Epochs {
 public:
  Epochs(GuardedModel& model, std::int64_t count) : model_(&model), count_(count) {}

  LoopIterator<Epochs> begin() { return LoopIterator<Epochs>(*this); }
  static std::default_sentinel_t end() { return {}; }
  bool next(bool first);
  std::int64_t current() const { return epoch_; }

 private:
  GuardedModel* model_;
  std::int64_t count_;
  std::int64_t epoch_ = 0;
};

/// Draws until there is a batch to train on. False when the loop ends.
bool draw_batch(GuardedModel& model, BatchCursor& cursor, bool first);

template <class Loader, bool grouped>
class Batches {
 public:
  Batches(GuardedModel& model, Loader&& loader, int count)
      : model_(&model), cursor_(std::forward<Loader>(loader), count) {}

  LoopIterator<Batches> begin() { return LoopIterator<Batches>(*this); }
  static std::default_sentinel_t end() { return {}; }
  bool next(bool first) { return draw_batch(*model_, cursor_, first); }
  auto& current() {
    if constexpr (grouped) {
      return cursor_.items;
    } else {
      return cursor_.items.front();
    }
  }

 private:
  GuardedModel* model_;
  LoaderCursor<Loader> cursor_;
};

}  // namespace spikeguard::detail
