# This folder needs nothing else of l2norm, so an app may add it alone. The app links ONNX Runtime.
if(TARGET l2norm_trainer)
  return()
endif()
enable_language(C)
include(GNUInstallDirs)

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)

add_library(l2norm_trainer STATIC atomic_file.c checksum.c finite.c graph.c npy.c npz_read.c
                                  npz_write.c runtime.c state.c tensors.c trainer.c)
set(headers npz.h runtime.h tensors.h trainer.h)
list(TRANSFORM headers PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set_target_properties(l2norm_trainer PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  C_EXTENSIONS ON  # for POSIX
  PUBLIC_HEADER "${headers}")
target_compile_features(l2norm_trainer PRIVATE c_std_11)
target_compile_definitions(l2norm_trainer PRIVATE _FILE_OFFSET_BITS=64)
target_include_directories(l2norm_trainer PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>"
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/l2norm>)
target_include_directories(l2norm_trainer SYSTEM PUBLIC
  "$<BUILD_INTERFACE:${ONNXRUNTIME_INCLUDE_DIR}>")
