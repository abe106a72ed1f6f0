find_package(Eigen3 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS
  src/detector/*.cpp src/exclusions/*.cpp src/guard/*.cpp src/storage/*.cpp src/support/*.cpp)
add_library(spikeguard_engine STATIC ${sources})
add_library(spikeguard::engine ALIAS spikeguard_engine)
spikeguard_target(spikeguard_engine)
target_include_directories(spikeguard_engine
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(spikeguard_engine PRIVATE
  $<BUILD_INTERFACE:Eigen3::Eigen> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  fmt::fmt Threads::Threads ZLIB::ZLIB)

include(src/scan/Scan.cmake)

# The engine with its private headers, for the command, the binding, tests and benchmarks.
add_library(spikeguard_internals INTERFACE)
target_include_directories(spikeguard_internals INTERFACE src)
target_link_libraries(spikeguard_internals INTERFACE
  spikeguard_engine Eigen3::Eigen nlohmann_json::nlohmann_json fmt::fmt Threads::Threads)
