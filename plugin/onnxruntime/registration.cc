#include "onnxruntime/registration.h"

#include <deque>

#include "onnxruntime/kernel.h"
#include "onnxruntime/status.h"

namespace l2norm::ort {
namespace {

// The oldest API that has KernelContext_GetScratchBuffer. Every later runtime still serves it.
constexpr uint32_t kApiVersion = 18;

// One operator, for one type on one device.
class CustomOp : public OrtCustomOp {
 public:
  CustomOp(const Operator& op, int32_t type, const Device& device)
      : OrtCustomOp{}, op_(op), type_(type), device_(device) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp* self) { return Of(self).op_.name; };
    GetExecutionProviderType = [](const OrtCustomOp* self) {
      return Of(self).device_.execution_provider;
    };
    GetStartVersion = GetEndVersion = [](const OrtCustomOp*) { return kOperatorVersion; };
    GetInputTypeCount = [](const OrtCustomOp* self) { return Of(self).op_.input_count(); };
    GetOutputTypeCount = [](const OrtCustomOp* self) { return Of(self).op_.output_count(); };
    GetInputType = GetOutputType = [](const OrtCustomOp* self, size_t) {
      return static_cast<ONNXTensorElementDataType>(Of(self).type_);
    };
    GetInputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t index) {
      return index == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    // InferOutputShapeFn stays null: its API cannot express an unknown rank or dimension, and a
    // wrong guess corrupts a following Shape. Files carry value_info instead.
    CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi* api, const OrtKernelInfo* info,
                        void** kernel) {
      const CustomOp& op = Of(self);
      return Guarded(*api, [&] { *kernel = new Kernel(*api, info, op.op_, op.type_, op.device_); });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* context) {
      const Kernel& kernel = *static_cast<Kernel*>(state);
      return Guarded(kernel.api(), [&] { kernel.Compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

 private:
  static const CustomOp& Of(const OrtCustomOp* self) { return *static_cast<const CustomOp*>(self); }

  const Operator& op_;
  int32_t type_;
  const Device& device_;
};

// Sessions point into the domain, so it lives as long as the library.
class Domain {
 public:
  Domain(const OrtApi& api, std::initializer_list<const Device*> devices)
      : domain_(nullptr, api.ReleaseCustomOpDomain) {
    OrtCustomOpDomain* domain = nullptr;
    Check(api, api.CreateCustomOpDomain(kDomain, &domain));
    domain_.reset(domain);
    for (const Device* device : devices) {
      for (const Operator& op : kOperators) {
        for (const int32_t type :
             {L2NORM_FLOAT32, L2NORM_FLOAT64, L2NORM_FLOAT16, L2NORM_BFLOAT16}) {
          Check(api, api.CustomOpDomain_Add(domain, &ops_.emplace_back(op, type, *device)));
        }
      }
    }
  }

  OrtCustomOpDomain* get() const { return domain_.get(); }

 private:
  std::deque<CustomOp> ops_;
  Owned<OrtCustomOpDomain> domain_;
};

}  // namespace

OrtStatus* Register(OrtSessionOptions* options, const OrtApiBase* api_base,
                    std::initializer_list<const Device*> devices) noexcept {
  const OrtApi* api = api_base->GetApi(kApiVersion);
  if (api == nullptr) {
    return api_base->GetApi(1)->CreateStatus(ORT_FAIL, "l2norm needs ONNX Runtime 1.19.2 or later");
  }
  return Guarded(*api, [&] {
    static const Domain domain(*api, devices);
    Check(*api, api->AddCustomOpDomain(options, domain.get()));
  });
}

}  // namespace l2norm::ort
