#include "commands/input_file.hpp"

#include "record/exclusion_file.hpp"
#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"
#include "storage/files.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {

ExclusionRecord read_with_notes(const std::filesystem::path& file) {
  ExclusionRecord record = read_exclusions(file);
  for (const std::string& warning : record.warnings) note(warning);
  return record;
}

}  // namespace spikeguard::cli
