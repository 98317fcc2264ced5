// What the kernels know about a row: where it lies, its sums, and the factors that follow.
#ifndef L2NORM_CUDA_ROW_CUH_
#define L2NORM_CUDA_ROW_CUH_

#include "core/formula.h"
#include "core/l2norm_problem.h"
#include "cuda/pack.cuh"
#include "cuda/sums.cuh"

namespace l2norm::cuda {

using Formula = RowFormula<ScalarMath<double>>;

// x / d = x * power * inverse, in two factors because 1 / d may lie outside the type's range.
template <class T>
struct UnitFactors {
  Real<T> power;
  Real<T> inverse;
};

// The rows that one launch covers, counted over outer x inner.
template <class T>
struct Batch {
  l2norm_problem problem;
  const T* dy;  // null in a forward call
  const T* x;
  const T* scale;
  T* out;  // y or dx; null in a pass that only finds unit_factors
  int64_t first_row;
  int64_t rows;
  UnitFactors<T>* unit_factors;  // one for each row, written only for the sake of dscale

  __device__ int64_t Offset(int64_t row) const {
    row += first_row;
    if (problem.inner == 1) return row * problem.length;
    return row + row / problem.inner * problem.inner * (problem.length - 1);
  }

  __device__ Epsilons<double> epsilons() const {
    return {problem.sum_epsilon, problem.min_norm, problem.norm_epsilon};
  }
};

// The sums of a row, with g = dy * scale. A forward call takes only the first.
enum Moment : uint8_t {
  kSquares,    // sum(x^2)
  kDot,        // sum(g * x)
  kMagnitude,  // sum(|g|), which tells whether kDot can have left the type's range
};

template <class T, bool kBackward>
struct Moments {
  static constexpr int kCount = kBackward ? 3 : 1;
  Accumulator<T> of[kCount];

  __device__ void Add(const Moments& other) {
#pragma unroll
    for (int m = 0; m < kCount; ++m) of[m].Add(other.of[m]);
  }
};

template <class T>
struct alignas(2 * sizeof(Real<T>)) Factors {
  Real<T> inverse;  // negative: these factors would not do
  Real<T> projection;

  __device__ bool needs_care() const { return inverse < 0; }
};

// No product of three numbers between 1 / kRange and kRange overflows or loses bits to underflow.
template <class T>
inline constexpr Real<T> kRange = static_cast<Real<T>>(sizeof(T) == 8 ? 0x1p320 : 0x1p40);

// Stands for a partial sum that underflowed to zero, so that zero means a row of zeros.
template <class T>
inline constexpr Real<T> kUnderflow = 1 / (kRange<T> * kRange<T> * kRange<T>);

// False for NaN.
template <class Value>
__device__ __forceinline__ bool ZeroOrWithin(Value value, Value low, Value high) {
  return (value == 0) | ((value >= low) & (value <= high));
}

// Evaluates the formula in float64, and leaves to CarefulRow any row whose sums it cannot trust.
template <class T, bool kBackward>
__device__ Factors<T> Solve(const Batch<T>& batch, int64_t row,
                            const Moments<T, kBackward>& moments) {
  constexpr double kHigh = kRange<T>;
  const double floor = static_cast<double>(batch.problem.length) / (kHigh * kHigh);
  const double squares = moments.of[kSquares].Total();
  const Formula formula(squares, batch.epsilons());
  bool trusted = ZeroOrWithin(squares, floor, kHigh * kHigh) &&
                 ZeroOrWithin(formula.denominator(), 1 / kHigh, kHigh);
  Factors<T> factors{static_cast<Real<T>>(formula.Inverse()), 0};
  if constexpr (kBackward) {
    // The gradient jumps at the clamp, so rounding must not decide which side a row is on.
    constexpr double kDoubt = sizeof(T) == 8 ? 0x1p-48 : 0x1p-19;
    const double min_norm = batch.problem.min_norm;
    trusted = trusted && ZeroOrWithin(moments.of[kMagnitude].Total(), floor, kHigh * kHigh) &&
              std::fabs(formula.norm() - min_norm) >= kDoubt * min_norm;
    factors.projection = static_cast<Real<T>>(formula.Projection(moments.of[kDot].Total()));
    if (trusted && batch.unit_factors != nullptr) batch.unit_factors[row] = {1, factors.inverse};
  }
  if (!trusted) factors.inverse = -1;
  return factors;
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_ROW_CUH_
