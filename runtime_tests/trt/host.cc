// Takes the C++ plugin through the calls that TensorRT makes, with no TensorRT library.
#include <NvInferRuntime.h>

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
int64_t host_configure(DataType type, const Dims* shapes, const TensorFormat* formats,
                       int32_t count) {
  auto& build = As<IPluginV3OneBuild>(PluginCapabilityType::kBUILD);
  std::vector<DynamicPluginTensorDesc> inputs;
  descriptions.clear();
  for (int32_t i = 0; i < count; ++i) {
    descriptions.push_back({shapes[i], type, formats[i], 1});
    inputs.push_back({descriptions.back(), shapes[i], shapes[i], shapes[i]});
  }
  const int32_t outputs = build.getNbOutputs();
  const std::vector<DataType> types(count, type);
  std::vector<DataType> output_types(outputs);
  if (build.getOutputDataTypes(output_types.data(), outputs, types.data(), count) != 0 ||
      build.configurePlugin(inputs.data(), count, nullptr, outputs) != 0 ||
      Runtime().onShapeChange(descriptions.data(), count, nullptr, outputs) != 0) {
    return -1;
  }
  return static_cast<int64_t>(build.getWorkspaceSize(inputs.data(), count, nullptr, outputs));
}

// Whether the plugin takes these formats for its inputs and then its outputs.
bool host_takes(const Dims* shape, const TensorFormat* formats, int32_t count) {
  auto& build = As<IPluginV3OneBuild>(PluginCapabilityType::kBUILD);
  const int32_t outputs = build.getNbOutputs();
  std::vector<DynamicPluginTensorDesc> tensors(count);
  for (int32_t i = 0; i < count; ++i) {
    tensors[i].desc = {*shape, DataType::kHALF, formats[i], 1};
    if (!build.supportsFormatCombination(i, tensors.data(), count - outputs, outputs)) return false;
  }
  return true;
}

int32_t host_enqueue(const void* const* inputs, void* const* outputs, void* workspace,
                     cudaStream_t stream) {
  return Runtime().enqueue(descriptions.data(), nullptr, inputs, outputs, workspace, stream);
}
}
