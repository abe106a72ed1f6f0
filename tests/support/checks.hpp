#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>

#include <boost/test/unit_test.hpp>

namespace spikeguard::test {

inline void put_file(const std::filesystem::path& file, std::string_view content) {
  std::ofstream(file, std::ios::binary) << content;
}

inline std::string get_file(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw std::runtime_error("cannot read " + file.string());
  return {std::istreambuf_iterator<char>(stream), {}};
}

/// Passes if `action` throws an `Exception` whose message holds `words`.
template <class Exception, class Action>
boost::test_tools::predicate_result throws_saying(std::string_view words, Action action) {
  boost::test_tools::predicate_result result(false);
  try {
    action();
    result.message() << "nothing was thrown";
  } catch (const Exception& error) {
    result = std::string_view(error.what()).find(words) != std::string_view::npos;
    result.message() << "wanted \"" << words << "\" in: " << error.what();
  }
  return result;
}

}  // namespace spikeguard::test
