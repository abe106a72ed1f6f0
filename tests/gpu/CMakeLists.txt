if(NOT SPIKEGUARD_HAS_TORCH)
  return()
endif()
# On the CPU here, and on a GPU in scripts/check-gpu.
spikeguard_test_program(libtorch_on_device libtorch_on_device.cpp)
target_link_libraries(libtorch_on_device PRIVATE spikeguard::torch)
add_test(NAME libtorch_on_device COMMAND libtorch_on_device)
