// One checked, non-empty call, as the kernels receive it.
#ifndef L2NORM_CPU_CALL_H_
#define L2NORM_CPU_CALL_H_

#include <hwy/base.h>

#include <cstring>

#include "core/cosine.h"
#include "core/l2norm_thread_pool.h"
#include "core/selection.h"

namespace l2norm::cpu {

struct Call : Operands {
  const l2norm_thread_pool* pool;
};

// Along the result's last axis, only B may be broadcast in a CosineSimilarity, and only A in all
// pairs.
struct CosineCall {
  CosinePlan plan;
  const void* a;
  const void* b;
  void* c;
  const l2norm_thread_pool* pool;
};

inline const void* ElementAt(const void* tensor, int32_t type, int64_t index) {
  return static_cast<const char*>(tensor) + index * InputSize(type);
}
inline void* ElementAt(void* tensor, int32_t type, int64_t index) {
  return static_cast<char*>(tensor) + index * InputSize(type);
}

// An element at any byte address: ONNX Runtime hands over external data as it lies in its file.
template <class T>
class Unaligned {
 public:
  template <class Real>
  HWY_INLINE Real As() const {
    T value;
    std::memcpy(static_cast<void*>(&value), bytes_, sizeof(T));
    return hwy::ConvertScalarTo<Real>(value);
  }

  HWY_INLINE void Set(double value) {
    const T rounded = hwy::ConvertScalarTo<T>(value);
    std::memcpy(bytes_, &rounded, sizeof(T));
  }

 private:
  unsigned char bytes_[sizeof(T)];
};

// Calls visit(T{}) for the element type T. Only the types of this build are instantiated.
template <class Visit>
void WithElementType(int32_t type, const Visit& visit) {
  if constexpr (BuildsType(L2NORM_FLOAT32)) {
    if (type == L2NORM_FLOAT32) return visit(float{});
  }
  if constexpr (BuildsType(L2NORM_FLOAT64)) {
    if (type == L2NORM_FLOAT64) return visit(double{});
  }
  if constexpr (BuildsType(L2NORM_FLOAT16)) {
    if (type == L2NORM_FLOAT16) return visit(hwy::float16_t{});
  }
  if constexpr (BuildsType(L2NORM_BFLOAT16)) {
    if (type == L2NORM_BFLOAT16) return visit(hwy::bfloat16_t{});
  }
}

// The same for an input of a cosine.
template <class Visit>
void WithInputType(int32_t type, const Visit& visit) {
  if (type == L2NORM_INT8) return visit(int8_t{});
  if (type == L2NORM_UINT8) return visit(uint8_t{});
  WithElementType(type, visit);
}

template <class Work>
inline constexpr int32_t kWorkType = sizeof(Work) == 8 ? L2NORM_FLOAT64 : L2NORM_FLOAT32;

// simd/kernel.cc, simd/cosine.cc and simd/pairwise.cc, once per instruction set.
namespace baseline {
void Run(const Call& call);
void RunCosine(const CosineCall& call);
void RunPairwise(const CosineCall& call);
}  // namespace baseline
namespace avx2 {
void Run(const Call& call);
void RunCosine(const CosineCall& call);
void RunPairwise(const CosineCall& call);
}  // namespace avx2
namespace avx512 {
void Run(const Call& call);
void RunCosine(const CosineCall& call);
void RunPairwise(const CosineCall& call);
}  // namespace avx512

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_CALL_H_
