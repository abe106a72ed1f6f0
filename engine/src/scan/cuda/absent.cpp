#include "scan/backends.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::scanning {

const std::string& CudaScan::obstacle() {
  static const std::string found = "spikeguard was built without SPIKEGUARD_CUDA";
  return found;
}

std::unique_ptr<CudaScan> CudaScan::create() {
  throw InputError("cannot scan CUDA memory: " + obstacle());
}

}  // namespace spikeguard::scanning
