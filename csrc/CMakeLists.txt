# at::parallel_for is compiled into its caller, and must share torch's OpenMP library and threads.
find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(slimstep_threads INTERFACE)
if(EXISTS ${TORCH_ROOT}/lib/libgomp.so.1)
  target_compile_options(slimstep_threads INTERFACE ${OpenMP_CXX_FLAGS})
  target_link_libraries(slimstep_threads INTERFACE ${TORCH_ROOT}/lib/libgomp.so.1)
else()
  target_link_libraries(slimstep_threads INTERFACE OpenMP::OpenMP_CXX)
endif()
add_compile_options($<$<CONFIG:Release>:$<IF:$<BOOL:${SLIMSTEP_SANITIZE}>,-O0,-O2>>)

file(GLOB_RECURSE lower CONFIGURE_DEPENDS ops/*.cpp sharding/*.cpp formats/*.cpp radius/*.cpp
     roles/*.cpp sampler/*.cpp)
file(GLOB_RECURSE upper CONFIGURE_DEPENDS engine/*.cpp projections/*.cpp methods/*.cpp libtorch/*.cpp)
add_library(slimstep SHARED ${upper} ${lower})
add_library(slimstep::slimstep ALIAS slimstep)
target_include_directories(slimstep PUBLIC include)
target_compile_features(slimstep PUBLIC cxx_std_20)
target_link_libraries(slimstep PUBLIC slimstep_torch PRIVATE slimstep_kernels slimstep_threads)
target_compile_options(slimstep PRIVATE -fno-semantic-interposition)
target_compile_definitions(slimstep PRIVATE ${SLIMSTEP_ARCHITECTURES_DEFINITION}
                           SLIMSTEP_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
# Reading torch's headers takes far longer than compiling one of our files, so many are compiled as
# one. Two such groups keep two cores busy.
set_target_properties(slimstep PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${lower} PROPERTIES UNITY_GROUP lower)
set_source_files_properties(${upper} PROPERTIES UNITY_GROUP upper)
if(SLIMSTEP_WITH_CUDA)
  # Nothing here names a symbol of torch_cuda, but it registers ATen's CUDA operators when loaded.
  target_link_libraries(slimstep PRIVATE ${TORCH_ROOT}/lib/libc10_cuda.so
    "-Wl,--push-state,--no-as-needed,${TORCH_ROOT}/lib/libtorch_cuda.so,--pop-state")
endif()

if(SLIMSTEP_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  add_custom_target(extensions)
  # pybind11 is the copy among torch's headers, so that the two agree on tensors and exceptions.
  function(add_extension name folder)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    Python_add_library(${name} MODULE WITH_SOABI ${sources})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
    target_link_libraries(${name} PRIVATE ${ARGN} ${TORCH_ROOT}/lib/libtorch_python.so)
    set_target_properties(${name} PROPERTIES INSTALL_RPATH $ORIGIN CXX_VISIBILITY_PRESET hidden
                          UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    add_dependencies(extensions ${name})
  endfunction()
  add_extension(_C bindings slimstep)
  # The temporal library serves Python alone, so it is compiled straight into its extension.
  add_extension(_temporal temporal slimstep slimstep_threads)
endif()
