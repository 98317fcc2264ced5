// Registering without being asked, for hosts that only open the library.
#ifndef L2NORM_TENSORRT_REGISTRY_H_
#define L2NORM_TENSORRT_REGISTRY_H_

#include <NvInferRuntime.h>

#include <vector>

namespace l2norm::trt {

// Whether that version of TensorRT lays out its interfaces as our headers do.
bool Fits(int32_t major, int32_t minor);

// Whether TensorRT is among the callers, as when its loadLibrary opens this library.
bool IsCalledByTensorRt();

// The global registry of each TensorRT in the process that fits.
std::vector<nvinfer1::IPluginRegistry*> FindRegistries();

}  // namespace l2norm::trt

#endif  // L2NORM_TENSORRT_REGISTRY_H_
