include(CMakePackageConfigHelpers)
set(own_torch)
if(NOT SLIMSTEP_PORTABLE)
  set(own_torch ${TORCH_ROOT})
endif()
configure_file(cmake/slimstep-config.cmake.in slimstep-config.cmake @ONLY)
write_basic_package_version_file(slimstep-config-version.cmake COMPATIBILITY AnyNewerVersion)
# The first is where pip puts torch.
set(torch_libraries $ORIGIN/../torch ${own_torch})
list(TRANSFORM torch_libraries APPEND /lib)
set_target_properties(slimstep PROPERTIES INSTALL_RPATH "${torch_libraries}")

function(install_package library_folder)
  install(TARGETS slimstep LIBRARY DESTINATION ${library_folder} ${ARGN})
  install(DIRECTORY csrc/include/slimstep DESTINATION include ${ARGN})
  install(FILES cmake/torch.cmake ${PROJECT_BINARY_DIR}/slimstep-config.cmake
          ${PROJECT_BINARY_DIR}/slimstep-config-version.cmake
          DESTINATION share/cmake/slimstep ${ARGN})
endfunction()

install_package(lib)
if(SLIMSTEP_PYTHON)
  install_package(. COMPONENT python EXCLUDE_FROM_ALL)
  install(TARGETS _C _temporal LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
endif()
