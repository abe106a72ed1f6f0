# Defines spikeguard::libtorch, and sets SPIKEGUARD_LIBTORCH_FOUND. It is installed with the package.
#
# A project that has called find_package(Torch) gets that LibTorch. Otherwise this looks in
# Torch_ROOT, Torch_DIR and CMAKE_PREFIX_PATH, then asks Python. It does not run Torch's own package
# file, which for pip's default wheel fails without a CUDA toolkit and rewrites the CUDA flags.

function(spikeguard_find_libtorch)
  set(hints ${Torch_ROOT} $ENV{Torch_ROOT} ${CMAKE_PREFIX_PATH})
  # torch.utils.cmake_prefix_path is the share/cmake folder of the wheel.
  list(TRANSFORM hints REPLACE "/share/cmake/?$" "")
  if(Torch_DIR)
    list(PREPEND hints ${Torch_DIR}/../../..)
  endif()
  set(marker share/cmake/Torch/TorchConfig.cmake)
  find_path(SPIKEGUARD_LIBTORCH ${marker} HINTS ${hints} ENV CMAKE_PREFIX_PATH NO_DEFAULT_PATH
    DOC "The folder that holds LibTorch's include, lib and share")
  if(SPIKEGUARD_LIBTORCH)
    return()
  endif()
  find_program(spikeguard_python_program NAMES ${Python_EXECUTABLE} python3 python NO_CACHE)
  execute_process(
    COMMAND ${spikeguard_python_program} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(SPIKEGUARD_LIBTORCH ${marker} PATHS ${wheel} $ENV{CONDA_PREFIX} /usr/local /usr
    NO_DEFAULT_PATH)
endfunction()

function(spikeguard_import_libtorch folder)
  add_library(spikeguard::libtorch INTERFACE IMPORTED GLOBAL)
  # conda's site-packages/torch holds links to the libraries, and none of their headers.
  file(REAL_PATH ${folder}/lib/libtorch_cpu.so library)
  cmake_path(GET library PARENT_PATH lib)
  target_include_directories(spikeguard::libtorch INTERFACE
    ${lib}/../include ${lib}/../include/torch/csrc/api/include)
  # Nothing is called in libtorch itself, but it loads the CUDA operators where there are any.
  target_link_libraries(spikeguard::libtorch INTERFACE
    -Wl,--push-state,--no-as-needed,${lib}/libtorch.so,--pop-state
    ${lib}/libtorch_cpu.so ${lib}/libc10.so)
endfunction()

if(NOT TARGET spikeguard::libtorch AND TARGET torch)
  add_library(spikeguard::libtorch INTERFACE IMPORTED GLOBAL)
  target_link_libraries(spikeguard::libtorch INTERFACE torch)
elseif(NOT TARGET spikeguard::libtorch)
  spikeguard_find_libtorch()
  if(EXISTS ${SPIKEGUARD_LIBTORCH}/lib/libtorch_cpu.so)
    message(STATUS "spikeguard: LibTorch is in ${SPIKEGUARD_LIBTORCH}")
    spikeguard_import_libtorch(${SPIKEGUARD_LIBTORCH})
  endif()
endif()

set(SPIKEGUARD_LIBTORCH_FOUND OFF)
if(TARGET spikeguard::libtorch)
  set(SPIKEGUARD_LIBTORCH_FOUND ON)
endif()
