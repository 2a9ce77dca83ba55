find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS ops/*.cpp optim/*.cpp temporal/*.cpp)
add_library(slimstep SHARED ${sources})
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
target_precompile_headers(slimstep PRIVATE <torch/optim/optimizer.h> <torch/serialize/archive.h>)
string(JOIN " " architectures ${CMAKE_CUDA_ARCHITECTURES})
set_property(SOURCE ops/trial.cpp PROPERTY COMPILE_DEFINITIONS
             SLIMSTEP_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
             SLIMSTEP_CUDA_ARCHITECTURES="${architectures}")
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
  target_precompile_headers(_C PRIVATE <torch/csrc/utils/pybind.h> <torch/csrc/Exceptions.h>
                            <torch/csrc/autograd/python_variable.h>)
  set_target_properties(_C PROPERTIES INSTALL_RPATH $ORIGIN CXX_VISIBILITY_PRESET hidden)
endif()
