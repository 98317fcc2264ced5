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

l2norm_add_library(l2norm_ort SOURCES cpu_library.cc l2norm_ort.cc HEADERS l2norm_ort.h
                   EXPORTS RegisterCustomOps l2norm_ort_use_instruction_set)
target_link_libraries(l2norm_ort PRIVATE l2norm_ort_adapter)

# One archive with both C interfaces and all that they need. A wheel has no use for it.
if(NOT SKBUILD)
  get_target_property(instruction_sets l2norm_cpu SOURCES)
  list(FILTER instruction_sets INCLUDE REGEX TARGET_OBJECTS)
  add_library(l2norm_ort_static STATIC l2norm_ort.cc ../capi/l2norm.cc
    $<TARGET_OBJECTS:l2norm_ort_adapter> $<TARGET_OBJECTS:l2norm_core> $<TARGET_OBJECTS:l2norm_cpu>
    ${instruction_sets})
  set_target_properties(l2norm_ort_static PROPERTIES CXX_VISIBILITY_PRESET default)
  add_dependencies(l2norm_ort_static l2norm_ort_adapter)
  target_include_directories(l2norm_ort_static SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
  target_include_directories(l2norm_ort_static PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR};${PROJECT_SOURCE_DIR}/plugin/capi>"
    "$<BUILD_INTERFACE:$<TARGET_PROPERTY:l2norm_core,INTERFACE_INCLUDE_DIRECTORIES>>"
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  install(TARGETS l2norm_ort_static EXPORT l2norm)
endif()

if(TARGET l2norm_cuda)
  l2norm_add_cuda_library(l2norm_ort_cuda SOURCES cuda_library.cc EXPORTS RegisterCustomOps)
  target_link_libraries(l2norm_ort_cuda PRIVATE l2norm_ort_adapter)
endif()
