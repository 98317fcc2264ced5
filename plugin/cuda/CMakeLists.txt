if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(has_default_gpus TRUE)
endif()
set(CMAKE_CUDA_STANDARD 17)

# An nvcc that is old, or at odds with the C++ compiler, must not fail a build that can do without.
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  if(has_default_gpus)
    # 87 is Jetson Orin, which does not run the machine code of 80. GPUs that are not listed
    # compile the PTX of 90 when they first load the library, which takes seconds.
    set(default_gpus 75-real 80-real 87-real 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND default_gpus 100-real 120-real)  # Blackwell
    endif()
    # In the cache, so that targets in other folders see it too.
    set(CMAKE_CUDA_ARCHITECTURES ${default_gpus} CACHE STRING "GPUs to compile for" FORCE)
  endif()
  find_library(L2NORM_CUDART cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
endif()
set(usable FALSE)
if(L2NORM_CUDART AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
  set(usable TRUE)
endif()
if(usable AND L2NORM_CUDA STREQUAL AUTO AND NOT L2NORM_NVCC_WORKS)
  block(PROPAGATE usable)
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual)  # PTX alone is quick
    set(plugin ${PROJECT_SOURCE_DIR}/plugin)
    try_compile(L2NORM_NVCC_WORKS
      SOURCES ${plugin}/cuda/launch.cu ${plugin}/cuda/plan.cc ${plugin}/cuda/staged_plan.cc
              ${plugin}/core/problem.cc
      SOURCE_FROM_CONTENT main.cc "int main() {}"
      COMPILE_DEFINITIONS -DL2NORM_MACHINE_CODE_FOR= -DL2NORM_PTX_FOR=75
      CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${plugin};${plugin}/core" OUTPUT_VARIABLE output)
    if(NOT L2NORM_NVCC_WORKS)
      message(WARNING "nvcc cannot compile the CUDA kernels:\n${output}")
      set(usable FALSE)
    endif()
  endblock()
endif()
if(NOT usable)
  set(reason "no working nvcc 12.0 or later was found. Put one on PATH, or name it in CUDACXX.")
  if(NOT L2NORM_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "l2norm cannot build its CUDA kernels: ${reason}")
  endif()
  message(STATUS "Leaving out the CUDA kernels: ${reason}")
  unset(CMAKE_CUDA_COMPILER CACHE)  # Look again on the next run.
  return()
endif()

add_library(l2norm_cuda_objects OBJECT launch.cu plan.cc staged_plan.cc)
target_link_libraries(l2norm_cuda_objects PRIVATE l2norm_core)
# With no implicit fusing or flushing, the GPU rounds exactly as the tests' host emulation does.
target_compile_options(l2norm_cuda_objects PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=false;--threads=0;-Xfatbin=-compress-all>")

# For the device check. nvcc's own list does not tell machine code from PTX.
set(gpus ${CMAKE_CUDA_ARCHITECTURES})
if(gpus MATCHES "^(all|all-major|native)$")
  string(MAKE_C_IDENTIFIER ${gpus} keyword)
  string(TOUPPER ${keyword} keyword)
  set(gpus ${CMAKE_CUDA_ARCHITECTURES_${keyword}})
endif()
set(machine_code "")
set(ptx "")
foreach(gpu IN LISTS gpus)
  if(gpu MATCHES "^([0-9]+)[a-z]?(-real)?$")
    string(APPEND machine_code "${CMAKE_MATCH_1},")
  endif()
  if(gpu MATCHES "^([0-9]+)(-virtual)?$")
    string(APPEND ptx "${CMAKE_MATCH_1},")
  endif()
endforeach()
# In a file, because nvcc splits a definition on its command line at each comma.
file(CONFIGURE OUTPUT built_for.h CONTENT
     "#define L2NORM_MACHINE_CODE_FOR ${machine_code}\n#define L2NORM_PTX_FOR ${ptx}\n")
target_compile_options(l2norm_cuda_objects PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--pre-include=${CMAKE_CURRENT_BINARY_DIR}/built_for.h>")

# Each library carries the kernels and CUDA's runtime, so that it can be deployed as one file.
find_package(Threads REQUIRED)
target_link_libraries(l2norm_cuda_objects INTERFACE
  ${L2NORM_CUDART} ${CMAKE_THREAD_LIBS_INIT} ${CMAKE_DL_LIBS} $<$<PLATFORM_ID:Linux>:rt>)
target_include_directories(l2norm_cuda_objects SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# As l2norm_add_library, with the kernels linked in.
function(l2norm_add_cuda_library name)
  l2norm_add_library(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE l2norm_cuda_objects)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
endfunction()

l2norm_add_cuda_library(l2norm_cuda HEADERS ../capi/l2norm_cuda.h)
