# A project for scripts/check-install, which names the components to ask for.
cmake_minimum_required(VERSION 3.25)
project(engine_only LANGUAGES CXX)

find_package(spikeguard 0.1 REQUIRED ${COMPONENTS})

add_executable(engine_only main.cpp)
target_link_libraries(engine_only PRIVATE spikeguard::engine)
