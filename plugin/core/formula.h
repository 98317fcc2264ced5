// The operator's formula for one row, shared by the CPU and CUDA kernels:
//
//   n  = sqrt(sum(x^2) + sum_epsilon)         y  = x * Inverse()
//   d  = max(n, min_norm) + norm_epsilon      dx = (dy - x * Projection(sum(dy * x))) * Inverse()
#ifndef L2NORM_CORE_FORMULA_H_
#define L2NORM_CORE_FORMULA_H_

#include <cmath>

#ifdef __CUDACC__
#define L2NORM_HOST_DEVICE __host__ __device__
#else
#define L2NORM_HOST_DEVICE
#endif

namespace l2norm {

template <class Real>
struct Epsilons {
  Real sum_epsilon;
  Real min_norm;
  Real norm_epsilon;
};

// What the formula needs beyond operators. SIMD kernels supply the same for vectors of rows.
template <class Scalar>
struct ScalarMath {
  using Real = Scalar;
  L2NORM_HOST_DEVICE static Real Constant(int value) { return static_cast<Real>(value); }
  L2NORM_HOST_DEVICE static Real Sqrt(Real value) { return std::sqrt(value); }
  L2NORM_HOST_DEVICE static Real Select(bool pick, Real yes, Real no) { return pick ? yes : no; }
};

// Every comparison is false for NaN, and each Select is ordered so that NaN then survives.
template <class Math>
class RowFormula {
 public:
  using Real = typename Math::Real;

  L2NORM_HOST_DEVICE RowFormula(Real sum_of_squares, const Epsilons<Real>& epsilons)
      : min_norm_(epsilons.min_norm),
        norm_(Math::Sqrt(sum_of_squares + epsilons.sum_epsilon)),
        denominator_(Math::Select(norm_ < min_norm_, min_norm_, norm_) + epsilons.norm_epsilon) {}

  L2NORM_HOST_DEVICE Real norm() const { return norm_; }
  L2NORM_HOST_DEVICE Real denominator() const { return denominator_; }

  // 1 / d, or 0 where d is 0.
  L2NORM_HOST_DEVICE Real Inverse() const {
    const Real zero = Math::Constant(0);
    return Math::Select(denominator_ == zero, zero, Math::Constant(1) / denominator_);
  }

  // dot / (n * d), or 0 on a clamped or zero row, where d does not depend on x.
  L2NORM_HOST_DEVICE Real Projection(Real dot) const {
    const Real zero = Math::Constant(0);
    const Real unclamped = Math::Select(norm_ == zero, zero, dot / (norm_ * denominator_));
    return Math::Select(norm_ < min_norm_, zero, unclamped);
  }

 private:
  Real min_norm_;
  Real norm_;
  Real denominator_;
};

// CosineSimilarity, from the two rows' d. Rounding must not carry it past 1, where Acos gives NaN.
template <class Math, class Real = typename Math::Real>
Real Cosine(Real dot, Real a_denominator, Real b_denominator, Real min_product) {
  const Real zero = Math::Constant(0);
  const Real high = Math::Constant(1);
  const Real low = Math::Constant(-1);
  const Real product = a_denominator * b_denominator;
  const Real denominator = Math::Select(product < min_product, min_product, product);
  const Real cosine = Math::Select(denominator == zero, zero, dot / denominator);
  return Math::Select(high < cosine, high, Math::Select(cosine < low, low, cosine));
}

// The epsilons of a row that was multiplied by 2^exponent to keep its squares in range.
template <class Real>
L2NORM_HOST_DEVICE Epsilons<Real> Rescaled(const Epsilons<Real>& epsilons, int exponent) {
  return {std::ldexp(epsilons.sum_epsilon, 2 * exponent), std::ldexp(epsilons.min_norm, exponent),
          std::ldexp(epsilons.norm_epsilon, exponent)};
}

}  // namespace l2norm

#endif  // L2NORM_CORE_FORMULA_H_
