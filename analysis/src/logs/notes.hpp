#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace spikeguard::logs {

/// What the user is told about a log. Warnings wait until the columns have been announced.
class Notes {
 public:
  Notes(std::string log, std::function<void(const std::string&)> sink)
      : log_(std::move(log)), sink_(std::move(sink)) {}

  void say(const std::string& text) const {
    if (sink_) sink_(text);
  }
  /// Only the first warning on each topic is passed on.
  void warn(std::string_view topic, const std::string& text) {
    if (!topics_.emplace(topic).second) return;
    held_.push_back("Warning: " + log_ + ": " + text);
    if (released_) release();
  }
  void warn_cut_off() { warn("cut", "its end is cut off; the unfinished part was left out"); }
  void release() {
    released_ = true;
    for (const std::string& text : std::exchange(held_, {})) say(text);
  }

 private:
  std::string log_;
  std::function<void(const std::string&)> sink_;
  std::set<std::string> topics_;
  std::vector<std::string> held_;
  bool released_ = false;
};

}  // namespace spikeguard::logs
