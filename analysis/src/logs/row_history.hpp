#pragma once

#include <cstdint>
#include <vector>

#include "analysis/log_reader.hpp"
#include "logs/record.hpp"

namespace spikeguard::logs {

/// Remembers the rows of a followed log. Loggers write a file anew to add a column or to go back
/// to a checkpoint, and the rows that it still has must not be reported twice.
class RowHistory {
 public:
  /// The file is about to be read again from its start.
  void rewind() { read_ = 0; }

  /// There is nothing more in the file for now, so the rows not met again are gone.
  void reached_end() {
    if (read_ == digests_.size()) return;
    digests_.resize(read_);
    went_back_ = true;
  }

  /// Marks the first new row after some were lost as a restart.
  bool is_new(Row& row) {
    std::uint64_t digest = mixed(0, static_cast<double>(row.step));
    for (const auto& value : {row.loss, row.grad_norm}) digest = mixed(digest, value.value_or(0));
    for (const auto& value : row.signals) digest = mixed(digest, value.value_or(0));
    if (read_ < digests_.size() && digests_[read_] == digest) {
      ++read_;
      return false;
    }
    reached_end();
    row.restart = row.restart || went_back_;
    went_back_ = false;
    digests_.push_back(digest);
    ++read_;
    return true;
  }

 private:
  std::vector<std::uint64_t> digests_;
  std::size_t read_ = 0;
  bool went_back_ = false;
};

}  // namespace spikeguard::logs
