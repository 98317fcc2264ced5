// The memory formats that a layer takes for X. l2norm/trt/formats.py has the same rules.
#ifndef L2NORM_TENSORRT_FORMATS_H_
#define L2NORM_TENSORRT_FORMATS_H_

#include <NvInferRuntime.h>

#include "tensorrt/fields.h"

namespace l2norm::trt {

bool Takes(const Settings& settings, const nvinfer1::PluginTensorDesc& x,
           nvinfer1::TensorFormat format);

// Whether the normalised axis lies last in memory, although it is not last in the shape.
bool IsChannelsLast(const Settings& settings, const nvinfer1::PluginTensorDesc& x);

}  // namespace l2norm::trt

#endif  // L2NORM_TENSORRT_FORMATS_H_
