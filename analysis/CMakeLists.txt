find_package(Boost 1.74 CONFIG REQUIRED)

add_subdirectory(src/logs)

# Replay, tune and the exclusions, which the Python package links too. It needs no log reader.
file(GLOB sources CONFIGURE_DEPENDS src/exclusions/*.cpp src/replay/*.cpp src/tune/*.cpp)
add_library(spikeguard_analysis STATIC src/output.cpp ${sources})
spikeguard_target(spikeguard_analysis)
target_include_directories(spikeguard_analysis PUBLIC include PRIVATE src)
target_link_libraries(spikeguard_analysis PUBLIC spikeguard_detail)

# The same on a run's files, its story and the report.
file(GLOB sources CONFIGURE_DEPENDS src/run/*.cpp src/story/*.cpp)
add_library(spikeguard_logged_run STATIC
  ${sources} src/report/report.cpp src/report/run_data.cpp $<TARGET_OBJECTS:spikeguard_assets>)
spikeguard_target(spikeguard_logged_run)
target_include_directories(spikeguard_logged_run PRIVATE src)
target_link_libraries(spikeguard_logged_run
  PUBLIC spikeguard_analysis spikeguard_logs PRIVATE Boost::headers)

# The report's page and its plotting library are built in.
find_program(SPIKEGUARD_PLOTLY_PYTHON NAMES ${Python_EXECUTABLE} python3 python)
execute_process(
  COMMAND ${SPIKEGUARD_PLOTLY_PYTHON} -c
    "import importlib.util as u; print(u.find_spec('plotly').submodule_search_locations[0])"
  OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_file(SPIKEGUARD_PLOTLY_JS plotly.min.js
  HINTS ${package} PATHS /usr/lib/python3/dist-packages/plotly PATH_SUFFIXES package_data
  DOC "The plotly.min.js that reports are drawn with")

file(GLOB inputs ${CMAKE_CURRENT_SOURCE_DIR}/src/report/page/*)
set(definitions SPIKEGUARD_PAGE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/src/report/page")
if(SPIKEGUARD_PLOTLY_JS)
  list(APPEND inputs ${SPIKEGUARD_PLOTLY_JS})
  list(APPEND definitions SPIKEGUARD_PLOTLY_JS="${SPIKEGUARD_PLOTLY_JS}")
else()
  message(STATUS "spikeguard: plotly was not found, so `spikeguard report` will need --plotly. "
    "Install it with `pip install plotly`, or set SPIKEGUARD_PLOTLY_JS.")
endif()

# A compiler cache cannot see the files that the assembler reads, so their hashes stand in.
set(hashes "")
foreach(input IN LISTS inputs)
  file(SHA1 ${input} hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA1 hashes "${hashes}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${inputs})

add_library(spikeguard_assets OBJECT src/report/assets.cpp)
spikeguard_glue_target(spikeguard_assets)
target_compile_definitions(spikeguard_assets PRIVATE
  ${definitions} SPIKEGUARD_ASSETS_HASH="${hashes}")
target_compile_options(spikeguard_assets PRIVATE -fno-lto)
