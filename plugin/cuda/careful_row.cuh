// The rare path, for a row whose values are huge, tiny or not finite. One warp redoes the row in
// float64, with every exponent held apart from its mantissa until the last step.
#ifndef L2NORM_CUDA_CAREFUL_ROW_CUH_
#define L2NORM_CUDA_CAREFUL_ROW_CUH_

#include "cuda/row.cuh"

namespace l2norm::cuda {

// mantissa * 2^exponent.
struct Unbounded {
  // Below that of any product of two numbers, so that it never sets a row's level.
  static constexpr int kNoExponent = -4096;

  double mantissa;
  int exponent;

  __device__ static Unbounded Of(double value) {
    if (value == 0 || !std::isfinite(value)) return {value, kNoExponent};
    int exponent = 0;
    const double mantissa = std::frexp(value, &exponent);
    return {mantissa, exponent};
  }
  __device__ Unbounded operator*(const Unbounded& other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }
  __device__ double Over(int level) const { return std::ldexp(mantissa, exponent - level); }
};

__device__ inline int Larger(int a, int b) { return a > b ? a : b; }

__device__ inline int LargestOfLanes(int value) {
  for (int mask = 1; mask < kWarp; mask *= 2) {
    value = Larger(value, __shfl_xor_sync(kAllLanes, value, mask));
  }
  return value;
}

template <class T>
__device__ UnitFactors<T> ToUnitFactors(double inverse, int level) {
  // The limit affects only a row of zeros, for which any finite power will do.
  const int half = Larger(level / 2, sizeof(T) == 8 ? -1000 : -120);
  return {static_cast<Real<T>>(std::ldexp(1.0, -half)),
          static_cast<Real<T>>(std::ldexp(inverse, -Larger(level - half, half - 1)))};
}

// Out of line, to keep its code and registers away from the common path.
template <class T, bool kBackward>
__device__ __noinline__ void CarefulRow(const Batch<T>& batch, int64_t row) {
  const l2norm_problem& problem = batch.problem;
  const int64_t offset = batch.Offset(row);
  const auto read = [](const T& element) { return Unbounded::Of(static_cast<Real<T>>(element)); };
  const auto x = [&](int64_t i) { return read(batch.x[offset + i * problem.inner]); };
  const auto scaled = [&](const T* tensor, int64_t i) {
    const Unbounded value = read(tensor[offset + i * problem.inner]);
    if (batch.scale == nullptr) return value;
    return value * read(batch.scale[problem.scale_count == 1 ? 0 : i]);
  };

  int level = Unbounded::Of(std::fmax(std::sqrt(problem.sum_epsilon),
                                      std::fmax(problem.min_norm, problem.norm_epsilon)))
                  .exponent;
  int upstream_level = Unbounded::kNoExponent;
#pragma unroll 1
  for (int64_t i = Lane(); i < problem.length; i += kWarp) {
    level = Larger(level, x(i).exponent);
    if constexpr (kBackward) upstream_level = Larger(upstream_level, scaled(batch.dy, i).exponent);
  }
  level = LargestOfLanes(level);
  upstream_level = LargestOfLanes(upstream_level);

  Accumulator<T> squares{};
  Accumulator<T> dot{};
#pragma unroll 1
  for (int64_t i = Lane(); i < problem.length; i += kWarp) {
    const double value = x(i).Over(level);
    squares.Add(value * value);
    if constexpr (kBackward) dot.Add(value * scaled(batch.dy, i).Over(upstream_level));
  }
  const Formula formula(SumWarp(squares.Total()), Rescaled(batch.epsilons(), -level));
  const double inverse = formula.Inverse();
  const double projection = kBackward ? formula.Projection(SumWarp(dot.Total())) : 0;
  if (kBackward && batch.unit_factors != nullptr && Lane() == 0) {
    batch.unit_factors[row] = ToUnitFactors<T>(inverse, level);
  }
  if (kBackward && batch.out == nullptr) return;

#pragma unroll 1
  for (int64_t i = Lane(); i < problem.length; i += kWarp) {
    Unbounded result = scaled(kBackward ? batch.dy : batch.x, i);
    if constexpr (kBackward) {
      result = {result.Over(upstream_level) - x(i).Over(level) * projection, upstream_level};
    }
    result.mantissa = formula.denominator() == 0 ? 0 : result.mantissa * inverse;
    batch.out[offset + i * problem.inner] =
        static_cast<T>(static_cast<Real<T>>(result.Over(level)));
  }
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_CAREFUL_ROW_CUH_
