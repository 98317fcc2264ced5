#include "cpu/dispatch.h"
#include "onnxruntime/registration.h"

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* api_base) {
  return l2norm::ort::Register(options, api_base, {&l2norm::ort::kCpuDevice});
}

// For benchmarks: l2norm_cpu_use_instruction_set, for this library's own copy of the kernels.
extern "C" const char* l2norm_ort_use_instruction_set(const char* name) {
  return l2norm::cpu::UseInstructionSet(name);
}
