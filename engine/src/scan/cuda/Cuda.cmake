# Settles SPIKEGUARD_CUDA, and adds the kernels to spikeguard_engine.
#
# nvcc runs as a plain command. Enabling CMake's CUDA language would reach every project that
# includes or links this one, and would end the configuration where nvcc refuses the C++ compiler.

find_package(CUDAToolkit 12 QUIET)
set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER}
  --options-file ${CMAKE_CURRENT_LIST_DIR}/nvcc.options)
set(works OFF)
set(advice "Put nvcc 12 or later on the path, or set CUDAToolkit_ROOT.")
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE AND TARGET CUDA::cudart_static)
  if(NOT SPIKEGUARD_WORKING_NVCC STREQUAL "${nvcc}")
    set(probe ${CMAKE_CURRENT_BINARY_DIR}/nvcc_probe)
    file(WRITE ${probe}.cu "#include <span>\n__global__ void probe() {}\n")
    execute_process(COMMAND ${nvcc} -c ${probe}.cu -o ${probe}.o
      RESULT_VARIABLE status OUTPUT_VARIABLE complaint ERROR_VARIABLE complaint)
    set(advice "${CUDAToolkit_NVCC_EXECUTABLE} does not work with this C++ compiler:\n${complaint}")
    if(status EQUAL 0)
      set(SPIKEGUARD_WORKING_NVCC "${nvcc}" CACHE INTERNAL "The command that passed the probe")
    endif()
  endif()
  if(SPIKEGUARD_WORKING_NVCC STREQUAL "${nvcc}")
    set(works ON)
  endif()
endif()
spikeguard_settle(CUDA ${works} "${advice}")
if(NOT works)
  return()
endif()

set(object ${CMAKE_CURRENT_BINARY_DIR}/cuda_scan.o)
add_custom_command(OUTPUT ${object}
  COMMAND ${nvcc} -I ${PROJECT_SOURCE_DIR}/engine/include -I ${PROJECT_SOURCE_DIR}/engine/src
    -MD -MF ${object}.d -c ${CMAKE_CURRENT_LIST_DIR}/cuda_scan.cu -o ${object}
  DEPENDS ${CMAKE_CURRENT_LIST_DIR}/cuda_scan.cu ${CMAKE_CURRENT_LIST_DIR}/nvcc.options
  DEPFILE ${object}.d
  COMMENT "Building the CUDA scan"
  VERBATIM)
target_sources(spikeguard_engine PRIVATE ${object})
# The static runtime looks for the driver only when it is first called, so a machine with no CUDA
# at all can still load the result.
target_link_libraries(spikeguard_engine PRIVATE CUDA::cudart_static)
