#pragma once

#include <stdexcept>

namespace spikeguard {

/// The base of everything that spikeguard throws. The programs exit with code 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad option, or a file that cannot be used. The programs exit with code 2.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A rank failed or left early. Thrown on every rank that is still there, naming that rank.
class RankFailure : public Error {
 public:
  using Error::Error;
};

}  // namespace spikeguard
