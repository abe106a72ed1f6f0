if(NOT SPIKEGUARD_HAS_TORCH)
  return()
endif()

spikeguard_test_program(probe_tests *_test.cpp)
# LibTorch's headers are most of the cost of each file, so they are read once.
set_target_properties(probe_tests PROPERTIES UNITY_BUILD ON)
target_link_libraries(probe_tests PRIVATE spikeguard::torch spikeguard_test_main)
target_include_directories(probe_tests PRIVATE ${PROJECT_SOURCE_DIR}/examples)
# The layout of at::RecordFunction depends on it.
target_compile_definitions(probe_tests PRIVATE NDEBUG)
add_test(NAME probes COMMAND probe_tests)
