#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstring>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "spikeguard/communicator.hpp"

namespace spikeguard::test {

/// The ranks did not make the same collectives. On a real job this would be a hang.
class CollectiveMismatch : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

/// Where the threads of one job meet. The running rank holds `turn`, and gives it up only here.
class ThreadJob {
 public:
  explicit ThreadJob(int ranks) : offered_(ranks) {}

  std::mutex turn;

  int size() const { return static_cast<int>(offered_.size()); }
  std::size_t collectives() const { return collectives_; }
  const std::string& mismatch() const { return mismatch_; }

  std::vector<std::string> exchange(int rank, const std::string& call, std::string_view bytes) {
    if (arrived_ > 0 && call != call_) {
      fail("rank " + std::to_string(rank) + " is in " + call + ", others are in " + call_);
    }
    call_ = call;
    offered_[rank] = bytes;
    const std::size_t round = collectives_;
    if (++arrived_ == size() && mismatch_.empty()) {
      shared_ = offered_;
      arrived_ = 0;
      ++collectives_;
      changed_.notify_all();
    }
    changed_.wait(turn, [&] { return collectives_ > round || left_ >= 0 || !mismatch_.empty(); });
    if (collectives_ > round) return shared_;
    fail("rank " + std::to_string(left_) + " left while others are in " + call);
    throw CollectiveMismatch(mismatch_);
  }

  void leave(int rank) {
    if (left_ < 0) left_ = rank;
    changed_.notify_all();
  }

 private:
  void fail(const std::string& reason) {
    if (mismatch_.empty()) mismatch_ = reason;
    changed_.notify_all();
  }

  std::condition_variable_any changed_;
  std::vector<std::string> offered_;
  std::vector<std::string> shared_;
  std::string call_;
  std::string mismatch_;
  std::size_t collectives_ = 0;
  int arrived_ = 0;
  int left_ = -1;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(ThreadJob& job, int rank) : job_(job), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return job_.size(); }
  std::size_t collectives() const { return job_.collectives(); }

  void sum(std::span<double> values) override {
    const auto parts =
        job_.exchange(rank_, "a sum of " + std::to_string(values.size()),
                      {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = 0;
      for (const auto& part : parts) {
        double term = 0;
        std::memcpy(&term, part.data() + i * sizeof term, sizeof term);
        values[i] += term;
      }
    }
  }

  std::vector<std::string> all_gather(std::string_view bytes) override {
    return job_.exchange(rank_, "all_gather", bytes);
  }

 private:
  ThreadJob& job_;
  int rank_;
};

/// How many sums and all-gathers a communicator from `run_ranks` has made so far.
inline std::size_t collectives(const Communicator& communicator) {
  return dynamic_cast<const ThreadCommunicator&>(communicator).collectives();
}

/// Runs `body` as each rank of a job, and returns the number of collectives. The ranks are threads
/// that take turns, changing only at a collective, so `body` may use test macros and shared
/// variables. Rethrows the first exception that left a rank, else throws CollectiveMismatch if the
/// ranks' collectives differed.
inline std::size_t run_ranks(int ranks, const std::function<void(Communicator&)>& body) {
  ThreadJob job(ranks);
  std::exception_ptr first_failure;
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      const std::lock_guard turn(job.turn);
      try {
        ThreadCommunicator communicator(job, rank);
        body(communicator);
      } catch (...) {
        if (!first_failure) first_failure = std::current_exception();
      }
      job.leave(rank);
    });
  }
  threads.clear();
  if (first_failure) std::rethrow_exception(first_failure);
  if (!job.mismatch().empty()) throw CollectiveMismatch(job.mismatch());
  return job.collectives();
}

}  // namespace spikeguard::test
