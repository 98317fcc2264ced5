// The entry points that IPluginRegistry::loadLibrary looks for. Nothing here links to TensorRT.
#include <NvInferRuntime.h>

#include <deque>

#include "tensorrt/fields.h"
#include "tensorrt/log.h"
#include "tensorrt/plugin.h"

namespace l2norm::trt {
namespace {

class Creator final : public nvinfer1::IPluginCreatorV3One {
 public:
  explicit Creator(const Operator& op) : op_(op) {}

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

  const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override {
    return &DeclaredFields();
  }

  nvinfer1::IPluginV3* createPlugin(const char* name, const nvinfer1::PluginFieldCollection* fields,
                                    nvinfer1::TensorRTPhase /*phase*/) noexcept override {
    const char* layer = name == nullptr ? "" : name;
    return Guarded<nvinfer1::IPluginV3*>(op_.name, layer, nullptr,
                                         [&] { return NewPlugin(op_, layer, ReadFields(fields)); });
  }

 private:
  const Operator& op_;
};

}  // namespace
}  // namespace l2norm::trt

extern "C" {

nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static std::deque<l2norm::trt::Creator> creators;
  static const auto addresses = [] {
    std::vector<nvinfer1::IPluginCreatorInterface*> all;
    for (const l2norm::Operator& op : l2norm::Operators()) {
      if (op.has_cuda_kernel) all.push_back(&creators.emplace_back(op));
    }
    return all;
  }();
  count = static_cast<int32_t>(addresses.size());
  return addresses.data();
}

void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { l2norm::trt::SetLoggerFinder(finder); }

// The version of the headers. A host must match it, because ILoggerFinder's layout changes with it.
int32_t l2norm_trt_major_version() { return NV_TENSORRT_MAJOR; }
}
