// Takes the C++ plugin through the calls that TensorRT makes, with no TensorRT library.
#include <NvInferRuntime.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);
extern "C" void setLoggerFinder(ILoggerFinder* finder);

namespace {

struct Log final : ILogger, ILoggerFinder {
  void log(Severity /*severity*/, const char* message) noexcept override { text += message; }
  ILogger* findLogger() override { return this; }
  std::string text;
} logger;

IPluginRegistry* registry = nullptr;
std::unique_ptr<IPluginV3> plugin;

template <class Capability>
Capability& As(PluginCapabilityType type) {
  return *static_cast<Capability*>(plugin->getCapabilityInterface(type));
}

IPluginV3OneRuntime& Runtime() { return As<IPluginV3OneRuntime>(PluginCapabilityType::kRUNTIME); }

std::vector<PluginTensorDesc> descriptions;

}  // namespace

extern "C" {

const char* host_log() { return logger.text.c_str(); }

// Makes host_create ask a real TensorRT's registry for its creator.
void host_use_registry(IPluginRegistry* real) { registry = real; }

// Create, clone, serialise, recreate and attach; each object dies once the next exists.
const PluginFieldCollection* host_create(int op, const PluginField* fields, int32_t count) {
  logger.text.clear();
  setLoggerFinder(&logger);
  int32_t creators = 0;
  auto* creator = static_cast<IPluginCreatorV3One*>(getCreators(creators)[op]);
  if (registry != nullptr) {
    creator = static_cast<IPluginCreatorV3One*>(
        registry->getCreator(creator->getPluginName(), "1", "ai.l2norm"));
  }
  const PluginFieldCollection given{count, fields};
  plugin.reset(creator->createPlugin("site", &given, TensorRTPhase::kBUILD));
  if (!plugin) return nullptr;
  plugin.reset(plugin->clone());
  plugin.reset(
      creator->createPlugin("site", Runtime().getFieldsToSerialize(), TensorRTPhase::kRUNTIME));
  plugin.reset(Runtime().attachToContext(nullptr));
  return Runtime().getFieldsToSerialize();
}

// The workspace's size, or -1 if the plugin refuses these inputs.
int64_t host_configure(DataType type, const Dims* shapes, int32_t count) {
  auto& build = As<IPluginV3OneBuild>(PluginCapabilityType::kBUILD);
  std::vector<DynamicPluginTensorDesc> inputs;
  descriptions.clear();
  std::for_each(shapes, shapes + count, [&](const Dims& shape) {
    descriptions.push_back({shape, type, TensorFormat::kLINEAR, 1});
    inputs.push_back({descriptions.back(), shape, shape, shape});
  });
  const int32_t outputs = build.getNbOutputs();
  const std::vector<DataType> types(count, type);
  std::vector<DataType> output_types(outputs);
  if (build.getOutputDataTypes(output_types.data(), outputs, types.data(), count) != 0 ||
      !build.supportsFormatCombination(0, inputs.data(), count, outputs) ||
      build.configurePlugin(inputs.data(), count, nullptr, outputs) != 0 ||
      Runtime().onShapeChange(descriptions.data(), count, nullptr, outputs) != 0) {
    return -1;
  }
  return static_cast<int64_t>(build.getWorkspaceSize(inputs.data(), count, nullptr, outputs));
}

int32_t host_enqueue(const void* const* inputs, void* const* outputs, void* workspace,
                     cudaStream_t stream) {
  return Runtime().enqueue(descriptions.data(), nullptr, inputs, outputs, workspace, stream);
}
}
