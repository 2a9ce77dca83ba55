# cpu/ and cuda/ have one file of each of these names.
set(operations adafactor adamw attention backend clip conjugate decode dequantize generate moments
               pack recode reduce scales select sketch slim update)
list(TRANSFORM operations REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/cpu/\\1.cpp"
     OUTPUT_VARIABLE cpu_sources)
list(TRANSFORM operations REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/cuda/\\1.cu"
     OUTPUT_VARIABLE cuda_sources)
set(SLIMSTEP_CUDA_SOURCES ${cuda_sources} PARENT_SCOPE)

add_library(slimstep_kernels STATIC dispatch.cpp)
target_include_directories(slimstep_kernels PUBLIC ${PROJECT_SOURCE_DIR})

function(add_instruction_set name)
  add_library(slimstep_${name} OBJECT ${cpu_sources})
  target_include_directories(slimstep_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(slimstep_${name} PRIVATE SLIMSTEP_TARGET=${name})
  # Always optimised: a library function left out of line could carry these flags to other callers.
  target_compile_options(slimstep_${name} PRIVATE
                         $<IF:$<BOOL:${SLIMSTEP_SANITIZE}>,-O1,-O3>
                         -fno-math-errno -fno-trapping-math -ffp-contract=fast -Wno-psabi ${ARGN})
  target_sources(slimstep_kernels PRIVATE $<TARGET_OBJECTS:slimstep_${name}>)
endfunction()

add_instruction_set(baseline)  # On 64-bit Arm that is NEON.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # The generic tuning would split each unaligned 32-byte access in two.
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
                      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

if(SLIMSTEP_WITH_CUDA)
  add_library(slimstep_cuda OBJECT ${cuda_sources} cuda/common/runtime.cu)
  set_property(SOURCE cuda/common/runtime.cu PROPERTY COMPILE_DEFINITIONS
               ${SLIMSTEP_ARCHITECTURES_DEFINITION})
  target_include_directories(slimstep_cuda PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(slimstep_cuda PRIVATE SLIMSTEP_TARGET=cuda SLIMSTEP_CUDA_LANES)
  # Division and square root to 2 ulp: the exact ones are subroutines, and cost registers.
  target_compile_options(slimstep_cuda PRIVATE --prec-div=false --prec-sqrt=false)
  target_sources(slimstep_kernels PRIVATE $<TARGET_OBJECTS:slimstep_cuda>)
  target_compile_definitions(slimstep_kernels PUBLIC SLIMSTEP_CUDA)
  target_link_libraries(slimstep_kernels PUBLIC slimstep_cudart)
endif()
