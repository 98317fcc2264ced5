// Sums whose error does not grow with their length, always taken in a fixed order.
#ifndef L2NORM_CUDA_SUMS_CUH_
#define L2NORM_CUDA_SUMS_CUH_

#include <cmath>

#include "cuda/plan.h"

namespace l2norm::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

// A running sum of terms that come from elements of type T.
template <class T>
struct Accumulator {
  double sum;

  __device__ static Accumulator Of(double term) { return {term}; }
  __device__ void Add(double term) { sum += term; }
  __device__ double Total() const { return sum; }
};

// float64 has no wider type, so it keeps each addition's rounding error (Knuth's TwoSum).
template <>
struct Accumulator<double> {
  double sum;
  double error;

  __device__ static Accumulator Of(double term) { return {term, 0}; }
  __device__ void Add(double term) {
    const double next = sum + term;
    const double taken = next - sum;
    error += (sum - (next - taken)) + (term - taken);
    sum = next;
  }
  __device__ double Total() const { return std::isfinite(sum) ? sum + error : sum; }
};

// Gives each lane the sums over `lanes` lanes that lie `spacing` apart. The whole warp must call.
template <class Value, int kCount>
__device__ __forceinline__ void SumLanes(Value (&values)[kCount], int lanes, int spacing) {
#pragma unroll 1
  for (int mask = spacing; mask < lanes * spacing; mask *= 2) {
#pragma unroll
    for (Value& value : values) value += __shfl_xor_sync(kAllLanes, value, mask);
  }
}

__device__ inline double SumWarp(double value, int lanes = kWarp) {
  double values[] = {value};
  SumLanes(values, lanes, 1);
  return values[0];
}

__device__ inline int Lane() { return static_cast<int>(threadIdx.x % kWarp); }

__device__ inline int64_t GridThread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_SUMS_CUH_
