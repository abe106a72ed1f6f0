#include "commands/input_file.hpp"

#include "exclusions/exclusion_file.hpp"
#include "spikeguard/errors.hpp"
#include "storage/files.hpp"
#include "support/text.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {

std::string read_text_file(const std::filesystem::path& file) {
  try {
    return to_plain_utf8(real_files().read(file));
  } catch (const Error& error) {
    throw InputError(error.what());
  }
}

ExclusionRecord read_with_notes(const std::filesystem::path& file) {
  ExclusionRecord record = read_exclusions(file);
  for (const std::string& warning : record.warnings) note(warning);
  return record;
}

}  // namespace spikeguard::cli
