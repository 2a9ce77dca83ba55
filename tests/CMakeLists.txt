find_package(GTest REQUIRED)

# The .cu files, unchanged, as host C++. The checks trap where a GPU would fault or corrupt memory.
add_library(slimstep_emulator STATIC emulator/emulator.cpp emulator/traffic.cpp
            ${SLIMSTEP_CUDA_SOURCES})
set_source_files_properties(${SLIMSTEP_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
target_include_directories(slimstep_emulator PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(slimstep_emulator PUBLIC
                           SLIMSTEP_EMULATED SLIMSTEP_CUDA_LANES SLIMSTEP_TARGET=emulated)
target_compile_options(slimstep_emulator PUBLIC -fno-strict-aliasing)
if(SLIMSTEP_SANITIZE)
  target_compile_options(slimstep_emulator PRIVATE -O1)
else()
  target_compile_options(slimstep_emulator PUBLIC
                         -O2 -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
endif()

function(add_suite name)
  file(GLOB sources CONFIGURE_DEPENDS cpp/${name}/*.cpp)
  add_executable(${name}_tests ${sources} cpp/targets.cpp)
  target_link_libraries(${name}_tests PRIVATE ${ARGN} slimstep_emulator GTest::gtest_main)
  target_compile_options(${name}_tests PRIVATE -O1)
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

add_suite(kernels slimstep_kernels)
target_precompile_headers(kernels_tests PRIVATE <gtest/gtest.h> <random>)

if(SLIMSTEP_TORCH)
  add_suite(csrc slimstep slimstep_kernels)
  set_target_properties(csrc_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

if(SLIMSTEP_BENCHMARKS)
  # Only that every case runs. Its figures are not looked at.
  add_test(NAME benchmarks COMMAND kernels_bench --benchmark_filter=baseline/cached)
endif()
