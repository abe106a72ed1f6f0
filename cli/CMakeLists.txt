find_package(CLI11 REQUIRED)

# The guard's flags and the exit codes, which spikeguard-train shares.
file(GLOB sources CONFIGURE_DEPENDS src/flags/*.cpp)
add_library(spikeguard_flags STATIC ${sources})
spikeguard_glue_target(spikeguard_flags)
target_include_directories(spikeguard_flags PUBLIC src)
target_link_libraries(spikeguard_flags PUBLIC spikeguard_engine CLI11::CLI11 PRIVATE spikeguard_internals)

# The whole command, behind run_command.hpp.
file(GLOB sources CONFIGURE_DEPENDS src/commands/*.cpp src/terminal/*.cpp)
add_library(spikeguard_commands STATIC
  src/run_command.cpp ${sources})
spikeguard_glue_target(spikeguard_commands)
set_target_properties(spikeguard_commands PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# CLI11 is slow to compile, and slower to optimize.
set_source_files_properties(src/run_command.cpp src/flags/add_guard_flags.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O0)
set_property(SOURCE src/run_command.cpp PROPERTY
  COMPILE_DEFINITIONS SPIKEGUARD_VERSION="${PROJECT_VERSION}")
target_include_directories(spikeguard_commands PUBLIC src)
target_link_libraries(spikeguard_commands PRIVATE
  spikeguard_analysis spikeguard_flags spikeguard_logs)

add_executable(spikeguard_command src/main.cpp)
spikeguard_glue_target(spikeguard_command)
set_target_properties(spikeguard_command PROPERTIES OUTPUT_NAME spikeguard)
target_link_libraries(spikeguard_command PRIVATE spikeguard_commands)
