// One layer of a network. It keeps no state between calls but its attributes.
#ifndef L2NORM_TENSORRT_PLUGIN_H_
#define L2NORM_TENSORRT_PLUGIN_H_

#include <NvInferRuntime.h>

#include <string>

#include "core/operators.h"
#include "tensorrt/fields.h"

namespace l2norm::trt {

// The caller owns the result.
nvinfer1::IPluginV3* NewPlugin(const Operator& op, std::string layer, Settings settings);

}  // namespace l2norm::trt

#endif  // L2NORM_TENSORRT_PLUGIN_H_
