// Errors travel as exceptions inside the plugin, and go to TensorRT's logger at its boundary.
#ifndef L2NORM_TENSORRT_LOG_H_
#define L2NORM_TENSORRT_LOG_H_

#include <NvInferRuntime.h>

#include <exception>

namespace l2norm::trt {

void SetLoggerFinder(nvinfer1::ILoggerFinder* finder) noexcept;
void LogError(const char* op, const char* layer, const char* cause) noexcept;

// What `body` returns, or `failure` once its exception has been logged.
template <class Result, class Body>
Result Guarded(const char* op, const char* layer, Result failure, const Body& body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    LogError(op, layer, error.what());
    return failure;
  }
}

}  // namespace l2norm::trt

#endif  // L2NORM_TENSORRT_LOG_H_
