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

set(TENSORRT_INCLUDE_DIR "$ENV{TENSORRT_INCLUDE_DIR}" CACHE PATH
    "Include folder of TensorRT 10.7 or later. Set it to build the C++ plugin.")
if(NOT TENSORRT_INCLUDE_DIR)
  return()
endif()
if(NOT EXISTS "${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h")
  message(FATAL_ERROR "TENSORRT_INCLUDE_DIR '${TENSORRT_INCLUDE_DIR}' has no NvInferRuntime.h.")
endif()
if(NOT TARGET l2norm_cuda)
  message(FATAL_ERROR "The TensorRT plugin needs the CUDA kernels, and so nvcc 12.0 or later.")
endif()

l2norm_add_cuda_library(l2norm_trt SOURCES fields.cc library.cc log.cc plugin.cc
                        EXPORTS getCreators setLoggerFinder l2norm_trt_major_version)
target_include_directories(l2norm_trt SYSTEM PRIVATE "${TENSORRT_INCLUDE_DIR}")
