#ifndef L2NORM_ONNXRUNTIME_REGISTRATION_H_
#define L2NORM_ONNXRUNTIME_REGISTRATION_H_

#include <initializer_list>

#include "onnxruntime/device.h"

namespace l2norm::ort {

// The body of a library's RegisterCustomOps: adds every operator and type for each device that the
// options do not hold yet. A library passes the same devices on every call, the CPU first.
OrtStatus* Register(OrtSessionOptions* options, const OrtApiBase* api_base,
                    std::initializer_list<const Device*> devices) noexcept;

// See l2norm_ort_use_float16_kernels.
void UseFloat16Kernels(bool use) noexcept;

}  // namespace l2norm::ort

#endif  // L2NORM_ONNXRUNTIME_REGISTRATION_H_
