# libl2norm_cuda for the host: the kernels' own source on emulated threads, under sanitizers.
cmake_minimum_required(VERSION 3.25)
project(emulator LANGUAGES CXX CUDA)  # nvcc only tells where the real CUDA headers are

set(CMAKE_CXX_STANDARD 17)
set(sanitizers -fsanitize=address,alignment,shift -fno-sanitize-recover=all)
add_compile_options(-O1 -g1 -ffp-contract=off -fno-strict-aliasing ${sanitizers})
add_link_options(${sanitizers})
set(plugin ${CMAKE_CURRENT_SOURCE_DIR}/../../../plugin)
include_directories(${plugin} ${plugin}/core)
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

file(GLOB host_sources ${plugin}/core/*.cc ${plugin}/cuda/*.cc)
add_library(emulated SHARED device.cc runtime.cc ${plugin}/cuda/launch.cu ${host_sources})
set_source_files_properties(${plugin}/cuda/launch.cu PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-include;${CMAKE_CURRENT_SOURCE_DIR}/device.h")

if(NOT "$ENV{TENSORRT_INCLUDE_DIR}" STREQUAL "")
  file(GLOB tensorrt_sources ${plugin}/tensorrt/*.cc)
  add_library(emulated_trt SHARED ${tensorrt_sources} ../../trt/host.cc)
  target_include_directories(emulated_trt SYSTEM PRIVATE $ENV{TENSORRT_INCLUDE_DIR})
  target_link_libraries(emulated_trt PRIVATE emulated)
endif()

# stand_ins.py completes this with the functions that need do nothing.
add_library(stand_ins STATIC cuda_stand_in.cc tensorrt_stand_in.cc)
target_compile_options(stand_ins PRIVATE -fPIC -fno-sanitize=all)  # so that any process loads it

if(ONNXRUNTIME_INCLUDE_DIR)
  file(GLOB adapter_sources CONFIGURE_DEPENDS ${plugin}/onnxruntime/*.cc)
  list(FILTER adapter_sources EXCLUDE REGEX "/(cpu_[a-z_]+|l2norm_ort)[.]cc$")
  add_library(emulated_ort SHARED ${adapter_sources} cpu_device.cc)
  target_include_directories(emulated_ort SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  target_compile_definitions(emulated_ort PRIVATE L2NORM_BUILDS_GRADIENT=1 L2NORM_BUILDS_COSINE=1
    L2NORM_BUILDS_TYPES=L2NORM_FLOAT32,L2NORM_FLOAT64,L2NORM_FLOAT16,L2NORM_BFLOAT16)
  target_link_libraries(emulated_ort PRIVATE emulated)
  target_link_options(emulated_ort PRIVATE LINKER:--no-undefined)
endif()

execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so OUTPUT_VARIABLE asan)
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so OUTPUT_VARIABLE stdcxx)
file(WRITE ${CMAKE_BINARY_DIR}/preload.txt "${asan}${stdcxx}")
