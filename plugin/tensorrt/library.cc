// The creators, and the entry points that loadLibrary looks for. Nothing here links to TensorRT.
#include <NvInferRuntime.h>

#include <deque>
#include <utility>

#include "tensorrt/fields.h"
#include "tensorrt/log.h"
#include "tensorrt/plugin.h"
#include "tensorrt/registry.h"

namespace l2norm::trt {
namespace {

class Creator final : public nvinfer1::IPluginCreatorV3One {
 public:
  Creator(const Operator& op, const char* domain) : op_(op), domain_(domain) {}

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return domain_; }

  const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override {
    return &DeclaredFields();
  }

  nvinfer1::IPluginV3* createPlugin(const char* name, const nvinfer1::PluginFieldCollection* fields,
                                    nvinfer1::TensorRTPhase /*phase*/) noexcept override {
    const char* layer = name == nullptr ? "" : name;
    return Guarded<nvinfer1::IPluginV3*>(op_.name, layer, nullptr, [&] {
      Settings settings = ReadFields(fields);
      if (domain_ == kChannelsLastNamespace) settings.channels_last = 1;
      return NewPlugin(op_, layer, std::move(settings));
    });
  }

 private:
  const Operator& op_;
  const char* domain_;
};

// If a host only opens the library, this keeps its creators in the global registry until it is
// closed. If TensorRT opens it, TensorRT decides which registry gets them.
class Library {
 public:
  Library() {
    for (const char* domain : {kDomain, kChannelsLastNamespace.data()}) {
      for (const Operator& op : Operators()) {
        if (op.has_cuda_kernel) offered_.push_back(&creators_.emplace_back(op, domain));
      }
    }
    if (IsCalledByTensorRt()) return;
    for (auto* registry : FindRegistries()) {
      for (Creator& creator : creators_) {
        if (registry->registerCreator(creator, creator.getPluginNamespace())) {
          entries_.emplace_back(registry, &creator);
        }
      }
    }
    // loadLibrary fails on a creator that is registered already, and also if it gets none.
    if (!entries_.empty()) offered_ = {&creators_.emplace_back(Operators()[0], "ai.l2norm.spare")};
  }

  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  ~Library() {
    for (const auto& [registry, creator] : entries_) registry->deregisterCreator(*creator);
  }

  // What is left for loadLibrary to register.
  const std::vector<nvinfer1::IPluginCreatorInterface*>& offered() const { return offered_; }

 private:
  std::deque<Creator> creators_;
  std::vector<nvinfer1::IPluginCreatorInterface*> offered_;
  std::vector<std::pair<nvinfer1::IPluginRegistry*, Creator*>> entries_;
};

Library library;

}  // namespace
}  // namespace l2norm::trt

extern "C" {

nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  const auto& creators = l2norm::trt::library.offered();
  count = static_cast<int32_t>(creators.size());
  return creators.data();
}

void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { l2norm::trt::SetLoggerFinder(finder); }

// The version of the headers. A host must match it, because the interfaces' layout changes with it.
int32_t l2norm_trt_major_version() { return NV_TENSORRT_MAJOR; }

int32_t l2norm_trt_fits(int32_t major, int32_t minor) {
  return l2norm::trt::Fits(major, minor) ? 1 : 0;
}
}
