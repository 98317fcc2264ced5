#include "onnxruntime/kernel.h"

#include <cstring>

#include "core/selection.h"
#include "onnxruntime/status.h"

namespace l2norm::ort {
namespace {

// Returns the input's data, and sets its shape.
const void* ReadInput(const OrtApi& api, const OrtKernelContext* context, size_t index,
                      Shape& dims) {
  const OrtValue* value = nullptr;
  Check(api, api.KernelContext_GetInput(context, index, &value));
  if (value == nullptr) ThrowIf("an input is missing");
  OrtTensorTypeAndShapeInfo* shape = nullptr;
  Check(api, api.GetTensorTypeAndShape(value, &shape));
  const Owned<OrtTensorTypeAndShapeInfo> owned(shape, api.ReleaseTensorTypeAndShapeInfo);
  size_t rank = 0;
  Check(api, api.GetDimensionsCount(shape, &rank));
  dims.resize(rank);
  Check(api, api.GetDimensions(shape, dims.data(), rank));
  void* data = nullptr;
  Check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return data;
}

// Null for an output that the node leaves out.
void* MakeOutput(const OrtApi& api, OrtKernelContext* context, size_t index, const Shape& dims) {
  OrtValue* value = nullptr;
  Check(api, api.KernelContext_GetOutput(context, index, dims.data(), dims.size(), &value));
  void* data = nullptr;
  if (value != nullptr) Check(api, api.GetTensorMutableData(value, &data));
  return data;
}

std::string NodeName(const OrtApi& api, const OrtKernelInfo* info) {
  size_t size = 0;
  Check(api, api.KernelInfo_GetNodeName(info, nullptr, &size));
  std::string name(size, '\0');
  Check(api, api.KernelInfo_GetNodeName(info, name.data(), &size));
  name.pop_back();
  return name;
}

// The node's own. A minimal build of ONNX Runtime ignores the types that custom operators are
// registered for, and gives a node to any one that has its name.
int32_t ElementType(const OrtApi& api, const OrtKernelInfo* info, size_t index) {
  OrtTypeInfo* input = nullptr;
  Check(api, api.KernelInfo_GetInputTypeInfo(info, index, &input));
  const Owned<OrtTypeInfo> owned(input, api.ReleaseTypeInfo);
  const OrtTensorTypeAndShapeInfo* tensor = nullptr;
  Check(api, api.CastTypeInfoToTensorInfo(input, &tensor));
  if (tensor == nullptr) ThrowIf("the input is not a tensor");
  ONNXTensorElementDataType type{};
  Check(api, api.GetTensorElementType(tensor, &type));
  return type;
}

// An attribute of the wrong type must not pass for an absent one, and only the error's text tells
// the two apart.
bool IsPresent(const OrtApi& api, OrtStatus* status, const std::string& name,
               const char* expected) {
  if (status == nullptr) return true;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  if (std::strstr(api.GetErrorMessage(status), "No attribute with") != nullptr) return false;
  throw std::invalid_argument(name + " must be " + expected);
}

// ONNX Runtime hands a node of any later version to this kernel, and does not tell it the model's
// opset. So such a node states its version in an attribute, which TensorRT's parser also reads.
void CheckVersion(const OrtApi& api, const OrtKernelInfo* info) {
  char version[16] = {};
  size_t size = sizeof version;
  OrtStatus* status = api.KernelInfoGetAttribute_string(info, "plugin_version", version, &size);
  if (IsPresent(api, status, "plugin_version", "a version number, as a string") &&
      version != std::to_string(kOperatorVersion)) {
    throw std::invalid_argument(std::string("this release does not know operator version ") +
                                version + ": upgrade l2norm");
  }
}

Attributes ReadAttributes(const OrtApi& api, const OrtKernelInfo* info, const Operator& op) {
  const auto read_float = [&](const char* name) {
    float value = 0;
    OrtStatus* status = api.KernelInfoGetAttribute_float(info, name, &value);
    return IsPresent(api, status, name, "a float") ? value : 0;
  };
  Attributes attributes;
  attributes.epsilons = {read_float("sum_epsilon"), read_float("min_norm"),
                         read_float("norm_epsilon")};
  if (IsCosine(op.computation)) attributes.min_product = read_float("min_product");
  if (op.computation == Computation::kCosine) {
    IsPresent(api, api.KernelInfoGetAttribute_int64(info, "keepdims", &attributes.keepdims),
              "keepdims", "an integer");
  }
  size_t count = 0;
  const auto read_axes = [&](int64_t* axes) {
    return api.KernelInfoGetAttributeArray_int64(info, "axes", axes, &count);
  };
  if (IsPresent(api, read_axes(nullptr), "axes", "a list of integers")) {
    attributes.axes.resize(count);
    Check(api, read_axes(attributes.axes.data()));
  }
  CheckAttributes(attributes);
  return attributes;
}

}  // namespace

Kernel::Kernel(const OrtApi& api, const OrtKernelInfo* info, const Operator& op,
               const Device& device)
    : api_(api), op_(op), device_(device), node_name_(NodeName(api, info)) {
  NamingTheNode([&] {
    type_ = ElementType(api, info, 0);
    b_type_ = IsCosine(op.computation) ? ElementType(api, info, 1) : type_;
    if (&device == &kCpuDevice) ThrowIf(CheckBuilt(op.computation, type_, b_type_));
    CheckVersion(api, info);
    attributes_ = ReadAttributes(api, info, op);
  });
}

void Kernel::Compute(OrtKernelContext* context) const {
  NamingTheNode([&] {
    std::vector<Shape> shapes(op_.inputs.size());
    Operands operands{};
    operands.b_type = b_type_;
    for (size_t i = 0; i < shapes.size(); ++i) {
      operands.*op_.inputs[i].data = ReadInput(api_, context, i, shapes[i]);
    }
    Describe(op_, attributes_, type_, shapes, operands);
    for (size_t i = 0; i < op_.outputs.size(); ++i) {
      const Output& output = op_.outputs[i];
      operands.*output.data =
          MakeOutput(api_, context, i, OutputShape(output, attributes_, shapes, operands));
    }
    ThrowIf(device_.run(api_, context, operands));
  });
}

}  // namespace l2norm::ort
