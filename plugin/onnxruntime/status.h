// Errors travel as exceptions inside the adapter, and as an OrtStatus across its boundary.
#ifndef L2NORM_ONNXRUNTIME_STATUS_H_
#define L2NORM_ONNXRUNTIME_STATUS_H_

#include <onnxruntime_c_api.h>

#include <memory>
#include <stdexcept>

namespace l2norm::ort {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

inline void Check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  throw std::runtime_error(api.GetErrorMessage(status));
}

template <class Body>
OrtStatus* Guarded(const OrtApi& api, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  }
}

}  // namespace l2norm::ort

#endif  // L2NORM_ONNXRUNTIME_STATUS_H_
