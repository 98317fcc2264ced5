// The entry points that IPluginRegistry::loadLibrary looks for. Nothing here links to TensorRT.
#include <NvInferRuntime.h>

#include <iterator>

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

template <size_t kIndex>
Creator* CreatorOf() {
  static Creator creator(kOperators[kIndex]);
  return &creator;
}

}  // namespace
}  // namespace l2norm::trt

extern "C" {

nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  using l2norm::trt::CreatorOf;
  static nvinfer1::IPluginCreatorInterface* const creators[] = {CreatorOf<0>(), CreatorOf<1>(),
                                                                CreatorOf<2>(), CreatorOf<3>()};
  static_assert(std::size(creators) == std::size(l2norm::kOperators));
  count = std::size(creators);
  return creators;
}

void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { l2norm::trt::SetLoggerFinder(finder); }

// Of the headers. ILoggerFinder's layout differs between major versions, so a host must match it.
int32_t l2norm_trt_major_version() { return NV_TENSORRT_MAJOR; }
}
