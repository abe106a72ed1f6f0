if(NOT SPIKEGUARD_HAS_MPI)
  return()
endif()

spikeguard_test_program(mpi_tests *_test.cpp)
target_include_directories(mpi_tests PRIVATE ${PROJECT_SOURCE_DIR}/mpi/src)
target_link_libraries(mpi_tests PRIVATE spikeguard_mpi spikeguard_test_main)
foreach(ranks 1 2 4)
  spikeguard_mpi_test(mpi_on_${ranks} ${ranks} mpi_tests)
endforeach()
spikeguard_mpi_test(mpi_past_2_gb 2 mpi_tests --run_test=mpi_communicator/moves_more_than_2_gb)

# test_mpi_faults.py runs it.
spikeguard_test_program(mpi_scenarios scenarios.cpp)
target_link_libraries(mpi_scenarios PRIVATE spikeguard_mpi)
