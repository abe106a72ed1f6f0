# Defines spikeguard::libtorch, and sets SPIKEGUARD_LIBTORCH_FOUND.
find_package(Torch QUIET)
set(SPIKEGUARD_LIBTORCH_FOUND ${Torch_FOUND})
if(Torch_FOUND AND NOT TARGET spikeguard::libtorch)
  add_library(spikeguard::libtorch INTERFACE IMPORTED GLOBAL)
  target_link_libraries(spikeguard::libtorch INTERFACE torch)
endif()
