// One node of a session: reads its attributes once, and its tensors on each run.
#ifndef L2NORM_ONNXRUNTIME_KERNEL_H_
#define L2NORM_ONNXRUNTIME_KERNEL_H_

#include <stdexcept>
#include <string>

#include "core/operators.h"
#include "onnxruntime/device.h"

namespace l2norm::ort {

// Both methods throw errors that name the node and the cause.
class Kernel {
 public:
  Kernel(const OrtApi& api, const OrtKernelInfo* info, const Operator& op, const Device& device);

  void Compute(OrtKernelContext* context) const;
  const OrtApi& api() const { return api_; }

 private:
  template <class Body>
  void NamingTheNode(const Body& body) const try {
    body();
  } catch (const std::exception& error) {
    throw std::runtime_error(op_.name + (" node '" + node_name_) + "': " + error.what());
  }

  const OrtApi& api_;
  const Operator& op_;
  int32_t type_ = 0;  // of the first input
  int32_t b_type_ = 0;
  const Device& device_;
  std::string node_name_;
  Attributes attributes_;
};

}  // namespace l2norm::ort

#endif  // L2NORM_ONNXRUNTIME_KERNEL_H_
