# The headers, the static library, and what find_package(tokenyard) needs.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tokenyard)
get_target_property(linked tokenyard LINK_LIBRARIES)
configure_package_config_file(cmake/tokenyardConfig.cmake.in tokenyardConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(tokenyardConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS tokenyard EXPORT tokenyardTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE PATTERN detail EXCLUDE)
install(EXPORT tokenyardTargets NAMESPACE tokenyard:: DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/tokenyardConfig.cmake
              ${PROJECT_BINARY_DIR}/tokenyardConfigVersion.cmake DESTINATION ${package_dir})
