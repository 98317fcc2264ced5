// Sums whose error does not grow with their length, always taken in a fixed order.
#ifndef L2NORM_CUDA_SUMS_CUH_
#define L2NORM_CUDA_SUMS_CUH_

#include <cmath>
#include <type_traits>

#include "cuda/plan.h"

namespace l2norm::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

// A running sum of terms that come from elements of type T.
template <class T, class Sum = double>
struct Accumulator {
  Sum sum;

  __device__ static Accumulator Of(Sum term) { return {term}; }
  __device__ void Add(Sum term) { sum += term; }
  __device__ void Add(const Accumulator& other) { sum += other.sum; }
  __device__ Accumulator OfLane(int mask) const { return {__shfl_xor_sync(kAllLanes, sum, mask)}; }
  __device__ Accumulator<T> Widened() const { return {sum}; }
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
  __device__ void Add(const Accumulator& other) {
    error += other.error;
    Add(other.sum);
  }
  __device__ Accumulator OfLane(int mask) const {
    return {__shfl_xor_sync(kAllLanes, sum, mask), __shfl_xor_sync(kAllLanes, error, mask)};
  }
  __device__ Accumulator Widened() const { return *this; }
  __device__ double Total() const { return std::isfinite(sum) ? sum + error : sum; }
};

// What a warp adds its threads' terms in. Only 16-bit types can afford five more roundings.
template <class T>
using LaneSum = Accumulator<T, std::conditional_t<sizeof(T) == 2, float, double>>;

// Gives each lane the sums over `lanes` lanes that lie `spacing` apart. The whole warp must call.
template <class Sum, int kCount>
__device__ __forceinline__ void SumLanes(Sum (&sums)[kCount], int lanes, int spacing) {
#pragma unroll 1
  for (int mask = spacing; mask < lanes * spacing; mask *= 2) {
#pragma unroll
    for (Sum& sum : sums) sum.Add(sum.OfLane(mask));
  }
}

__device__ inline int Lane() { return static_cast<int>(threadIdx.x % kWarp); }

__device__ inline int64_t GridThread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_SUMS_CUH_
