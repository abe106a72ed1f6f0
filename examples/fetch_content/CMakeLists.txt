cmake_minimum_required(VERSION 3.25)
project(my_training LANGUAGES CXX)

# ON makes a missing dependency an error, where the default would leave that part out.
set(SPIKEGUARD_MPI ON)
set(SPIKEGUARD_TORCH ON)
include(FetchContent)
FetchContent_Declare(spikeguard GIT_REPOSITORY ${SPIKEGUARD_URL} GIT_TAG ${SPIKEGUARD_COMMIT})
FetchContent_MakeAvailable(spikeguard)

add_executable(train ../own_loop.cpp)
target_link_libraries(train PRIVATE spikeguard::mpi spikeguard::torch)

add_executable(recover ../recover.cpp)
target_link_libraries(recover PRIVATE spikeguard::mpi spikeguard::torch)
