#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

namespace spikeguard::probes {

/// Where in the model something ran. The fields mean what those of a Finding do.
struct Place {
  std::string module;
  bool exact = false;
  std::string after;
};

/// Remembers which forward operator made each autograd node, by the nodes' sequence numbers.
class Timeline {
 public:
  struct Entry {
    std::uint64_t first_node;
    /// Empty for a node made between operators, as a custom Function's is.
    std::string op;
    Place place;
  };

  /// Nodes from `first_node` on belong here, until the next call.
  void mark(std::uint64_t first_node, std::string_view op, const Place& place);
  /// Null for a node that is older than what is remembered.
  const Entry* find(std::uint64_t node) const;

 private:
  std::deque<Entry> entries_;
};

}  // namespace spikeguard::probes
