#include "scan/backends.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::scanning {

bool CudaScan::available() { return false; }

std::unique_ptr<CudaScan> CudaScan::create() {
  throw InputError("cannot scan CUDA memory: spikeguard was built without SPIKEGUARD_CUDA");
}

}  // namespace spikeguard::scanning
