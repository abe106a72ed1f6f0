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
set_tests_properties(probes PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)

if(SPIKEGUARD_HAS_MPI)
  target_sources(probe_tests PRIVATE two_ranks.cpp)
  target_link_libraries(probe_tests PRIVATE spikeguard::mpi)
  spikeguard_mpi_test(probes_on_2_ranks 2 probe_tests --run_test=two_ranks)
endif()

if(TARGET find_nan)
  add_test(NAME find_nan_example COMMAND find_nan)
  set(origin "NaN in the backward pass of aten::sqrt \\(SqrtBackward0\\) in `compress`")
  set_tests_properties(find_nan_example PROPERTIES
    PASS_REGULAR_EXPRESSION "^${origin}[^\n]*\n[^\n]*batch 0[^\n]*${origin}.*act/head")
endif()
