# Sets `variable` to the folder of TensorRT's headers, or to a false value if there are none.
function(l2norm_find_tensorrt variable)
  set(TENSORRT_INCLUDE_DIR "$ENV{TENSORRT_INCLUDE_DIR}" CACHE PATH
      "Include folder of TensorRT 10.3 or later. Empty to search for it, OFF for no C++ plugin.")
  if(TENSORRT_INCLUDE_DIR STREQUAL "")
    # JetPack, Debian's packages and NVIDIA's containers use /usr/include/<architecture>, which
    # CMake searches by itself. The rest are where the SDK's archive is unpacked.
    find_path(found NvInferRuntime.h NO_CACHE VALIDATOR l2norm_has_plugin_v3
              HINTS ENV TENSORRT_ROOT ENV TRT_ROOT PATHS /usr/local/tensorrt /opt/tensorrt
              PATH_SUFFIXES include)
    set(${variable} "${found}" PARENT_SCOPE)
    return()
  endif()
  if(TENSORRT_INCLUDE_DIR AND NOT EXISTS "${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h")
    message(FATAL_ERROR "TENSORRT_INCLUDE_DIR '${TENSORRT_INCLUDE_DIR}' has no NvInferRuntime.h.")
  endif()
  set(${variable} "${TENSORRT_INCLUDE_DIR}" PARENT_SCOPE)
endfunction()

# Passes over TensorRT 8, which older JetPacks have.
function(l2norm_has_plugin_v3 result folder)
  file(STRINGS "${folder}/NvInferRuntime.h" lines REGEX "IPluginV3" LIMIT_COUNT 1)
  if(NOT lines)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
