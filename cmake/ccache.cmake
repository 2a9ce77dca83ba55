find_program(SLIMSTEP_CCACHE ccache)
if(SLIMSTEP_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # These settings let the tests' precompiled header be cached, and other checkouts share the results.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
      ${SLIMSTEP_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
