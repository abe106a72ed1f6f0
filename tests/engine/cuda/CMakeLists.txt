# The kernels on the host. These objects take the place of the engine's own CUDA scan.
add_library(spikeguard_cuda_emulator OBJECT emulator/kernels.cpp emulator/runtime.cpp)
spikeguard_glue_target(spikeguard_cuda_emulator)
target_include_directories(spikeguard_cuda_emulator BEFORE PUBLIC emulator)
target_compile_options(spikeguard_cuda_emulator PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
target_link_libraries(spikeguard_cuda_emulator PUBLIC spikeguard_internals)

spikeguard_test_program(cuda_emulated_checks kernel_checks.cpp)
target_link_libraries(cuda_emulated_checks PRIVATE spikeguard_cuda_emulator)
add_test(NAME cuda_emulated COMMAND cuda_emulated_checks)

spikeguard_test_program(cuda_traffic_tests traffic_test.cpp)
target_link_libraries(cuda_traffic_tests PRIVATE spikeguard_cuda_emulator spikeguard_test_main)
add_test(NAME cuda_traffic COMMAND cuda_traffic_tests)

if(SPIKEGUARD_HAS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  spikeguard_test_program(cuda_device_checks kernel_checks.cpp)
  target_link_libraries(cuda_device_checks PRIVATE spikeguard_internals CUDA::cudart_static)
  add_test(NAME cuda_device COMMAND cuda_device_checks)
  set_tests_properties(cuda_device PROPERTIES SKIP_RETURN_CODE 77)
endif()
