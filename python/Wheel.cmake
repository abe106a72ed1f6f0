# The wheel holds the extension, the `spikeguard` program, and the shared libraries of the two that
# a Linux system cannot be expected to have.
add_dependencies(spikeguard_python spikeguard_command)

# These leave room in each file for the path that BundleLibraries.cmake writes.
set_target_properties(spikeguard_python spikeguard_command PROPERTIES INSTALL_RPATH $ORIGIN/_lib)
foreach(target spikeguard_python spikeguard_command)
  # Unlike a RUNPATH, an RPATH also serves the libraries that these libraries need.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags LINKER:--as-needed)
endforeach()

install(TARGETS spikeguard_python COMPONENT python DESTINATION spikeguard)
install(TARGETS spikeguard_command COMPONENT python DESTINATION spikeguard/_bin)
install(SCRIPT BundleLibraries.cmake COMPONENT python)
# The extension shares its process, in which PyTorch must get the C++ runtime that it expects.
install(CODE [[
  spikeguard_bundle("$<TARGET_FILE:spikeguard_python>" spikeguard "^lib(stdc..|gcc_s)\\.")
  spikeguard_bundle("$<TARGET_FILE:spikeguard_command>" spikeguard/_bin "^$")
]] COMPONENT python)
