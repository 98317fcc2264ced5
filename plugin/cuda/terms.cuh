// The arithmetic on single elements, in their own precision. Every kernel's fast path uses it.
#ifndef L2NORM_CUDA_TERMS_CUH_
#define L2NORM_CUDA_TERMS_CUH_

#include "cuda/row.cuh"

namespace l2norm::cuda {

template <class T>
struct Element {
  Real<T> x;
  Real<T> dy;
  Real<T> scale;
};

// Whether y has no rounding to spare. A square may then meet four in float32, and three in float64.
template <class T, bool kBackward>
inline constexpr bool kTight = !kBackward && sizeof(T) > 2;

// A short run of terms.
template <class T, bool kBackward>
class Chain {
 public:
  using Partials = Real<T>[Moments<T, kBackward>::kCount];

  template <bool kScaled>
  __device__ __forceinline__ void Take(const Element<T>& element) {
    const auto [x, dy, scale] = element;
    sums_[kSquares] = std::fma(x, x, sums_[kSquares]);
    // float16 has no value whose square underflows in float32.
    if constexpr (!std::is_same_v<T, __half>) any_x_ |= x != 0;
    if constexpr (kBackward) {
      const Real<T> upstream = kScaled ? dy * scale : dy;
      sums_[kDot] = std::fma(upstream, x, sums_[kDot]);
      sums_[kMagnitude] += std::fabs(upstream);
      if constexpr (kScaled) any_dy_ |= (dy != 0) & (scale != 0);
    } else if constexpr (kScaled) {
      wild_scale_ |= !ZeroOrWithin(std::fabs(scale), 1 / kRange<T>, kRange<T>);
    }
  }

  __device__ __forceinline__ void Add(const Chain& other) {
#pragma unroll
    for (int m = 0; m < Moments<T, kBackward>::kCount; ++m) sums_[m] += other.sums_[m];
    any_x_ |= other.any_x_;
    any_dy_ |= other.any_dy_;
    wild_scale_ |= other.wild_scale_;
  }

  __device__ __forceinline__ const Partials& Finish() {
    if (any_x_ && sums_[kSquares] == 0) sums_[kSquares] = kUnderflow<T>;
    if (wild_scale_) sums_[kSquares] = INFINITY;
    if constexpr (kBackward) {
      if (any_dy_ && sums_[kMagnitude] == 0) sums_[kMagnitude] = kUnderflow<T>;
    }
    return sums_;
  }

 private:
  Partials sums_{};
  bool any_x_ = false;
  bool any_dy_ = false;
  bool wild_scale_ = false;
};

// y or dx.
template <bool kBackward, bool kScaled, class T>
__device__ __forceinline__ Real<T> Result(const Factors<T>& factors, const Element<T>& element) {
  const auto [x, dy, scale] = element;
  if constexpr (kBackward) {
    return std::fma(-x, factors.projection, kScaled ? dy * scale : dy) * factors.inverse;
  } else {
    return x * (kScaled ? factors.inverse * scale : factors.inverse);
  }
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_TERMS_CUH_
