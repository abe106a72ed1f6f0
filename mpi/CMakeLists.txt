file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
add_library(spikeguard_mpi STATIC ${sources})
add_library(spikeguard::mpi ALIAS spikeguard_mpi)
spikeguard_target(spikeguard_mpi)
target_include_directories(spikeguard_mpi
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(spikeguard_mpi PUBLIC spikeguard_engine MPI::MPI_CXX)
