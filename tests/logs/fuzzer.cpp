// A libFuzzer target for every reader. scripts/fuzz-logs builds and runs it.
#include <cstdint>

#include "logs/any_bytes.hpp"
#include "spikeguard/detail/event_file.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  spikeguard::logs::test::read_any_bytes(bytes, size);
  // In a file, the checksums keep changed events from their parser.
  spikeguard::scalars_of_event(bytes);
  return 0;
}
