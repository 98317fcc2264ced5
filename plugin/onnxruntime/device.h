// What the adapter needs from the kernels of one execution provider.
#ifndef L2NORM_ONNXRUNTIME_DEVICE_H_
#define L2NORM_ONNXRUNTIME_DEVICE_H_

#include <onnxruntime_c_api.h>

#include "core/problem.h"

namespace l2norm::ort {

struct Device {
  const char* execution_provider;
  // Returns null on success or the cause of a failure, and may throw.
  const char* (*run)(const OrtApi& api, const OrtKernelContext* context, const Operands& operands);
};

extern const Device kCpuDevice;

}  // namespace l2norm::ort

#endif  // L2NORM_ONNXRUNTIME_DEVICE_H_
