# TensorRT-RTX's ONNX parser opens libtensorrt_rtx.so to look for plugins, and aborts the process
# without it, but its wheel has only libtensorrt_rtx.so.1. This empty library takes the first name
# and depends on the second, for which an uninstalled stub stands in while linking.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  file(CONFIGURE OUTPUT empty.cc CONTENT "")
  add_library(l2norm_rtx_stub SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
  set_target_properties(l2norm_rtx_stub PROPERTIES OUTPUT_NAME tensorrt_rtx SOVERSION 1)
  add_library(l2norm_rtx_alias MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
  target_link_libraries(l2norm_rtx_alias PRIVATE l2norm_rtx_stub)
  target_link_options(l2norm_rtx_alias PRIVATE LINKER:--no-as-needed,-soname,libtensorrt_rtx.so)
  set_target_properties(l2norm_rtx_alias PROPERTIES SKIP_BUILD_RPATH ON)
  install(TARGETS l2norm_rtx_alias DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

# The C++ plugin finds its host with dlopen and backtrace.
if(WIN32)
  if(TENSORRT_INCLUDE_DIR)
    message(FATAL_ERROR "The C++ TensorRT plugin cannot be built for Windows.")
  endif()
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/TensorRTHeaders.cmake)
l2norm_find_tensorrt(headers)
if(TENSORRT_INCLUDE_DIR AND NOT TARGET l2norm_cuda)
  message(FATAL_ERROR "The TensorRT plugin needs the CUDA kernels, and so nvcc 12.0 or later.")
endif()
if(NOT headers OR NOT TARGET l2norm_cuda)
  return()
endif()
message(STATUS "Building the TensorRT plugin with the headers in ${headers}")

# TensorRT may load an embedded plugin as /proc/self/fd/N, and a later one under the same name. If
# ours stayed in memory, the loader would hand it out in place of that one.
l2norm_add_cuda_library(l2norm_trt UNLOADABLE
  SOURCES fields.cc formats.cc library.cc log.cc plugin.cc registry.cc
  EXPORTS getCreators setLoggerFinder l2norm_trt_fits l2norm_trt_major_version)
target_include_directories(l2norm_trt SYSTEM PRIVATE "${headers}")
