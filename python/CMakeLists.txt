if(NOT SPIKEGUARD_CLI)
  message(FATAL_ERROR "SPIKEGUARD_PYTHON needs SPIKEGUARD_CLI: the package ships the command.")
endif()

# From Python 3.12 on the extensions keep to the stable ABI, so one build serves all later versions.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/spikeguard)

function(spikeguard_extension target name)
  nanobind_add_module(${target} STABLE_ABI NB_DOMAIN spikeguard${name} NB_SUPPRESS_WARNINGS NOMINSIZE
    ${ARGN})
  spikeguard_glue_target(${target})
  # PyTorch brings its own fmt, nlohmann_json and parts of std::filesystem into the process, and its
  # libstdc++ may be older than the compiler's. Ours must not meet them. With --as-needed, only the
  # scanner loads an OpenMP runtime.
  target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL,--as-needed)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${package})
endfunction()

spikeguard_extension(spikeguard_python_scanner _scanner src/scanner_module.cpp)
target_link_libraries(spikeguard_python_scanner PRIVATE spikeguard_engine)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/scanner_module.cpp$")
spikeguard_extension(spikeguard_python _engine ${sources})
target_compile_definitions(spikeguard_python PRIVATE SPIKEGUARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(spikeguard_python PRIVATE spikeguard_analysis spikeguard_detail)
add_dependencies(spikeguard_python spikeguard_python_scanner)

if(SKBUILD)
  include(Wheel.cmake)
  return()
endif()

# Links make the build folder's package importable, and keep it current without a rebuild.
file(MAKE_DIRECTORY ${package}/_bin)
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/spikeguard spikeguard/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/spikeguard/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin/spikeguard ${package}/_bin/spikeguard SYMBOLIC)
