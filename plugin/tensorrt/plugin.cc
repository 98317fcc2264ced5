#include "tensorrt/plugin.h"

#include <algorithm>
#include <utility>

#include "capi/l2norm_cuda.h"
#include "cuda/launch.h"
#include "tensorrt/formats.h"
#include "tensorrt/log.h"

namespace l2norm::trt {
namespace {

using namespace nvinfer1;

constexpr int32_t kFailure = -1;

// 0 for a type that the kernels do not have.
int32_t KernelType(DataType type) {
  if (type == DataType::kFLOAT) return L2NORM_FLOAT32;
  if (type == DataType::kHALF) return L2NORM_FLOAT16;
  return type == DataType::kBF16 ? L2NORM_BFLOAT16 : 0;
}

Shape ShapeOf(const Dims& dims) {
  return {dims.d, dims.d + std::clamp(dims.nbDims, 0, int32_t{Dims::MAX_DIMS})};
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  Plugin(const Operator& op, std::string layer, Settings settings)
      : op_(op), layer_(std::move(layer)), settings_(std::move(settings)) {}
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    return Guarded<IPluginV3*>(op_.name, layer_.c_str(), nullptr,
                               [&] { return NewPlugin(op_, layer_, settings_); });
  }

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

  int32_t getNbOutputs() const noexcept override {
    return static_cast<int32_t>(op_.outputs.size());
  }

  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override {
    return Status([&] {
      CheckInputCount(input_count);
      if (KernelType(inputs[0]) == 0 ||
          std::count(inputs, inputs + input_count, inputs[0]) != input_count) {
        ThrowIf("the inputs must all be float32, all float16 or all bfloat16");
      }
      std::fill_n(outputs, output_count, inputs[0]);
    });
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count,
                          const DimsExprs* /*shape_inputs*/, int32_t /*shape_input_count*/,
                          DimsExprs* outputs, int32_t output_count,
                          IExprBuilder& /*builder*/) noexcept override {
    return Status([&] {
      CheckInputCount(input_count);
      for (int32_t i = 0; i < output_count; ++i) outputs[i] = inputs[op_.outputs.at(i).shaped_like];
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t /*input_count*/,
                                 int32_t /*output_count*/) noexcept override {
    const PluginTensorDesc& tensor = tensors[position].desc;
    const PluginTensorDesc& first = tensors[0].desc;
    if (tensor.type != first.type || KernelType(tensor.type) == 0) return false;
    if (position == 0) return Takes(settings_, tensor, tensor.format);
    return tensor.format == (IsLikeScale(position) ? TensorFormat::kLINEAR : first.format);
  }

  // Checks the profile's largest shapes, so that bad ones are refused when the engine is built.
  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const DynamicPluginTensorDesc* /*outputs*/,
                          int32_t /*output_count*/) noexcept override {
    return Status([&] {
      CheckInputCount(input_count);
      DescribeLargest(inputs);
    });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t /*input_count*/,
                          const DynamicPluginTensorDesc* /*outputs*/,
                          int32_t /*output_count*/) const noexcept override {
    return Guarded<size_t>(op_.name, layer_.c_str(), 0, [&] {
      const l2norm_problem largest = DescribeLargest(inputs);
      return l2norm_cuda_workspace_bound(&largest,
                                         op_.outputs.back().data == &Operands::dscale ? 1 : 0);
    });
  }

  int32_t onShapeChange(const PluginTensorDesc* /*inputs*/, int32_t input_count,
                        const PluginTensorDesc* /*outputs*/,
                        int32_t /*output_count*/) noexcept override {
    return Status([&] { CheckInputCount(input_count); });
  }

  int32_t enqueue(const PluginTensorDesc* tensors, const PluginTensorDesc* /*output_tensors*/,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return Status([&] {
      Operands operands = DescribeInputs(tensors[0], [&](size_t i) { return tensors[i].dims; });
      for (size_t i = 0; i < op_.inputs.size(); ++i) operands.*op_.inputs[i].data = inputs[i];
      for (size_t i = 0; i < op_.outputs.size(); ++i) operands.*op_.outputs[i].data = outputs[i];
      ThrowIf(cuda::Enqueue(operands, workspace, stream));
    });
  }

  IPluginV3* attachToContext(IPluginResourceContext* /*context*/) noexcept override {
    return clone();
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }

 private:
  template <class Body>
  int32_t Status(const Body& body) const noexcept {
    return Guarded(op_.name, layer_.c_str(), kFailure, [&] {
      body();
      return 0;
    });
  }

  void CheckInputCount(size_t count) const {
    if (count != op_.inputs.size()) ThrowIf("it has the wrong number of inputs");
  }

  // `position` counts the inputs and then the outputs.
  bool IsLikeScale(size_t position) const {
    const size_t inputs = op_.inputs.size();
    const size_t input = position < inputs ? position : op_.outputs[position - inputs].shaped_like;
    return op_.inputs[input].data == &Operands::scale;
  }

  template <class DimsOfInput>
  Operands DescribeInputs(const PluginTensorDesc& first, const DimsOfInput& dims_of) const {
    std::vector<Shape> shapes(op_.inputs.size());
    for (size_t i = 0; i < shapes.size(); ++i) shapes[i] = ShapeOf(dims_of(i));
    Operands operands{};
    Describe(op_, settings_.attributes, KernelType(first.type), shapes, operands);
    if (IsChannelsLast(settings_, first)) {
      operands.problem.outer *= std::exchange(operands.problem.inner, 1);
    }
    return operands;
  }

  l2norm_problem DescribeLargest(const DynamicPluginTensorDesc* inputs) const {
    return DescribeInputs(inputs[0].desc, [&](size_t i) { return inputs[i].max; }).problem;
  }

  const Operator& op_;
  const std::string layer_;
  const Settings settings_;
  const StoredFields fields_ = FieldsToStore(settings_);
  const PluginFieldCollection collection_{static_cast<int32_t>(fields_.size()), fields_.data()};
};

}  // namespace

IPluginV3* NewPlugin(const Operator& op, std::string layer, Settings settings) {
  return new Plugin(op, std::move(layer), std::move(settings));
}

}  // namespace l2norm::trt
