if(NOT SPIKEGUARD_HAS_TORCH OR NOT SPIKEGUARD_HAS_MPI)
  return()
endif()
# test_adapters.py runs it beside python_runs.py.
find_package(nlohmann_json 3.11 REQUIRED)
spikeguard_test_program(libtorch_runs libtorch_runs.cpp)
target_link_libraries(libtorch_runs PRIVATE
  spikeguard::torch spikeguard::mpi nlohmann_json::nlohmann_json)
