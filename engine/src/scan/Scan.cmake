# Adds the gradient scan to spikeguard_engine.
set(scan ${CMAKE_CURRENT_LIST_DIR})

find_package(hwy CONFIG REQUIRED)
target_sources(spikeguard_engine PRIVATE
  ${scan}/cpu_kernels.cpp ${scan}/cpu_scan.cpp ${scan}/scanner.cpp ${scan}/thread_team.cpp)
target_link_libraries(spikeguard_engine PRIVATE hwy::hwy ${CMAKE_DL_LIBS})

# On x86 this leaves AVX-512, AVX2 and the baseline. The kernels gain nothing from the others.
set(idle_targets "HWY_SSSE3|HWY_SSE4|(HWY_AVX3-1)")
set_source_files_properties(${scan}/cpu_kernels.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${idle_targets})")

set(SPIKEGUARD_HAS_CUDA OFF)
if(SPIKEGUARD_CUDA)
  include(${scan}/cuda/Cuda.cmake)
endif()
if(NOT SPIKEGUARD_HAS_CUDA)
  target_sources(spikeguard_engine PRIVATE ${scan}/cuda/absent.cpp)
  # On its own in the archive, so that a test can link the emulated kernels in its place.
  set_source_files_properties(${scan}/cuda/absent.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
set(SPIKEGUARD_HAS_CUDA ${SPIKEGUARD_HAS_CUDA} PARENT_SCOPE)
