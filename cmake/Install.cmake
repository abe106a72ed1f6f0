# `cmake --install`: the libraries, their headers, the programs, and the find_package files.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/spikeguard)

function(spikeguard_install_library component folder)
  set_target_properties(spikeguard_${component} PROPERTIES EXPORT_NAME ${component})
  install(TARGETS spikeguard_${component} EXPORT spikeguard-${component}
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT spikeguard-${component} NAMESPACE spikeguard:: DESTINATION ${package_folder})
  install(DIRECTORY ${folder}/include/ TYPE INCLUDE PATTERN detail EXCLUDE)
endfunction()

spikeguard_install_library(engine engine)
if(SPIKEGUARD_HAS_MPI)
  spikeguard_install_library(mpi mpi)
endif()
if(SPIKEGUARD_HAS_TORCH)
  spikeguard_install_library(torch torch_adapter)
  install(FILES cmake/LocateTorch.cmake DESTINATION ${package_folder})
endif()

foreach(program spikeguard_command spikeguard_train)
  if(TARGET ${program})
    # LibTorch is seldom in a folder that the loader searches.
    set_target_properties(${program} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${program})
  endif()
endforeach()
if(TARGET spikeguard_train AND SPIKEGUARD_LIBTORCH)
  # The link path leaves out folders inside the checkout, where scripts/setup puts PyTorch.
  set_property(TARGET spikeguard_train APPEND PROPERTY INSTALL_RPATH ${SPIKEGUARD_LIBTORCH}/lib)
endif()

configure_file(cmake/spikeguard-config.cmake.in package/spikeguard-config.cmake @ONLY)
write_basic_package_version_file(package/spikeguard-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})
install(FILES LICENSE TYPE DOC)
