# Adds the gradient scan to spikeguard_engine, and settles SPIKEGUARD_CUDA.
set(scan ${CMAKE_CURRENT_LIST_DIR})

find_package(hwy CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_sources(spikeguard_engine PRIVATE ${scan}/cpu_scan.cpp ${scan}/scanner.cpp
  ${scan}/step_scan.cpp)
# The flag and not OpenMP::OpenMP_CXX, which names the compiler's libgomp by its path. CMake would
# then warn in every project that also links pip's LibTorch, whose own libgomp hides that one.
target_link_libraries(spikeguard_engine PRIVATE hwy::hwy ${OpenMP_CXX_FLAGS})

# Each is on its own in the archive. So a program that scans nothing needs no OpenMP runtime, and a
# test can link the emulated kernels in the place of absent.cpp.
set_source_files_properties(${scan}/cpu_scan.cpp ${scan}/scanner.cpp ${scan}/step_scan.cpp
  ${scan}/cuda/absent.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# On x86 this leaves AVX-512, AVX2 and the baseline. The kernels gain nothing from the others.
set_source_files_properties(${scan}/cpu_scan.cpp PROPERTIES COMPILE_FLAGS ${OpenMP_CXX_FLAGS}
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|(HWY_AVX3-1))")

set(SPIKEGUARD_HAS_CUDA OFF)
if(SPIKEGUARD_CUDA)
  # nvcc runs as a plain command. Enabling CMake's CUDA language would reach every project that
  # includes or links this one, and would end the configuration where nvcc refuses the C++ compiler.
  find_package(CUDAToolkit 12 QUIET)
  set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER}
    --options-file ${scan}/cuda/nvcc.options)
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
endif()
set(SPIKEGUARD_HAS_CUDA ${SPIKEGUARD_HAS_CUDA} PARENT_SCOPE)
if(NOT SPIKEGUARD_HAS_CUDA)
  target_sources(spikeguard_engine PRIVATE ${scan}/cuda/absent.cpp)
  return()
endif()

set(object ${CMAKE_CURRENT_BINARY_DIR}/cuda_scan.o)
add_custom_command(OUTPUT ${object}
  COMMAND ${nvcc} -I ${PROJECT_SOURCE_DIR}/engine/include -I ${PROJECT_SOURCE_DIR}/engine/src
    -MD -MF ${object}.d -c ${scan}/cuda/cuda_scan.cu -o ${object}
  DEPENDS ${scan}/cuda/cuda_scan.cu ${scan}/cuda/nvcc.options
  DEPFILE ${object}.d
  COMMENT "Building the CUDA scan"
  VERBATIM)
target_sources(spikeguard_engine PRIVATE ${object})
# The static runtime looks for the driver only when it is first called, so a machine with no CUDA
# at all can still load the result.
target_link_libraries(spikeguard_engine PRIVATE CUDA::cudart_static)
