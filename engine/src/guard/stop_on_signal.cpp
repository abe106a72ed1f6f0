#include "spikeguard/stop_on_signal.hpp"

#include <array>
#include <atomic>
#include <csignal>

namespace spikeguard {
namespace {

constexpr std::array stop_signals{SIGTERM, SIGUSR1};

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): a handler has no argument
std::atomic<Guard*> guard_to_stop = nullptr;

void ask_to_stop(int /*signal*/) {
  if (Guard* guard = guard_to_stop.load()) guard->request_stop();
}

}  // namespace

struct StopOnSignal::Earlier {
  Guard* guard = nullptr;
  std::array<struct sigaction, stop_signals.size()> actions{};
};

StopOnSignal::StopOnSignal(Guard& guard) : earlier_(std::make_unique<Earlier>()) {
  earlier_->guard = guard_to_stop.exchange(&guard);
  struct sigaction action{};
  action.sa_handler = ask_to_stop;
  action.sa_flags = SA_RESTART;
  for (std::size_t i = 0; i < stop_signals.size(); ++i) {
    ::sigaction(stop_signals[i], &action, &earlier_->actions[i]);
  }
}

StopOnSignal::~StopOnSignal() {
  for (std::size_t i = 0; i < stop_signals.size(); ++i) {
    ::sigaction(stop_signals[i], &earlier_->actions[i], nullptr);
  }
  guard_to_stop = earlier_->guard;
}

}  // namespace spikeguard
