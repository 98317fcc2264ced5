#include "onnxruntime/registration.h"

#include <array>
#include <cstdio>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "core/selection.h"
#include "onnxruntime/kernel.h"
#include "onnxruntime/shape_inference.h"
#include "onnxruntime/status.h"

namespace l2norm::ort {
namespace {

// The oldest API that has KernelContext_GetScratchBuffer. Every later runtime still serves it.
constexpr uint32_t kApiVersion = 18;

thread_local bool uses_float16_kernels = false;

// ONNX Runtime runs a float16 model in float32 on the CPU, and rounds a value only for a node that
// has a float16 kernel. So ours would round, or overflow, what the chain got in full. Listed under
// a provider that no session has, float16 is still valid, and the node gets the float32 kernel.
const char* ProviderFor(const Device& device, int32_t result_type) {
  const bool is_widened = &device == &kCpuDevice && result_type == L2NORM_FLOAT16 &&
                          BuildsType(L2NORM_FLOAT32) && !uses_float16_kernels;
  return is_widened ? "NoExecutionProvider" : device.execution_provider;
}

// One operator, for one choice of types on one device. Only a cosine's two types may differ.
class CustomOp : public OrtCustomOp {
 public:
  CustomOp(const OrtApi& runtime, const Operator& op, int32_t first_type, int32_t other_type,
           const Device& device)
      : OrtCustomOp{},
        api_(runtime),
        op_(op),
        first_type_(first_type),
        other_type_(other_type),
        result_type_(CosineType(first_type, other_type)),
        device_(device) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp* self) { return Of(self).op_.name; };
    GetExecutionProviderType = [](const OrtCustomOp* self) {
      return ProviderFor(Of(self).device_, Of(self).result_type_);
    };
    GetStartVersion = GetEndVersion = [](const OrtCustomOp*) { return kOperatorVersion; };
    GetInputTypeCount = [](const OrtCustomOp* self) { return Of(self).op_.inputs.size(); };
    GetOutputTypeCount = [](const OrtCustomOp* self) { return Of(self).op_.outputs.size(); };
    GetInputType = [](const OrtCustomOp* self, size_t index) {
      const CustomOp& op = Of(self);
      return static_cast<ONNXTensorElementDataType>(index == 0 ? op.first_type_ : op.other_type_);
    };
    GetOutputType = [](const OrtCustomOp* self, size_t) {
      return static_cast<ONNXTensorElementDataType>(Of(self).result_type_);
    };
    GetInputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t index) {
      return index == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    InferOutputShapeFn = [](const OrtCustomOp* self, OrtShapeInferContext* context) -> OrtStatus* {
      InferShape(Of(self).api_, context, Of(self).op_);
      return nullptr;
    };
    CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi* api, const OrtKernelInfo* info,
                        void** kernel) {
      const CustomOp& op = Of(self);
      return Guarded(*api, [&] { *kernel = new Kernel(*api, info, op.op_, op.device_); });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* context) {
      const Kernel& kernel = *static_cast<Kernel*>(state);
      return Guarded(kernel.api(), [&] { kernel.Compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

 private:
  static const CustomOp& Of(const OrtCustomOp* self) { return *static_cast<const CustomOp*>(self); }

  const OrtApi& api_;
  const Operator& op_;
  int32_t first_type_;
  int32_t other_type_;
  int32_t result_type_;
  const Device& device_;
};

// What a library has added to one set of session options.
struct Registration {
  void* options = nullptr;
  void* domain = nullptr;
  size_t device_count = 0;
};

// ONNX Runtime refuses options that hold a domain twice, and cannot tell us which they hold. So
// each registration leaves a configuration entry, which every copy of our libraries can read.
// Entries are numbered because overwriting one logs a warning.
class Journal {
 public:
  Journal(const OrtApi& api, OrtSessionOptions* options) : api_(api), options_(options) {
    for (;; ++count_) {
      int present = 0;
      Check(api, api.HasSessionConfigEntry(options, Key(count_).c_str(), &present));
      if (present == 0) break;
    }
  }

  // A copy of the options keeps the entries but loses the domain. Its address tells it apart.
  Registration Read() const {
    if (count_ == 0) return {};
    char text[64];
    size_t size = sizeof text;
    Check(api_, api_.GetSessionConfigEntry(options_, Key(count_ - 1).c_str(), text, &size));
    Registration last;
    const int fields = std::sscanf(text, "%p %p %zu", &last.options, &last.domain,  // NOLINT
                                   &last.device_count);
    return fields == 3 && last.options == options_ ? last : Registration{};
  }

  void Write(void* domain, size_t device_count) const {
    char text[64];
    std::snprintf(text, sizeof text, "%p %p %zu", static_cast<void*>(options_), domain,
                  device_count);
    Check(api_, api_.AddSessionConfigEntry(options_, Key(count_).c_str(), text));
  }

 private:
  static std::string Key(int index) { return "ai.l2norm.registration." + std::to_string(index); }

  const OrtApi& api_;
  OrtSessionOptions* options_;
  int count_ = 0;
};

// Options only point to their domain, so it lives as long as the library. Each has its own, to
// which the CUDA library may add later.
OrtCustomOpDomain* AddDomain(const OrtApi& api, OrtSessionOptions* options) {
  static std::mutex mutex;
  static std::vector<Owned<OrtCustomOpDomain>> domains;
  const std::lock_guard lock(mutex);
  OrtCustomOpDomain* domain = nullptr;
  Check(api, api.CreateCustomOpDomain(kDomain, &domain));
  domains.emplace_back(domain, api.ReleaseCustomOpDomain);
  Check(api, api.AddCustomOpDomain(options, domain));
  return domain;
}

// By device. A session that an app closes at exit still reads its operators, possibly after this
// library's destructors have run. So the table has none.
using OpTable = std::array<std::array<std::optional<CustomOp>, 80>, 2>;
static_assert(std::is_trivially_destructible_v<OpTable>);

OpTable OpsByDevice(const OrtApi& api, std::initializer_list<const Device*> devices) {
  OpTable table;
  size_t row = 0;
  for (const Device* device : devices) {
    auto& ops = table.at(row++);
    size_t count = 0;
    for (const Operator& op : Operators()) {
      // A CPU kernel alone would pull the node off the GPU. With none, its function runs there.
      if (devices.size() > 1 && !op.has_cuda_kernel) continue;
      if (device == &kCpuDevice && !Builds(op.computation)) continue;
      // The function cannot stand in for some types only. A type that the build left out is listed
      // so that Kernel can refuse it, where ONNX Runtime would call the model invalid.
      for (const int32_t first : kCosineInputTypes) {
        for (const int32_t other : kCosineInputTypes) {
          if (CosineType(first, other) != 0 && (first == other || IsCosine(op.computation))) {
            ops.at(count++).emplace(api, op, first, other, *device);
          }
        }
      }
    }
  }
  return table;
}

}  // namespace

void UseFloat16Kernels(bool use) noexcept { uses_float16_kernels = use; }

OrtStatus* Register(OrtSessionOptions* options, const OrtApiBase* api_base,
                    std::initializer_list<const Device*> devices) noexcept {
  const OrtApi* api = api_base->GetApi(kApiVersion);
  if (api == nullptr) {
    return api_base->GetApi(1)->CreateStatus(ORT_FAIL, "l2norm needs ONNX Runtime 1.19.2 or later");
  }
  return Guarded(*api, [&] {
    static const auto ops = OpsByDevice(*api, devices);
    const Journal journal(*api, options);
    const Registration earlier = journal.Read();
    if (earlier.device_count >= devices.size()) return;
    auto* domain = earlier.domain == nullptr ? AddDomain(*api, options)
                                             : static_cast<OrtCustomOpDomain*>(earlier.domain);
    for (size_t device = earlier.device_count; device < devices.size(); ++device) {
      for (const auto& op : ops[device]) {
        if (op) Check(*api, api->CustomOpDomain_Add(domain, &*op));
      }
    }
    journal.Write(domain, devices.size());
  });
}

}  // namespace l2norm::ort
