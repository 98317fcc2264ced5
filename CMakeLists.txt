cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
if(NOT DEFINED ENV{CMAKE_BUILD_TYPE})  # Otherwise project() chooses Debug for Microsoft's tools.
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, Debug, RelWithDebInfo or MinSizeRel")
endif()
project(l2norm VERSION ${version} LANGUAGES CXX)

option(L2NORM_CPU "Build the CPU kernels (needs Highway's headers)" ON)
option(L2NORM_ONNXRUNTIME "Build the ONNX Runtime library (needs its headers)" ${L2NORM_CPU})
include(CMakeDependentOption)
# It needs POSIX, and a wheel has the Python trainer.
cmake_dependent_option(L2NORM_TRAINER "Build the C trainer" ON
                       "L2NORM_ONNXRUNTIME;UNIX;NOT SKBUILD" OFF)
set(L2NORM_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF or AUTO (if nvcc can)")
set(L2NORM_TYPES "float32;float64;float16;bfloat16" CACHE STRING "Element types of the CPU kernels")
option(L2NORM_GRADIENT "Build the gradient's CPU kernels" ON)
option(L2NORM_COSINE "Build the cosine similarity's CPU kernels" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/Compiler.cmake)
include(cmake/Headers.cmake)
include(cmake/Libraries.cmake)

add_subdirectory(plugin/core)
if(L2NORM_CPU)
  add_subdirectory(plugin/cpu)
endif()
if(L2NORM_CUDA)
  add_subdirectory(plugin/cuda)
  add_subdirectory(plugin/tensorrt)
endif()
if(L2NORM_ONNXRUNTIME)
  add_subdirectory(plugin/onnxruntime)
endif()
if(L2NORM_TRAINER)
  add_subdirectory(plugin/trainer)
  install(TARGETS l2norm_trainer EXPORT l2norm
          PUBLIC_HEADER DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/l2norm)
endif()
