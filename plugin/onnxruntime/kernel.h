// One node of a session: reads its attributes once, and its tensors on each run.
#ifndef L2NORM_ONNXRUNTIME_KERNEL_H_
#define L2NORM_ONNXRUNTIME_KERNEL_H_

#include <string>

#include "core/operators.h"
#include "core/problem.h"
#include "onnxruntime/device.h"

namespace l2norm::ort {

// Both methods throw errors that name the node and the cause.
class Kernel {
 public:
  Kernel(const OrtApi& api, const OrtKernelInfo* info, const Operator& op, int32_t type,
         const Device& device);

  void Compute(OrtKernelContext* context) const;
  const OrtApi& api() const { return api_; }

 private:
  void CheckVersion(const OrtKernelInfo* info) const;
  float ReadEpsilon(const OrtKernelInfo* info, const char* name) const;
  void ReadAxes(const OrtKernelInfo* info);
  bool IsPresent(OrtStatus* status, const char* name, const char* expected) const;
  [[noreturn]] void Fail(const std::string& cause) const;

  const OrtApi& api_;
  const Operator& op_;
  int32_t type_;
  const Device& device_;
  std::string node_name_;
  Attributes attributes_;
};

}  // namespace l2norm::ort

#endif  // L2NORM_ONNXRUNTIME_KERNEL_H_
