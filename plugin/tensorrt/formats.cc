#include "tensorrt/formats.h"

namespace l2norm::trt {

using nvinfer1::TensorFormat;

bool Takes(const Settings& settings, const nvinfer1::PluginTensorDesc& x, TensorFormat format) {
  const Shape& axes = settings.attributes.axes;
  const int32_t rank = x.dims.nbDims;
  const bool is_on_channels =
      (rank == 4 || rank == 5) && axes.size() == 1 && (axes[0] == 1 || axes[0] == 1 - rank);
  if (!is_on_channels) return format == TensorFormat::kLINEAR;
  if (format == (rank == 4 ? TensorFormat::kHWC : TensorFormat::kDHWC)) return true;
  if (settings.channels_last != 0) return false;
  // These pad the channels to a multiple of 8. A dynamic count is -1.
  if (format == (rank == 4 ? TensorFormat::kHWC8 : TensorFormat::kDHWC8)) {
    return x.dims.d[1] % 8 == 0;
  }
  return format == TensorFormat::kLINEAR;
}

bool IsChannelsLast(const Settings& settings, const nvinfer1::PluginTensorDesc& x) {
  return x.format != TensorFormat::kLINEAR || !Takes(settings, x, TensorFormat::kLINEAR);
}

}  // namespace l2norm::trt
