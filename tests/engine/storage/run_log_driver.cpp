// Lets a Python test steer a RunLog: run_log_driver DIRECTORY BATCH, then one command a line.
//
//     row BATCH LOSS [EVENTS]
//     rewind BATCH
//
// It answers each with "done".

#include <exception>
#include <iostream>
#include <string>

#include "record/run_log.hpp"

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  spikeguard::RunLog log(argv[1], std::stoll(argv[2]), true);
  std::string command;
  for (std::int64_t batch = 0; std::cin >> command >> batch;) {
    if (command == "rewind") {
      log.rewind(batch);
    } else {
      std::string loss;
      std::string events;
      std::getline(std::cin >> loss, events);
      log.write({batch, batch + 1, {{"loss", std::stod(loss)}}, events.erase(0, 1)});
    }
    std::cout << "done\n" << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
