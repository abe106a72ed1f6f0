#pragma once

#include <cfenv>

namespace spikeguard::scanning {

/// Puts this thread into the default floating-point mode while it lives. A program linked with
/// -ffast-math reads subnormal numbers as zero, and its threads need not agree on that.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_{};
};

}  // namespace spikeguard::scanning
