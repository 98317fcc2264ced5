#include "onnxruntime/registration.h"

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* api_base) {
  return l2norm::ort::Register(options, api_base, {&l2norm::ort::kCpuDevice});
}
