#include <iostream>

#include "commands/commands.hpp"
#include "flags/exit_code.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {

int ConvertCommand::run() const {
  logs::ReadOptions options = read;
  options.on_note = note;
  logs::LogReader reader(log, options);
  logs::write_converted(reader, std::cout);
  return exit_done;
}

}  // namespace spikeguard::cli
