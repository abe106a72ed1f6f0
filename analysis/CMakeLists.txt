add_subdirectory(src/logs)

# Replay and tune on series in memory, which the Python package shares.
file(GLOB sources CONFIGURE_DEPENDS src/analysis/*.cpp src/report/*.cpp)
list(FILTER sources EXCLUDE REGEX "/assets\\.cpp$")
include(src/report/Report.cmake)
spikeguard_embed_report(spikeguard_assets)
add_library(spikeguard_analysis STATIC ${sources} $<TARGET_OBJECTS:spikeguard_assets>)
spikeguard_target(spikeguard_analysis)
target_include_directories(spikeguard_analysis PUBLIC include src ../cli/src)
target_link_libraries(spikeguard_analysis PUBLIC spikeguard_internals)
