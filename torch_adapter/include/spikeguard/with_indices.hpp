#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <torch/data/datasets/base.h>

namespace spikeguard {

/// A batch as it was, with the indices of its samples in their dataset.
template <class Batch>
struct Indexed : Batch {
  std::vector<std::int64_t> indices;
};

/// What `with_indices` returns.
template <class Dataset>
class WithIndices
    : public torch::data::datasets::BatchDataset<WithIndices<Dataset>,
                                                 Indexed<typename Dataset::BatchType>> {
 public:
  explicit WithIndices(Dataset dataset) : dataset_(std::move(dataset)) {}

  Indexed<typename Dataset::BatchType> get_batch(at::ArrayRef<std::size_t> indices) override {
    return {dataset_.get_batch(indices), {indices.begin(), indices.end()}};
  }
  std::optional<std::size_t> size() const override { return dataset_.size(); }

 private:
  Dataset dataset_;
};

/// Lets `recover` record a broken sample by its index, whatever the sampler. Wrap the dataset last:
///
///     make_data_loader(with_indices(dataset.map(Stack<>())), options)
template <class Dataset>
WithIndices<Dataset> with_indices(Dataset dataset) {
  return WithIndices<Dataset>(std::move(dataset));
}

}  // namespace spikeguard
