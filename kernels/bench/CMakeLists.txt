find_package(benchmark REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(kernels_bench cases.cpp cpu_rig.cpp main.cpp workload.cpp)
target_link_libraries(kernels_bench PRIVATE slimstep_kernels benchmark::benchmark OpenMP::OpenMP_CXX)
if(SLIMSTEP_WITH_CUDA)
  target_sources(kernels_bench PRIVATE cuda_rig.cu)
endif()
