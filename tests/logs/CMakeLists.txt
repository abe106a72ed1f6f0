if(NOT TARGET spikeguard_logs)
  return()
endif()

find_package(ZLIB REQUIRED)
spikeguard_test_program(logs_tests *_test.cpp)
target_link_libraries(logs_tests PRIVATE spikeguard_logs spikeguard_test_main ZLIB::ZLIB)
add_test(NAME logs COMMAND logs_tests)

# Only scripts/fuzz-logs builds this, with Clang and the flags that it needs.
add_executable(logs_fuzzer EXCLUDE_FROM_ALL fuzzer.cpp)
spikeguard_target(logs_fuzzer)
target_include_directories(logs_fuzzer PRIVATE ..)
target_link_libraries(logs_fuzzer PRIVATE spikeguard_logs -fsanitize=fuzzer)
