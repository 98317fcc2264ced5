#include "tensorrt/fields.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace l2norm::trt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;

// A plugin that knows only format 1 would read a channels-last tensor as a linear one.
constexpr int64_t kFormatVersion = 2;

// Either width will do: the parser narrows ONNX's integers, whatever type a field declares.
template <class Wide, class Narrow>
std::vector<Wide> Read(const PluginField& field, PluginFieldType wide, PluginFieldType narrow,
                       int32_t most, const char* expected) {
  if ((field.type != wide && field.type != narrow) || field.data == nullptr || field.length < 1 ||
      field.length > most) {
    throw std::invalid_argument(std::string(field.name) + " must be " + expected);
  }
  // Copied, since an engine's bytes need not be aligned.
  const auto copied = [&](auto values) {
    std::memcpy(values.data(), field.data, values.size() * sizeof values[0]);
    return std::vector<Wide>(values.begin(), values.end());
  };
  return field.type == wide ? copied(std::vector<Wide>(field.length))
                            : copied(std::vector<Narrow>(field.length));
}

std::vector<int64_t> ReadIntegers(const PluginField& field, int32_t most, const char* expected) {
  return Read<int64_t, int32_t>(field, PluginFieldType::kINT64, PluginFieldType::kINT32, most,
                                expected);
}

double ReadFloat(const PluginField& field) {
  return Read<double, float>(field, PluginFieldType::kFLOAT64, PluginFieldType::kFLOAT32, 1,
                             "one float")[0];
}

void ReadField(const PluginField& field, Settings& settings) {
  Attributes& attributes = settings.attributes;
  if (field.name == nullptr) throw std::invalid_argument("a field has no name");
  const std::string name = field.name;
  if (name == "format_version") {
    const int64_t version = ReadIntegers(field, 1, "one integer")[0];
    if (version < 1 || version > kFormatVersion) {
      throw std::invalid_argument("format_version is not 1 or 2: this engine needs a newer l2norm");
    }
  } else if (name == "axes") {
    attributes.axes = ReadIntegers(field, nvinfer1::Dims::MAX_DIMS, "1 to 8 integers");
  } else if (name == "sum_epsilon") {
    attributes.epsilons.sum_epsilon = ReadFloat(field);
  } else if (name == "min_norm") {
    attributes.epsilons.min_norm = ReadFloat(field);
  } else if (name == "norm_epsilon") {
    attributes.epsilons.norm_epsilon = ReadFloat(field);
  } else if (name == "channels_last") {
    settings.channels_last = ReadIntegers(field, 1, "one integer")[0];
  } else {
    throw std::invalid_argument("there is no field named '" + name + "'");
  }
}

}  // namespace

const nvinfer1::PluginFieldCollection& DeclaredFields() {
  static const Settings defaults;
  static const StoredFields stored = FieldsToStore(defaults);
  static const nvinfer1::PluginFieldCollection declared{static_cast<int32_t>(stored.size()) - 2,
                                                        &stored[1]};
  return declared;
}

Settings ReadFields(const nvinfer1::PluginFieldCollection* fields) {
  Settings settings;
  if (fields == nullptr) return settings;
  if (fields->nbFields < 0 || (fields->nbFields > 0 && fields->fields == nullptr)) {
    throw std::invalid_argument("the field collection is malformed");
  }
  for (int32_t i = 0; i < fields->nbFields; ++i) ReadField(fields->fields[i], settings);
  CheckAttributes(settings.attributes);
  return settings;
}

StoredFields FieldsToStore(const Settings& settings) {
  const Shape& axes = settings.attributes.axes;
  const Epsilons<double>& epsilons = settings.attributes.epsilons;
  return {{
      {"format_version", &kFormatVersion, PluginFieldType::kINT64, 1},
      {"axes", axes.data(), PluginFieldType::kINT64, static_cast<int32_t>(axes.size())},
      {"sum_epsilon", &epsilons.sum_epsilon, PluginFieldType::kFLOAT64, 1},
      {"min_norm", &epsilons.min_norm, PluginFieldType::kFLOAT64, 1},
      {"norm_epsilon", &epsilons.norm_epsilon, PluginFieldType::kFLOAT64, 1},
      {"channels_last", &settings.channels_last, PluginFieldType::kINT64, 1},
  }};
}

}  // namespace l2norm::trt
