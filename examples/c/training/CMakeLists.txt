cmake_minimum_required(VERSION 3.22)
project(on_device_training C)

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

# The part that an app copies.
add_library(trainer STATIC
            atomic_file.c graph.c npy.c npz.c runtime.c state.c tensors.c trainer.c)
set_target_properties(trainer PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(trainer PUBLIC c_std_11)
target_compile_definitions(trainer PUBLIC _FILE_OFFSET_BITS=64)
target_include_directories(trainer PUBLIC .)
target_include_directories(trainer SYSTEM PUBLIC "${ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(trainer PUBLIC "${ONNXRUNTIME_LIBRARY}")

add_executable(on_device main.c)
target_link_libraries(on_device PRIVATE trainer)
