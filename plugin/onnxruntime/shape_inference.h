// Tells ONNX Runtime the shape of a node's result, so that it does not trust a stale value_info.
#ifndef L2NORM_ONNXRUNTIME_SHAPE_INFERENCE_H_
#define L2NORM_ONNXRUNTIME_SHAPE_INFERENCE_H_

#include <onnxruntime_c_api.h>

#include "core/operators.h"

namespace l2norm::ort {

// Sets nothing where the shape is unknown or the node is invalid, which its kernel then reports.
void InferShape(const OrtApi& api, OrtShapeInferContext* context, const Operator& op) noexcept;

}  // namespace l2norm::ort

#endif  // L2NORM_ONNXRUNTIME_SHAPE_INFERENCE_H_
