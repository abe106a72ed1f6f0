find_package(CLI11 REQUIRED)

add_subdirectory(src/logs)

# The guard's flags and the exit codes, which spikeguard-train shares.
file(GLOB sources CONFIGURE_DEPENDS src/flags/*.cpp)
add_library(spikeguard_flags STATIC ${sources})
spikeguard_glue_target(spikeguard_flags)
target_include_directories(spikeguard_flags PUBLIC src)
target_link_libraries(spikeguard_flags PUBLIC spikeguard_engine CLI11::CLI11 PRIVATE spikeguard_internals)

# Replay and tune on series in memory, which the Python package shares.
file(GLOB sources CONFIGURE_DEPENDS src/analysis/*.cpp)
add_library(spikeguard_analysis STATIC ${sources})
spikeguard_target(spikeguard_analysis)
target_include_directories(spikeguard_analysis PUBLIC src)
target_link_libraries(spikeguard_analysis PUBLIC spikeguard_internals)
