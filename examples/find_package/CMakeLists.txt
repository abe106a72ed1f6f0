cmake_minimum_required(VERSION 3.25)
project(my_training LANGUAGES CXX)

find_package(spikeguard 0.2 REQUIRED COMPONENTS mpi torch)

add_executable(train ../own_loop.cpp)
target_link_libraries(train PRIVATE spikeguard::mpi spikeguard::torch)

add_executable(recover ../recover.cpp)
target_link_libraries(recover PRIVATE spikeguard::mpi spikeguard::torch)
