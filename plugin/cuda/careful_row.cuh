// The path for a row whose values are huge, tiny or not finite. Its team redoes it in float64.
#ifndef L2NORM_CUDA_CAREFUL_ROW_CUH_
#define L2NORM_CUDA_CAREFUL_ROW_CUH_

#include "cuda/team.cuh"

namespace l2norm::cuda {

// Below the exponent of any product of two numbers, so that it never sets a row's level.
inline constexpr int kNoExponent = -4096;

// A number in which no product of three elements of type T is out of range.
template <class T>
struct Wide {
  double mantissa;

  __device__ static Wide Of(double value) { return {value}; }
  __device__ Wide operator*(const Wide& other) const { return {mantissa * other.mantissa}; }
  __device__ double Over(int /*level, which stays 0*/) const { return mantissa; }
};

// float64 has no wider type, so its exponents are held apart until the last step.
template <>
struct Wide<double> {
  double mantissa;
  int exponent;

  __device__ static Wide Of(double value) {
    if (value == 0 || !std::isfinite(value)) return {value, kNoExponent};
    int exponent = 0;
    const double mantissa = std::frexp(value, &exponent);
    return {mantissa, exponent};
  }
  __device__ Wide operator*(const Wide& other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }
  __device__ double Over(int level) const { return std::ldexp(mantissa, exponent - level); }
};

__device__ inline int Larger(int a, int b) { return a > b ? a : b; }

// The exponents that a row's x and dy are divided by.
struct Levels {
  int x;
  int upstream;

  __device__ void Add(const Levels& other) {
    x = Larger(x, other.x);
    upstream = Larger(upstream, other.upstream);
  }
};

template <class T>
__device__ UnitFactors<T> ToUnitFactors(const Formula& formula, int level) {
  const auto [mantissa, exponent] = Wide<double>::Of(formula.denominator());
  if (exponent == kNoExponent) return {1, static_cast<Real<T>>(formula.Inverse())};
  level += exponent;
  // The limit affects only a row of zeros, for which any finite power will do.
  const int half = Larger(level / 2, sizeof(T) == 8 ? -1000 : -120);
  return {static_cast<Real<T>>(std::ldexp(1.0, -half)),
          static_cast<Real<T>>(std::ldexp(1 / mantissa, -Larger(level - half, half - 1)))};
}

// Teams that have nothing to redo join in with an empty strand. Out of line, to keep its code and
// registers away from the common path.
template <class T, bool kBackward>
__device__ __noinline__ void CarefulRow(const Batch<T>& batch, int64_t row, const Team team,
                                        const Strand<T, int64_t> strand, T* out, int64_t out_step) {
  const auto read = [](const T& element) { return Wide<T>::Of(static_cast<Real<T>>(element)); };
  // Calls visit(i, x, u), where u is dy * scale, or x * scale in a forward call. Loading a few
  // elements ahead hides their latency, which the compiler cannot do past a store.
  const auto for_each = [&](const auto& visit) {
    constexpr int kAhead = sizeof(T) == 8 ? 1 : 4;
#pragma unroll 1
    for (int64_t first = 0; first < strand.count; first += kAhead) {
      T x[kAhead]{};
      T dy[kAhead]{};
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        if (first + j >= strand.count) continue;
        x[j] = strand.x[(first + j) * strand.step];
        dy[j] = kBackward ? strand.dy[(first + j) * strand.step] : x[j];
      }
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        if (first + j >= strand.count) continue;
        Wide<T> upstream = read(dy[j]);
        if (batch.scale != nullptr) {
          upstream = upstream * read(strand.scale[(first + j) * strand.scale_step]);
        }
        visit(first + j, read(x[j]), upstream);
      }
    }
  };

  Levels levels{};
  Epsilons<double> epsilons = batch.epsilons();
  if constexpr (std::is_same_v<T, double>) {
    const double floor = std::fmax(std::sqrt(epsilons.sum_epsilon),
                                   std::fmax(epsilons.min_norm, epsilons.norm_epsilon));
    levels = {Wide<T>::Of(floor).exponent, kNoExponent};
    for_each([&](int64_t, Wide<T> x, Wide<T> u) { levels.Add({x.exponent, u.exponent}); });
    levels = team.Combine(levels);
    epsilons = Rescaled(epsilons, -levels.x);
  }

  Moments<T, kBackward> moments{};
  for_each([&](int64_t, Wide<T> x, Wide<T> u) {
    const double value = x.Over(levels.x);
    moments.of[kSquares].Add(value * value);
    if constexpr (kBackward) moments.of[kDot].Add(value * u.Over(levels.upstream));
  });
  moments = team.Combine(moments);
  if (strand.count == 0) return;
#ifdef L2NORM_ON_CAREFUL_PATH  // The tests' emulation counts who gets here.
  L2NORM_ON_CAREFUL_PATH();
#endif
  const Formula formula(moments.of[kSquares].Total(), epsilons);
  // Only a row of zeros gets this far, and must not meet an infinity.
  constexpr double kMaxInverse = 0x1p600;
  const double inverse = formula.Inverse() > kMaxInverse ? kMaxInverse : formula.Inverse();
  double projection = 0;
  if constexpr (kBackward) {
    projection = formula.Projection(moments.of[kDot].Total());
    if (batch.unit_factors != nullptr && team.member == 0) {
      batch.unit_factors[row] = ToUnitFactors<T>(formula, levels.x);
    }
    if (batch.out == nullptr) return;
  }

  for_each([&](int64_t i, Wide<T> x, Wide<T> result) {
    if constexpr (kBackward) {
      result.mantissa = result.Over(levels.upstream) - x.Over(levels.x) * projection;
      if constexpr (std::is_same_v<T, double>) result.exponent = levels.upstream;
    }
    result.mantissa = formula.denominator() == 0 ? 0 : result.mantissa * inverse;
    out[i * out_step] = static_cast<T>(static_cast<Real<T>>(result.Over(levels.x)));
  });
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_CAREFUL_ROW_CUH_
