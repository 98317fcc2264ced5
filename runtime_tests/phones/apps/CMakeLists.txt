# The C examples, and two more users of the installed static library.
cmake_minimum_required(VERSION 3.25)
project(apps C CXX)

add_subdirectory(../../../examples/c examples)
find_package(l2norm REQUIRED)
include_directories(SYSTEM "${ONNXRUNTIME_INCLUDE_DIR}")
link_libraries(l2norm::l2norm_ort_static)

add_executable(by_name by_name.c)
target_link_libraries(by_name PRIVATE "${ONNXRUNTIME_LIBRARY}")
target_link_options(by_name PRIVATE LINKER:-u,l2norm_ort_register -rdynamic)

add_library(minimal_runtime SHARED minimal_runtime.c)
