// The library for ONNX Runtime's CUDA provider. It holds the CPU kernels too, since a domain can be
// registered only once, and a session may place a node on either provider. It leaves out
// the operators that have only a CPU kernel, though it cannot take back those that the CPU library
// has already added to the same options.
#include "cuda/launch.h"
#include "onnxruntime/registration.h"
#include "onnxruntime/status.h"

namespace l2norm::ort {
namespace {

// Memory from the provider's arena. It can be freed as soon as the kernels are enqueued, because
// the arena gives it to no other stream until this one is done with it.
class Scratch {
 public:
  Scratch(const OrtApi& api, const OrtKernelContext* context, size_t bytes)
      : allocator_(nullptr, api.ReleaseAllocator) {
    if (bytes == 0) return;
    const OrtValue* input = nullptr;
    Check(api, api.KernelContext_GetInput(context, 0, &input));
    const OrtMemoryInfo* memory = nullptr;
    Check(api, api.GetTensorMemoryInfo(input, &memory));
    OrtAllocator* allocator = nullptr;
    Check(api, api.KernelContext_GetAllocator(context, memory, &allocator));
    allocator_.reset(allocator);
    Check(api, api.KernelContext_GetScratchBuffer(context, memory, bytes, &data_));
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != nullptr) allocator_->Free(allocator_.get(), data_);
  }

  void* data() const { return data_; }

 private:
  Owned<OrtAllocator> allocator_;
  void* data_ = nullptr;
};

const char* Run(const OrtApi& api, const OrtKernelContext* context, const Operands& operands) {
  void* stream = nullptr;
  Check(api, api.KernelContext_GetGPUComputeStream(context, &stream));
  const Scratch scratch(
      api, context,
      cuda::WorkspaceSize(&operands.problem, operands.computation, operands.dscale != nullptr));
  return cuda::Enqueue(operands, scratch.data(), stream);
}

constexpr Device kCudaDevice{"CUDAExecutionProvider", Run};

}  // namespace
}  // namespace l2norm::ort

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* api_base) {
  using namespace l2norm::ort;
  return Register(options, api_base, {&kCpuDevice, &kCudaDevice});
}
