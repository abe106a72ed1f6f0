# The wheel holds the extensions, the `spikeguard` program, and those of their shared libraries that
# a Linux system cannot be expected to have.
add_dependencies(spikeguard_python spikeguard_command)

foreach(target spikeguard_python spikeguard_python_scanner spikeguard_command)
  # This leaves room in the file for the path that BundleLibraries.cmake writes.
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/_lib)
  # Unlike a RUNPATH, an RPATH also serves the libraries that these libraries need.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags LINKER:--as-needed)
endforeach()

install(TARGETS spikeguard_python spikeguard_python_scanner COMPONENT python DESTINATION spikeguard)
install(TARGETS spikeguard_command COMPONENT python DESTINATION spikeguard/_bin)
install(SCRIPT BundleLibraries.cmake COMPONENT python)
# The extensions share their process, in which PyTorch must get the C++ runtime that it expects.
install(CODE [[
  set(left_out "^lib(stdc..|gcc_s|gomp)\\.")
  spikeguard_bundle("$<TARGET_FILE:spikeguard_python>" spikeguard ${left_out})
  spikeguard_bundle("$<TARGET_FILE:spikeguard_python_scanner>" spikeguard ${left_out})
  spikeguard_bundle("$<TARGET_FILE:spikeguard_command>" spikeguard/_bin "^$")
]] COMPONENT python)

# For a process that has no OpenMP runtime yet. This is GCC's own file and not the loader's answer,
# which under conda is LLVM's runtime: a second copy of that one aborts the process.
if(OpenMP_gomp_LIBRARY)
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} gomp)
  install(FILES ${gomp} COMPONENT python DESTINATION spikeguard/_lib RENAME libgomp.so.1)
endif()
