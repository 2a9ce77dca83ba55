find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB services CONFIGURE_DEPENDS ops/*.cpp formats/*.cpp radius/*.cpp temporal/*.cpp)
file(GLOB optimizers CONFIGURE_DEPENDS engine/*.cpp methods/*.cpp projections/*.cpp
     sharding/*.cpp sampler/*.cpp libtorch/*.cpp)
add_library(slimstep SHARED ${optimizers} ${services})
add_library(slimstep::slimstep ALIAS slimstep)
target_include_directories(slimstep PUBLIC include)
target_compile_features(slimstep PUBLIC cxx_std_20)
target_link_libraries(slimstep PUBLIC slimstep_torch PRIVATE slimstep_kernels)
# at::parallel_for is compiled into its caller, and must share torch's OpenMP library and threads.
if(EXISTS ${TORCH_ROOT}/lib/libgomp.so.1)
  target_compile_options(slimstep PRIVATE ${OpenMP_CXX_FLAGS})
  target_link_libraries(slimstep PRIVATE ${TORCH_ROOT}/lib/libgomp.so.1)
else()
  target_link_libraries(slimstep PRIVATE OpenMP::OpenMP_CXX)
endif()
target_compile_options(slimstep PRIVATE $<$<CONFIG:Release>:-O2> -fno-semantic-interposition)
target_compile_definitions(slimstep PRIVATE ${SLIMSTEP_ARCHITECTURES_DEFINITION}
                           SLIMSTEP_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
# Reading torch's headers takes far longer than compiling one of our files, so many are compiled as
# one. Two such groups keep two cores busy.
set_target_properties(slimstep PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${services} PROPERTIES UNITY_GROUP services)
set_source_files_properties(${optimizers} PROPERTIES UNITY_GROUP optimizers)
if(SLIMSTEP_WITH_CUDA)
  # Nothing here names a symbol of torch_cuda, but it registers ATen's CUDA operators when loaded.
  target_link_libraries(slimstep PRIVATE ${TORCH_ROOT}/lib/libc10_cuda.so
    "-Wl,--push-state,--no-as-needed,${TORCH_ROOT}/lib/libtorch_cuda.so,--pop-state")
endif()

if(SLIMSTEP_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  # pybind11 is the copy among torch's headers, so that the two agree on tensors and exceptions.
  file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${bindings})
  target_include_directories(_C PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(_C PRIVATE slimstep ${TORCH_ROOT}/lib/libtorch_python.so)
  target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O2>)
  set_target_properties(_C PROPERTIES INSTALL_RPATH $ORIGIN CXX_VISIBILITY_PRESET hidden
                        UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
