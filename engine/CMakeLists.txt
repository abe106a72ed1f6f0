find_package(Boost 1.74 CONFIG REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/scan/[^/]+$")
add_library(spikeguard_engine STATIC ${sources})
add_library(spikeguard::engine ALIAS spikeguard_engine)
spikeguard_target(spikeguard_engine)
target_include_directories(spikeguard_engine
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(spikeguard_engine PRIVATE
  $<BUILD_INTERFACE:Boost::headers> $<BUILD_INTERFACE:Eigen3::Eigen>
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> fmt::fmt Threads::Threads ZLIB::ZLIB)

include(src/scan/Scan.cmake)

# The engine with what spikeguard/detail/ needs, for the other parts of this project.
add_library(spikeguard_detail INTERFACE)
target_link_libraries(spikeguard_detail INTERFACE
  spikeguard_engine Boost::headers nlohmann_json::nlohmann_json fmt::fmt Threads::Threads)

# The engine with its private headers, for its own tests alone.
add_library(spikeguard_internals INTERFACE)
target_include_directories(spikeguard_internals INTERFACE src)
target_link_libraries(spikeguard_internals INTERFACE spikeguard_detail Eigen3::Eigen)
