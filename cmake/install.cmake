# The package that find_package(foveal) and pkg-config find.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
install(TARGETS foveal foveal_c EXPORT foveal INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/foveal TYPE INCLUDE)
install(EXPORT foveal NAMESPACE foveal:: FILE foveal-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/foveal-config.cmake ${PROJECT_BINARY_DIR}/foveal-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/foveal.pc.in foveal.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/foveal.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
