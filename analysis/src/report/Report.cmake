# The report's page and its plotting library are built into the command.
function(spikeguard_embed_report target)
  find_program(SPIKEGUARD_PLOTLY_PYTHON NAMES ${Python_EXECUTABLE} python3 python)
  execute_process(
    COMMAND ${SPIKEGUARD_PLOTLY_PYTHON} -c
      "import importlib.util as u; print(u.find_spec('plotly').submodule_search_locations[0])"
    OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_file(SPIKEGUARD_PLOTLY_JS plotly.min.js
    HINTS ${package} PATHS /usr/lib/python3/dist-packages/plotly PATH_SUFFIXES package_data
    DOC "The plotly.min.js that reports are drawn with")

  file(GLOB inputs ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/page/*)
  set(definitions SPIKEGUARD_PAGE_FOLDER="${CMAKE_CURRENT_FUNCTION_LIST_DIR}/page")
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

  add_library(${target} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/assets.cpp)
  spikeguard_glue_target(${target})
  target_compile_definitions(${target} PRIVATE ${definitions} SPIKEGUARD_ASSETS_HASH="${hashes}")
  target_compile_options(${target} PRIVATE -fno-lto)
endfunction()
