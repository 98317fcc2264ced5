#include "onnxruntime/kernel.h"

#include <array>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "onnxruntime/status.h"

namespace l2norm::ort {
namespace {

struct Input {
  const void* data = nullptr;
  std::vector<int64_t> dims;
};

Input ReadInput(const OrtApi& api, const OrtKernelContext* context, size_t index) {
  const OrtValue* value = nullptr;
  Check(api, api.KernelContext_GetInput(context, index, &value));
  if (value == nullptr) throw std::runtime_error("an input is missing");
  OrtTensorTypeAndShapeInfo* shape = nullptr;
  Check(api, api.GetTensorTypeAndShape(value, &shape));
  const Owned<OrtTensorTypeAndShapeInfo> owned(shape, api.ReleaseTensorTypeAndShapeInfo);
  size_t rank = 0;
  Check(api, api.GetDimensionsCount(shape, &rank));
  std::vector<int64_t> dims(rank);
  Check(api, api.GetDimensions(shape, dims.data(), rank));
  void* data = nullptr;
  Check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return {data, std::move(dims)};
}

// Null for an output that the node leaves out.
void* MakeOutput(const OrtApi& api, OrtKernelContext* context, size_t index,
                 const std::vector<int64_t>& dims) {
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

std::string Listed(const std::vector<int64_t>& values) {
  std::string text;
  for (const int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

}  // namespace

Kernel::Kernel(const OrtApi& api, const OrtKernelInfo* info, const Operator& op, int32_t type,
               const Device& device)
    : api_(api), op_(op), type_(type), device_(device), node_name_(NodeName(api, info)) {
  CheckVersion(info);
  ReadAxes(info);
  attributes_.epsilons = {ReadEpsilon(info, "sum_epsilon"), ReadEpsilon(info, "min_norm"),
                          ReadEpsilon(info, "norm_epsilon")};
  if (const char* error = CheckAttributes(attributes_)) Fail(error);
}

void Kernel::Compute(OrtKernelContext* context) const {
  size_t index = 0;
  const Input dy = op_.is_gradient ? ReadInput(api_, context, index++) : Input{};
  const Input x = ReadInput(api_, context, index++);
  const Input scale = op_.is_scaled ? ReadInput(api_, context, index) : Input{};
  if (op_.is_gradient && dy.dims != x.dims) {
    Fail("dY has shape " + Listed(dy.dims) + ", but X has shape " + Listed(x.dims));
  }

  Operands operands{{}, op_.is_gradient, dy.data, x.data, scale.data, nullptr, nullptr};
  const int64_t scale_elements =
      op_.is_scaled
          ? std::accumulate(scale.dims.begin(), scale.dims.end(), int64_t{1}, std::multiplies<>())
          : kUnscaled;
  if (const char* error = DescribeProblem(attributes_, type_, x.dims.data(), x.dims.size(),
                                          scale_elements, operands.problem)) {
    Fail(error + (" (axes " + Listed(attributes_.axes)) + ", X " + Listed(x.dims) +
         (op_.is_scaled ? ", S " + Listed(scale.dims) : "") + ")");
  }
  operands.out = MakeOutput(api_, context, 0, x.dims);
  if (op_.output_count() == 2) operands.dscale = MakeOutput(api_, context, 1, scale.dims);
  if (const char* error = device_.run(api_, context, operands)) Fail(error);
}

// ONNX Runtime hands a node of any later version to this kernel, and does not tell it the model's
// opset. Such a node states its version itself, as TensorRT's parser also needs.
void Kernel::CheckVersion(const OrtKernelInfo* info) const {
  std::array<char, 16> version{};
  size_t size = version.size();
  OrtStatus* status =
      api_.KernelInfoGetAttribute_string(info, "plugin_version", version.data(), &size);
  if (IsPresent(status, "plugin_version", "a version number, as a string") &&
      version.data() != std::to_string(kOperatorVersion)) {
    Fail(std::string("this release does not know operator version ") + version.data() +
         ": upgrade l2norm");
  }
}

float Kernel::ReadEpsilon(const OrtKernelInfo* info, const char* name) const {
  float value = 0;
  OrtStatus* status = api_.KernelInfoGetAttribute_float(info, name, &value);
  return IsPresent(status, name, "a float") ? value : 0;
}

void Kernel::ReadAxes(const OrtKernelInfo* info) {
  size_t count = 0;
  OrtStatus* status = api_.KernelInfoGetAttributeArray_int64(info, "axes", nullptr, &count);
  if (!IsPresent(status, "axes", "a list of integers")) return;
  attributes_.axes.resize(count);
  if (count == 0) return;
  Check(api_,
        api_.KernelInfoGetAttributeArray_int64(info, "axes", attributes_.axes.data(), &count));
}

// An attribute of the wrong type must not pass for an absent one, and only the text tells.
bool Kernel::IsPresent(OrtStatus* status, const char* name, const char* expected) const {
  if (status == nullptr) return true;
  const Owned<OrtStatus> owned(status, api_.ReleaseStatus);
  if (std::strstr(api_.GetErrorMessage(status), "No attribute with") != nullptr) return false;
  Fail(std::string(name) + " must be " + expected);
}

void Kernel::Fail(const std::string& cause) const {
  throw std::runtime_error(std::string(op_.name) + " node '" + node_name_ + "': " + cause);
}

}  // namespace l2norm::ort
