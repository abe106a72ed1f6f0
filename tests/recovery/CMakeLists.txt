if(NOT SPIKEGUARD_HAS_TORCH OR NOT SPIKEGUARD_HAS_MPI)
  return()
endif()
# test_drills.py runs it beside python_drills.py.
find_package(nlohmann_json 3.11 REQUIRED)
spikeguard_test_program(libtorch_drills libtorch_drills.cpp)
target_link_libraries(libtorch_drills PRIVATE
  spikeguard::torch spikeguard::mpi nlohmann_json::nlohmann_json)
