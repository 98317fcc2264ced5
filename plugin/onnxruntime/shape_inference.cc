#include "onnxruntime/shape_inference.h"

#include <algorithm>
#include <random>
#include <string>

#include "core/cosine.h"
#include "onnxruntime/status.h"

namespace l2norm::ort {
namespace {

struct Dimension {
  int64_t extent = -1;
  std::string name;
};
using Dimensions = std::vector<Dimension>;

// The context keeps ownership.
const OrtTensorTypeAndShapeInfo* InputInfo(const OrtApi& api, const OrtShapeInferContext* context,
                                           size_t index) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  Check(api, api.ShapeInferContext_GetInputTypeShape(context, index, &info));
  return info;
}

int32_t InputType(const OrtApi& api, const OrtShapeInferContext* context, size_t index) {
  ONNXTensorElementDataType type{};
  Check(api, api.GetTensorElementType(InputInfo(api, context, index), &type));
  return type;
}

Dimensions InputShape(const OrtApi& api, const OrtShapeInferContext* context, size_t index) {
  const OrtTensorTypeAndShapeInfo* info = InputInfo(api, context, index);
  size_t rank = 0;
  Check(api, api.GetDimensionsCount(info, &rank));
  if (rank == 0) ThrowIf("ONNX Runtime reports an unknown rank as 0");
  Shape extents(rank);
  std::vector<const char*> names(rank, "");
  Check(api, api.GetDimensions(info, extents.data(), rank));
  Check(api, api.GetSymbolicDimensions(info, names.data(), rank));
  Dimensions shape;
  for (size_t axis = 0; axis < rank; ++axis) shape.push_back({extents[axis], names[axis]});
  return shape;
}

// Leaves `values` as it is if the node lacks the attribute.
void ReadIntegers(const OrtApi& api, const OrtShapeInferContext* context, const char* name,
                  OrtOpAttrType type, size_t most, Shape& values) {
  const OrtOpAttr* attribute = nullptr;
  const Owned<OrtStatus> absent(api.ShapeInferContext_GetAttribute(context, name, &attribute),
                                api.ReleaseStatus);
  if (absent != nullptr || attribute == nullptr) return;
  values.resize(most);
  size_t bytes = 0;
  Check(api, api.ReadOpAttr(attribute, type, values.data(), most * sizeof(int64_t), &bytes));
  values.resize(bytes / sizeof(int64_t));
}

Dimension Broadcast(const Dimension& a, const Dimension& b) {
  if (a.extent == 1) return b;
  if (b.extent == 1 || a.extent >= 0) return a;
  return b.extent >= 0 || a.name == b.name ? b : Dimension{};
}

Dimensions BroadcastShape(Dimensions shape, Dimensions other) {
  if (shape.size() < other.size()) shape.swap(other);
  std::transform(other.rbegin(), other.rend(), shape.rbegin(), shape.rbegin(), Broadcast);
  return shape;
}

Dimensions PairwiseShape(Dimensions a, Dimensions b) {
  if (a.size() < 2 || b.size() < 2) ThrowIf("the kernel refuses these ranks");
  // [..., N, 1] and [..., 1, M]
  a.back() = b.back() = {1, ""};
  std::swap(b.back(), b[b.size() - 2]);
  return BroadcastShape(a, b);
}

Dimensions ReducedShape(const OrtApi& api, const OrtShapeInferContext* context,
                        const Operator& op) {
  const Dimensions a = InputShape(api, context, 0);
  const Dimensions b = InputShape(api, context, 1);
  if (op.computation == Computation::kPairwise) return PairwiseShape(a, b);
  const Dimensions shape = BroadcastShape(a, b);
  Attributes attributes;
  Shape keepdims{attributes.keepdims};
  ReadIntegers(api, context, "axes", ORT_OP_ATTR_INTS, shape.size(), attributes.axes);
  ReadIntegers(api, context, "keepdims", ORT_OP_ATTR_INT, 1, keepdims);
  attributes.keepdims = keepdims.at(0);
  CheckAttributes(attributes);
  const auto [first, end] = AxisRange(attributes.axes, shape.size());
  Dimensions reduced;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const bool is_normalised = axis >= first && axis < end;
    if (!is_normalised) reduced.push_back(shape[axis]);
    if (is_normalised && attributes.keepdims == 1) reduced.push_back({1, ""});
  }
  return reduced;
}

// Equal names promise equal extents, and an optimised model carries its names to other processes.
std::string UniqueName() {
  std::random_device source;
  return "unknown_" + std::to_string(std::uniform_int_distribution<uint64_t>()(source));
}

}  // namespace

void InferShape(const OrtApi& api, OrtShapeInferContext* context, const Operator& op) noexcept try {
  // Only the first output: the API does not tell whether the node has the optional ones.
  const size_t like = op.outputs.front().shaped_like;
  Dimensions shape =
      like == kReduced ? ReducedShape(api, context, op) : InputShape(api, context, like);
  Shape extents;
  std::vector<const char*> names;
  for (auto& [extent, name] : shape) {
    // Without a name, ONNX Runtime would take -1 for the extent itself.
    if (extent < 0 && name.empty()) name = UniqueName();
    extents.push_back(extent);
    names.push_back(name.c_str());
  }
  int32_t type = InputType(api, context, 0);
  if (IsCosine(op.computation)) type = CosineType(type, InputType(api, context, 1));
  OrtTensorTypeAndShapeInfo* info = nullptr;
  Check(api, api.CreateTensorTypeAndShapeInfo(&info));
  const Owned<OrtTensorTypeAndShapeInfo> owned(info, api.ReleaseTensorTypeAndShapeInfo);
  Check(api, api.SetTensorElementType(info, static_cast<ONNXTensorElementDataType>(type)));
  Check(api, api.SetDimensions(info, extents.data(), extents.size()));
  Check(api, api.SetSymbolicDimensions(info, names.data(), names.size()));
  Check(api, api.ShapeInferContext_SetOutputTypeShape(context, 0, info));
} catch (const std::exception&) {
  return;
}

}  // namespace l2norm::ort
