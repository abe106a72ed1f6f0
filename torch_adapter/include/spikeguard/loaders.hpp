#pragma once

#include <cstdint>
#include <iterator>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace at {
class Tensor;
}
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

template <class Loader>
concept StockLoader = requires(Loader& loader) {
  typename Loader::BatchRequestType;
  loader.options().workers;
};

std::uint32_t checksum_of_some(const at::Tensor& tensor);

/// One for each tensor and whole number in an item.
template <class Item>
void add_checksums(const Item& item, std::vector<std::uint32_t>& checksums) {
  if constexpr (std::is_same_v<Item, at::Tensor>) {
    checksums.push_back(checksum_of_some(item));
  } else if constexpr (std::is_integral_v<Item>) {
    checksums.push_back(static_cast<std::uint32_t>(item));
  } else if constexpr (requires { &item.data, &item.target; }) {
    add_checksums(item.data, checksums);
    add_checksums(item.target, checksums);
  } else if constexpr (requires { &item.first, &item.second; }) {
    add_checksums(item.first, checksums);
    add_checksums(item.second, checksums);
  } else if constexpr (requires {
                         requires std::is_same_v<Item, std::vector<typename Item::value_type>>;
                       }) {
    for (std::size_t i = 0; i < item.size() && i < 256; ++i) add_checksums(item[i], checksums);
  }
}

// A stock loader refuses to start again while its workers still hold batches.
template <class Loader>
void drop_prefetched(Loader& loader) {
  if constexpr (StockLoader<Loader>) {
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

  static constexpr bool is_stock = StockLoader<Range>;

  explicit LoaderPass(Loader&& loader) : loader_(std::forward<Loader>(loader)) {}

  void restart() {
    iterator_.reset();
    ended_ = false;
    drop_prefetched(pointee(loader_));
  }

  /// 0 if the loader does not say.
  std::int64_t batch_size() {
    if constexpr (is_stock) return static_cast<std::int64_t>(pointee(loader_).options().batch_size);
    return 0;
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

  // The samples in one of this rank's batches; 0 if that is not known.
  std::int64_t batch_size = 0;
  bool items_are_numbers = false;
  // How many checkpoints had been loaded when it was placed.
  std::optional<std::int64_t> placed_after_loads;
  // Checksums of the epoch's first items. None for a loader that is known to find its place.
  std::vector<std::vector<std::uint32_t>> first_items;
};

/// Draws `count` items of a loader as one batch.
template <class Loader>
class LoaderCursor final : public BatchCursor {
 public:
  LoaderCursor(Loader&& loader, int count) : pass_(std::forward<Loader>(loader)), count_(count) {
    batch_size = pass_.batch_size() * count;
    items_are_numbers = std::is_integral_v<typename LoaderPass<Loader>::Item>;
  }

  bool place(std::int64_t epoch, std::int64_t batch) override {
    pass_.restart();
    first_items.clear();
    items_to_note_ = 0;
    if (pass_.seek(epoch, batch * count_)) return true;
    items_to_note_ = LoaderPass<Loader>::is_stock ? 0 : 2;
    for (std::int64_t item = 0; item < batch * count_; ++item) {
      // The last batch of an epoch may be short.
      if (!pass_.advance()) return item > (batch - 1) * count_;
      if (first_items.size() < items_to_note_)
        add_checksums(pass_.item(), first_items.emplace_back());
    }
    return true;
  }

  bool draw() override {
    items.clear();
    while (std::ssize(items) < count_ && pass_.advance()) {
      items.push_back(pass_.item());
      if (first_items.size() < items_to_note_)
        add_checksums(items.back(), first_items.emplace_back());
    }
    return !items.empty();
  }

  std::vector<typename LoaderPass<Loader>::Item> items;

 private:
  LoaderPass<Loader> pass_;
  int count_;
  std::size_t items_to_note_ = 0;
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
