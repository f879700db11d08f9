# Install rules. Every installed file finds the others by a relative path, so a prefix can move.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(PROGRAMS "${shared_library}" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(FILES "${linker_name}" "${static_library}" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES LICENSE-APACHE LICENSE-MIT DESTINATION "${CMAKE_INSTALL_DATAROOTDIR}/doc/vralloc")
if(VRALLOC_PREBUILT_DIR)
  install(FILES "${VRALLOC_PREBUILT_DIR}/LICENSE-THIRD-PARTY" OPTIONAL
    DESTINATION "${CMAKE_INSTALL_DATAROOTDIR}/doc/vralloc")
endif()
if(VRALLOC_TOOLS)
  install(PROGRAMS "${preload_library}" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  install(PROGRAMS "${command}" DESTINATION "${CMAKE_INSTALL_BINDIR}")
endif()

# Out of the build folder's top, where find_package would take them for an install.
set(generated "${PROJECT_BINARY_DIR}/generated")

set(shim_dir "${CMAKE_INSTALL_DATAROOTDIR}/vralloc/torch_shim")
install(DIRECTORY torch_shim/ DESTINATION "${shim_dir}")

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/vralloc")
configure_package_config_file(cmake/vralloc-config.cmake.in "${generated}/vralloc-config.cmake"
  INSTALL_DESTINATION "${config_dir}"
  PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR shim_dir)
write_basic_package_version_file("${generated}/vralloc-config-version.cmake"
  COMPATIBILITY SameMajorVersion)
install(FILES
  "${generated}/vralloc-config.cmake"
  "${generated}/vralloc-config-version.cmake"
  cmake/vralloc-targets.cmake
  cmake/vralloc-torch.cmake
  cmake/vralloc-exports.txt
  DESTINATION "${config_dir}")

file(RELATIVE_PATH pc_to_include_dir
  "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(JOIN _vralloc_system_libraries " -l" pc_system_libraries)
configure_file(cmake/vralloc.pc.in "${generated}/vralloc.pc" @ONLY)
install(FILES "${generated}/vralloc.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
