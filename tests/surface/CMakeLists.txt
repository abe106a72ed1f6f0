# These programs see only the public headers, as a user's do.
spikeguard_test_program(surface_engine *engine_test.cpp)
target_link_libraries(surface_engine PRIVATE spikeguard::engine spikeguard_test_main)
add_test(NAME surface_engine COMMAND surface_engine)

if(NOT SPIKEGUARD_HAS_MPI)
  return()
endif()
spikeguard_test_program(surface_mpi *mpi_test.cpp)
target_link_libraries(surface_mpi PRIVATE spikeguard::mpi spikeguard_test_main)
spikeguard_mpi_test(surface_mpi_2 2 surface_mpi)

if(NOT SPIKEGUARD_HAS_TORCH)
  return()
endif()
spikeguard_test_program(surface_libtorch *libtorch_test.cpp)
# LibTorch's headers are most of the cost of each file, so they are read once.
set_target_properties(surface_libtorch PROPERTIES UNITY_BUILD ON)
target_link_libraries(surface_libtorch PRIVATE
  spikeguard::torch spikeguard::mpi spikeguard_test_main)
spikeguard_mpi_test(surface_libtorch_1 1 surface_libtorch)
spikeguard_mpi_test(surface_libtorch_2 2 surface_libtorch --run_test=stored_libtorch/an_own_loop*)
