# Finds LibTorch, for this build and for the installed package.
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

# Defines spikeguard::libtorch, and sets `result` to its MAJOR.MINOR, or to "" if there is none.
function(spikeguard_locate_libtorch result)
  set(${result} "" PARENT_SCOPE)
  if(TARGET torch AND Torch_DIR)
    set(package_folder ${Torch_DIR})
  else()
    spikeguard_find_libtorch()
    set(package_folder ${SPIKEGUARD_LIBTORCH}/share/cmake/Torch)
  endif()
  if(NOT EXISTS ${package_folder}/TorchConfigVersion.cmake)
    return()
  endif()
  include(${package_folder}/TorchConfigVersion.cmake)
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" version ${PACKAGE_VERSION})
  set(${result} ${version} PARENT_SCOPE)

  if(NOT TARGET spikeguard::libtorch)
    add_library(spikeguard::libtorch INTERFACE IMPORTED GLOBAL)
    if(TARGET torch AND Torch_DIR)
      target_link_libraries(spikeguard::libtorch INTERFACE torch)
    else()
      spikeguard_import_libtorch(${SPIKEGUARD_LIBTORCH})
    endif()
  endif()
endfunction()
