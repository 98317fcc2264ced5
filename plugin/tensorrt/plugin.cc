#include "tensorrt/plugin.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "capi/l2norm_cuda.h"
#include "tensorrt/fields.h"
#include "tensorrt/log.h"

namespace l2norm::trt {
namespace {

using namespace nvinfer1;

constexpr int32_t kFailure = -1;

void Check(const char* error) {
  if (error != nullptr) throw std::runtime_error(error);
}

// 0 for a type that the kernels do not have.
int32_t KernelType(DataType type) {
  if (type == DataType::kFLOAT) return L2NORM_FLOAT32;
  if (type == DataType::kHALF) return L2NORM_FLOAT16;
  return type == DataType::kBF16 ? L2NORM_BFLOAT16 : 0;
}

const int64_t* End(const Dims& dims) {
  return dims.d + std::clamp(dims.nbDims, 0, int32_t{Dims::MAX_DIMS});
}

int64_t Volume(const Dims& dims) {
  return std::accumulate(dims.d, End(dims), int64_t{1}, std::multiplies<>());
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  Plugin(const Operator& op, std::string layer, Attributes attributes)
      : op_(op), layer_(std::move(layer)), attributes_(std::move(attributes)) {}
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    return Guarded<IPluginV3*>(op_.name, layer_.c_str(), nullptr,
                               [&] { return NewPlugin(op_, layer_, attributes_); });
  }

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

  int32_t getNbOutputs() const noexcept override {
    return static_cast<int32_t>(op_.output_count());
  }

  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override {
    return Status([&] {
      CheckInputCount(input_count);
      if (KernelType(inputs[0]) == 0 ||
          std::count(inputs, inputs + input_count, inputs[0]) != input_count) {
        Check("the inputs must all be float32, all float16 or all bfloat16");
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
      std::copy_n(inputs + x_index(), output_count, outputs);
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t /*input_count*/,
                                 int32_t /*output_count*/) noexcept override {
    const PluginTensorDesc& tensor = tensors[position].desc;
    return tensor.format == TensorFormat::kLINEAR && tensor.type == tensors[0].desc.type &&
           KernelType(tensor.type) != 0;
  }

  // Refuses bad shapes at build time. A profile's largest shapes must fit together like any others.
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
      return l2norm_cuda_workspace_bound(&largest, op_.output_count() == 2 ? 1 : 0);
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
      const l2norm_problem problem =
          Describe(tensors[0].type, [&](int i) { return tensors[i].dims; });
      const void* scale = op_.is_scaled ? inputs[x_index() + 1] : nullptr;
      if (op_.is_gradient) {
        Check(l2norm_cuda_backward(&problem, inputs[0], inputs[1], scale, outputs[0],
                                   op_.is_scaled ? outputs[1] : nullptr, workspace, stream));
      } else {
        Check(l2norm_cuda_forward(&problem, inputs[0], scale, outputs[0], workspace, stream));
      }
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

  int x_index() const { return op_.is_gradient ? 1 : 0; }

  void CheckInputCount(int32_t count) const {
    if (static_cast<size_t>(count) != op_.input_count()) Check("it has the wrong number of inputs");
  }

  // shape_of(i) is the shape of the i-th input.
  template <class ShapeOf>
  l2norm_problem Describe(DataType type, const ShapeOf& shape_of) const {
    const Dims first = shape_of(0);
    const Dims x = shape_of(x_index());
    if (!std::equal(first.d, End(first), x.d, End(x))) Check("dY and X must have the same shape");
    const int64_t scale = op_.is_scaled ? Volume(shape_of(x_index() + 1)) : kUnscaled;
    l2norm_problem problem{};
    Check(DescribeProblem(attributes_, KernelType(type), x.d, End(x) - x.d, scale, problem));
    return problem;
  }

  l2norm_problem DescribeLargest(const DynamicPluginTensorDesc* inputs) const {
    return Describe(inputs[0].desc.type, [&](int i) { return inputs[i].max; });
  }

  const Operator& op_;
  const std::string layer_;
  const Attributes attributes_;
  const StoredFields fields_ = FieldsToStore(attributes_);
  const PluginFieldCollection collection_{static_cast<int32_t>(fields_.size()), fields_.data()};
};

}  // namespace

IPluginV3* NewPlugin(const Operator& op, std::string layer, Attributes attributes) {
  return new Plugin(op, std::move(layer), std::move(attributes));
}

}  // namespace l2norm::trt
