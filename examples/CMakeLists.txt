if(SPIKEGUARD_HAS_TORCH)
  add_executable(find_nan find_nan.cpp)
  spikeguard_glue_target(find_nan)
  target_link_libraries(find_nan PRIVATE spikeguard::torch)
endif()

if(SPIKEGUARD_HAS_MPI)
  add_executable(own_adapter own_adapter.cpp)
  spikeguard_glue_target(own_adapter)
  target_link_libraries(own_adapter PRIVATE spikeguard_detail spikeguard::mpi)
endif()

if(NOT SPIKEGUARD_HAS_TORCH OR NOT SPIKEGUARD_HAS_MPI)
  return()
endif()

add_executable(own_loop own_loop.cpp)
spikeguard_glue_target(own_loop)
# GCC is mistaken about LibTorch's data loader.
target_compile_options(own_loop PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_link_libraries(own_loop PRIVATE spikeguard::torch spikeguard::mpi)

add_executable(recover recover.cpp)
spikeguard_glue_target(recover)
target_link_libraries(recover PRIVATE spikeguard::torch spikeguard::mpi)

if(NOT SPIKEGUARD_CLI)
  return()
endif()
file(READ ${PROJECT_SOURCE_DIR}/LICENSE licence)
configure_file(train/licence_text.hpp.in licence_text.hpp @ONLY)

# What needs no LibTorch is apart, since LibTorch may bring another version of fmt.
add_library(spikeguard_train_parts OBJECT
  train/drills.cpp train/main.cpp train/progress.cpp train/settings.cpp train/text.cpp)
spikeguard_glue_target(spikeguard_train_parts)
target_compile_definitions(spikeguard_train_parts PRIVATE SPIKEGUARD_VERSION="${PROJECT_VERSION}")
target_include_directories(spikeguard_train_parts PRIVATE
  ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/torch_adapter/include)
target_link_libraries(spikeguard_train_parts PUBLIC
  spikeguard_flags spikeguard_detail spikeguard::mpi)

add_executable(spikeguard_train train/training.cpp)
spikeguard_glue_target(spikeguard_train)
set_target_properties(spikeguard_train PROPERTIES OUTPUT_NAME spikeguard-train)
target_link_libraries(spikeguard_train PRIVATE spikeguard_train_parts spikeguard::torch)
