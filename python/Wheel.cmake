# The wheel holds the extension, the `spikeguard` program, and the shared libraries of the two that
# a Linux system cannot be expected to have.
add_dependencies(spikeguard_python spikeguard_command)

set_target_properties(spikeguard_python PROPERTIES INSTALL_RPATH $ORIGIN/_lib)
set_target_properties(spikeguard_command PROPERTIES INSTALL_RPATH $ORIGIN/../_lib)
foreach(target spikeguard_python spikeguard_command)
  # Unlike a RUNPATH, an RPATH also serves the libraries that these libraries need.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags LINKER:--as-needed)
endforeach()
# The process may already hold a libstdc++ that is older than the compiler's.
target_link_options(spikeguard_python PRIVATE -static-libstdc++)

set(system_libraries "^ld-" "^ld64" "^lib(c|m|dl|rt|pthread|gcc_s|z)\\.so")
install(TARGETS spikeguard_python COMPONENT python DESTINATION spikeguard
  RUNTIME_DEPENDENCY_SET wheel_libraries)
install(TARGETS spikeguard_command COMPONENT python DESTINATION spikeguard/_bin
  RUNTIME_DEPENDENCY_SET wheel_libraries)
install(RUNTIME_DEPENDENCY_SET wheel_libraries COMPONENT python DESTINATION spikeguard/_lib
  PRE_EXCLUDE_REGEXES ${system_libraries})
