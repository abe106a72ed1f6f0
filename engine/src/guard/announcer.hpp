#pragma once

#include <bit>
#include <cstdint>
#include <exception>
#include <string>

#include <fmt/format.h>

#include "decide/wording.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {

/// Calls the option `on_event`, which must never end the run. No call is collective.
class Announcer {
 public:
  Announcer(const Communicator& communicator, const GuardOptions& options)
      : communicator_(communicator), options_(options) {}

  void announce(const Verdict& verdict) {
    for (const Event& event : verdict.events) announce(with_its_reason(event, verdict));
  }

  void announce(const Event& event) {
    if (!options_.on_event || communicator_.rank() != 0) return;
    std::string failure;
    try {
      options_.on_event(event);
      return;
    } catch (const std::exception& error) {
      failure = error.what();
    } catch (...) {
      failure = "it threw something that is no std::exception";
    }
    // A webhook that is down fails each time.
    if (!std::has_single_bit(++failures_)) return;
    detail::report(
        communicator_, options_,
        fmt::format("on_event failed for batch {}{}, and the run goes on: {}", event.batch,
                    failures_ == 1 ? "" : fmt::format(" ({} times so far)", failures_),
                    printable(failure)));
  }

 private:
  const Communicator& communicator_;
  const GuardOptions& options_;
  std::uint64_t failures_ = 0;
};

}  // namespace spikeguard
