cmake_minimum_required(VERSION 3.25)
project(run_fused_model C CXX)  # The static library needs the C++ runtime.

find_package(l2norm 0.1 REQUIRED)
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(run_fused_model run_fused_model.c)
target_include_directories(run_fused_model SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(run_fused_model PRIVATE "${ONNXRUNTIME_LIBRARY}")
target_compile_definitions(run_fused_model PRIVATE
                           L2NORM_LIBRARY="$<TARGET_FILE:l2norm::l2norm_ort>")

add_executable(call_kernel call_kernel.c)
target_link_libraries(call_kernel PRIVATE l2norm::l2norm)

# The first program again, with no library of ours to load. A wheel has no static library.
if(TARGET l2norm::l2norm_ort_static)
  add_executable(run_fused_model_static run_fused_model.c)
  target_include_directories(run_fused_model_static SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
  target_link_libraries(run_fused_model_static PRIVATE
                        l2norm::l2norm_ort_static "${ONNXRUNTIME_LIBRARY}")
endif()
