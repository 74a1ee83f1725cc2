# What `cmake --install` gives: the libraries that were built, their headers, a CMake package, pkg-config's file and the
# program. All of it may be moved afterwards.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ringspan)

install(DIRECTORY include/ringspan TYPE INCLUDE PATTERN mpi.h EXCLUDE PATTERN cuda.h EXCLUDE)
install(TARGETS ringspan ringspan_static EXPORT core INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT core NAMESPACE ringspan:: DESTINATION ${package_folder})
set_target_properties(ringspan_static PROPERTIES EXPORT_NAME static)

foreach(part mpi cuda)
  if(TARGET ringspan_${part})
    set_target_properties(ringspan_${part} PROPERTIES EXPORT_NAME ${part} INSTALL_RPATH $ORIGIN
                          INSTALL_RPATH_USE_LINK_PATH ON)
    install(FILES include/ringspan/${part}.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/ringspan)
    install(TARGETS ringspan_${part} EXPORT ${part})
    install(EXPORT ${part} NAMESPACE ringspan:: DESTINATION ${package_folder})
  endif()
endforeach()
if(TARGET ringspan_program)
  set_target_properties(ringspan_program PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ringspan_program)
endif()

write_basic_package_version_file(ringspan-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/ringspan-config.cmake ${PROJECT_BINARY_DIR}/ringspan-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/ringspan.pc.in ringspan.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ringspan.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
