# These change the whole process, so each is a program of its own.
spikeguard_test_program(scan_resource_tests resource_test.cpp)
target_link_libraries(scan_resource_tests PRIVATE spikeguard_internals spikeguard_test_main)
add_test(NAME scan_resources COMMAND scan_resource_tests)

add_executable(scan_fast_math fast_math.cpp)
set_target_properties(scan_fast_math PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(scan_fast_math PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(scan_fast_math PRIVATE -O3 -ffast-math)
target_link_options(scan_fast_math PRIVATE -ffast-math)
target_link_libraries(scan_fast_math PRIVATE spikeguard::engine)
add_test(NAME scan_fast_math COMMAND scan_fast_math)
