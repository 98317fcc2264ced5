#include "tensorrt/log.h"

#include <atomic>
#include <cstdio>

namespace l2norm::trt {
namespace {

std::atomic<nvinfer1::ILoggerFinder*> logger_finder{nullptr};

}  // namespace

void SetLoggerFinder(nvinfer1::ILoggerFinder* finder) noexcept { logger_finder = finder; }

void LogError(const char* op, const char* layer, const char* cause) noexcept {
  char message[512];
  std::snprintf(message, sizeof message, "%s layer '%.200s': %s", op, layer, cause);
  nvinfer1::ILoggerFinder* finder = logger_finder;
  // There is no logger before the process has made a builder or a runtime.
  if (nvinfer1::ILogger* logger = finder == nullptr ? nullptr : finder->findLogger()) {
    logger->log(nvinfer1::ILogger::Severity::kERROR, message);
  } else {
    std::fprintf(stderr, "%s\n", message);
  }
}

}  // namespace l2norm::trt
