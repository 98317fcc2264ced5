// The plugin's fields. Engines hold them, and l2norm/trt/fields.py has the same layout.
#ifndef L2NORM_TENSORRT_FIELDS_H_
#define L2NORM_TENSORRT_FIELDS_H_

#include <NvInferRuntime.h>

#include <array>

#include "core/operators.h"

namespace l2norm::trt {

inline constexpr const char* kPluginVersion = "1";

// The fields that the ONNX parser fills from a node's attributes.
const nvinfer1::PluginFieldCollection& DeclaredFields();

// Absent fields take their defaults. Throws an error that names the field and the cause.
Attributes ReadFields(const nvinfer1::PluginFieldCollection* fields);

// Points into `attributes`.
using StoredFields = std::array<nvinfer1::PluginField, 5>;
StoredFields FieldsToStore(const Attributes& attributes);

}  // namespace l2norm::trt

#endif  // L2NORM_TENSORRT_FIELDS_H_
