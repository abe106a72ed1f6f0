if(NOT SPIKEGUARD_HAS_TORCH OR NOT SPIKEGUARD_HAS_MPI)
  return()
endif()
spikeguard_test_program(training_tests *.cpp)
target_link_libraries(training_tests PRIVATE spikeguard::torch spikeguard::mpi spikeguard_test_main)
spikeguard_mpi_test(training_1 1 training_tests)
spikeguard_mpi_test(training_2 2 training_tests)
# The spike cases are for one rank or two: on more, a rank's limit is wider after four values.
spikeguard_mpi_test(training_4 4 training_tests --run_test=!spike_cases)
