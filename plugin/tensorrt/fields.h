// The plugin's fields. Engines hold them, and l2norm/trt/fields.py has the same layout.
#ifndef L2NORM_TENSORRT_FIELDS_H_
#define L2NORM_TENSORRT_FIELDS_H_

#include <NvInferRuntime.h>

#include <array>
#include <string_view>

#include "core/operators.h"

namespace l2norm::trt {

inline constexpr const char* kPluginVersion = "1";
// Its creators set `channels_last`. Were that a declared field, the parser would warn of each node
// that lacks it.
inline constexpr std::string_view kChannelsLastNamespace = "ai.l2norm.channels_last";

struct Settings {
  Attributes attributes;
  // Not 0 to refuse the linear format where a channels-last one fits.
  int64_t channels_last = 0;
};

// The fields that the ONNX parser fills from a node's attributes.
const nvinfer1::PluginFieldCollection& DeclaredFields();

// Absent fields take their defaults. Throws an error that names the field and the cause.
Settings ReadFields(const nvinfer1::PluginFieldCollection* fields);

// Points into `settings`.
using StoredFields = std::array<nvinfer1::PluginField, 6>;
StoredFields FieldsToStore(const Settings& settings);

}  // namespace l2norm::trt

#endif  // L2NORM_TENSORRT_FIELDS_H_
