file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(spikeguard_torch STATIC ${sources})
add_library(spikeguard::torch ALIAS spikeguard_torch)
spikeguard_glue_target(spikeguard_torch)
target_include_directories(spikeguard_torch
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(spikeguard_torch PUBLIC spikeguard_engine spikeguard::libtorch)
# The layout of at::RecordFunction depends on NDEBUG, and LibTorch is released with it set.
target_compile_definitions(spikeguard_torch PRIVATE NDEBUG)
