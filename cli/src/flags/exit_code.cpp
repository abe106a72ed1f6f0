#include "flags/exit_code.hpp"

#include <algorithm>
#include <cstdio>
#include <new>
#include <string>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard {
namespace {

// A message may have several lines, and may quote a user's file.
void print_failure(std::string_view program, std::string_view message) {
  std::string text = std::string(program) + ": ";
  while (!message.empty()) {
    const std::string_view line = message.substr(0, message.find('\n'));
    text += printable(line) + '\n';
    message.remove_prefix(std::min(message.size(), line.size() + 1));
  }
  std::fflush(stdout);
  std::fputs(text.c_str(), stderr);
}

}  // namespace

int exit_code_of(std::string_view program, const std::function<int()>& body, bool speak) {
  const auto fail = [&](std::string_view message, int code) {
    if (speak) print_failure(program, message);
    return code;
  };
  try {
    return body();
  } catch (const TrainingSpikeException& error) {
    return fail(error.what(), exit_stopped_by_guard);
  } catch (const InputError& error) {
    return fail(error.what(), exit_bad_input);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", exit_failure);
  } catch (const std::exception& error) {
    return fail(error.what(), exit_failure);
  }
}

}  // namespace spikeguard
