#include "onnxruntime/l2norm_ort.h"

#include "onnxruntime/registration.h"

OrtStatus* l2norm_ort_register(OrtSessionOptions* options, const OrtApiBase* api_base) {
  return l2norm::ort::Register(options, api_base, {&l2norm::ort::kCpuDevice});
}

void l2norm_ort_use_float16_kernels(int use) { l2norm::ort::UseFloat16Kernels(use != 0); }
