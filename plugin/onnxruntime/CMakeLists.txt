function(is_recent_onnxruntime result folder)
  l2norm_require_define(${result} "${folder}/onnxruntime_c_api.h" ORT_API_VERSION 18)
  return(PROPAGATE ${result})
endfunction()
l2norm_find_headers(ONNXRUNTIME_INCLUDE_DIR HEADER onnxruntime_c_api.h
                    DESCRIPTION "ONNX Runtime 1.18 or later"
                    SUFFIXES onnxruntime onnxruntime/core/session
                    PACKAGE "onnxruntime-cpp ==1.24.2 *cpu" VALIDATOR is_recent_onnxruntime)

add_library(l2norm_ort_adapter STATIC cpu_device.cc kernel.cc registration.cc shape_inference.cc)
target_include_directories(l2norm_ort_adapter SYSTEM PUBLIC "${ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(l2norm_ort_adapter PUBLIC l2norm_cpu)

l2norm_add_library(l2norm_ort SOURCES cpu_library.cc
                   EXPORTS RegisterCustomOps l2norm_ort_use_instruction_set)
target_link_libraries(l2norm_ort PRIVATE l2norm_ort_adapter)

if(TARGET l2norm_cuda)
  l2norm_add_cuda_library(l2norm_ort_cuda SOURCES cuda_library.cc EXPORTS RegisterCustomOps)
  target_link_libraries(l2norm_ort_cuda PRIVATE l2norm_ort_adapter)
endif()
