// In place of the CPU kernels, which take long to compile. ONNX Runtime folds constants with them.
#include <vector>

#include "cuda/launch.h"
#include "onnxruntime/device.h"

namespace l2norm::ort {
namespace {

const char* Run(const OrtApi& /*api*/, const OrtKernelContext* /*context*/,
                const Operands& operands) {
  std::vector<char> workspace(
      cuda::WorkspaceSize(&operands.problem, operands.computation, operands.dscale != nullptr));
  return cuda::Enqueue(operands, workspace.data(), nullptr);
}

}  // namespace

const Device kCpuDevice{"CPUExecutionProvider", Run};

}  // namespace l2norm::ort
