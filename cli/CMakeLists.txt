find_package(CLI11 REQUIRED)

# The guard's flags and the exit codes, which spikeguard-train shares.
add_library(spikeguard_flags STATIC src/flags.cpp)
spikeguard_glue_target(spikeguard_flags)
target_include_directories(spikeguard_flags PUBLIC include)
target_link_libraries(spikeguard_flags
  PUBLIC spikeguard_engine CLI11::CLI11 PRIVATE spikeguard_detail)

add_executable(spikeguard_command src/commands.cpp src/main.cpp src/terminal.cpp)
spikeguard_glue_target(spikeguard_command)
set_target_properties(spikeguard_command PROPERTIES OUTPUT_NAME spikeguard)
target_compile_definitions(spikeguard_command PRIVATE SPIKEGUARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(spikeguard_command PRIVATE spikeguard_logged_run spikeguard_flags)

# CLI11 is slow to compile, and slower to optimize.
set_source_files_properties(src/flags.cpp src/main.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O0)
