find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS unit_test_framework)

# One Boost.Test program from the files that match the patterns.
function(spikeguard_test_program name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${name} ${sources})
  spikeguard_target(${name})
  # Test code takes far longer to optimise than to run.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name} PRIVATE
    SPIKEGUARD_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
  target_link_libraries(${name} PRIVATE Boost::unit_test_framework)
endfunction()

# A test that runs a program under mpirun on this host. Further arguments go to the program.
function(spikeguard_mpi_test name ranks target)
  add_test(NAME ${name}
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:${target}> ${ARGN})
  file(STRINGS ${PROJECT_SOURCE_DIR}/scripts/lib/one_host.env settings REGEX "^[A-Z]")
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${settings}" PROCESSORS ${ranks} TIMEOUT 300)
endfunction()

add_library(spikeguard_test_main OBJECT support/main.cpp)
spikeguard_target(spikeguard_test_main)
target_link_libraries(spikeguard_test_main PUBLIC Boost::unit_test_framework)

# Each folder with a CMakeLists.txt is a suite, and returns early where its part is not built.
file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt engine/*/CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
