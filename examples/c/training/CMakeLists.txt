cmake_minimum_required(VERSION 3.22)
project(on_device_training C)

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
add_subdirectory(../../../plugin/trainer trainer)

# All that an app links to.
add_library(trainer INTERFACE)
target_link_libraries(trainer INTERFACE l2norm_trainer "${ONNXRUNTIME_LIBRARY}")

add_executable(on_device main.c)
target_link_libraries(on_device PRIVATE trainer)
