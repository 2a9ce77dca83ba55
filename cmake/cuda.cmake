# Sets SLIMSTEP_WITH_CUDA and, with it, enables the language and defines slimstep_cudart.
include(${CMAKE_CURRENT_LIST_DIR}/choose-cuda.cmake)
if(cuda_obstacle)
  set(SLIMSTEP_WITH_CUDA OFF)
  return()
endif()
set(SLIMSTEP_WITH_CUDA ON)

# pip's toolkit has its libraries in lib, where nvcc does not look.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_folder)
if(EXISTS ${nvcc_folder}/../lib/libcudart_static.a)
  string(APPEND CMAKE_CUDA_FLAGS " -L${nvcc_folder}/../lib")
endif()
unset(ENV{CUDAARCHS})  # CMake would cache it, and ignore a later value.
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # These do not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)

# find_package(CUDAToolkit) would insist on a libcudart.so, which pip's toolkit lacks.
find_library(slimstep_cudart_file cudart_static REQUIRED NO_CACHE
             HINTS ${nvcc_folder}/../lib ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
add_library(slimstep_cudart INTERFACE IMPORTED)
target_include_directories(slimstep_cudart INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(slimstep_cudart INTERFACE ${slimstep_cudart_file} ${CMAKE_DL_LIBS} rt pthread)
string(JOIN " " architecture_names ${CMAKE_CUDA_ARCHITECTURES})
set(SLIMSTEP_ARCHITECTURES_DEFINITION SLIMSTEP_CUDA_ARCHITECTURES="${architecture_names}")
