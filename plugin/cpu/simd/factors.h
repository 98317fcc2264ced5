// From a block's sums to each row's factors, and the choice of the rows that need the careful path.
#ifndef L2NORM_CPU_SIMD_FACTORS_H_
#define L2NORM_CPU_SIMD_FACTORS_H_

#include "core/formula.h"
#include "cpu/simd/pass.h"

namespace l2norm::cpu::L2NORM_ISA {

using WideMask = hn::Mask<decltype(kWide)>;

struct WideMath {
  using Real = Wide;
  static HWY_INLINE Wide Constant(double value) { return hn::Set(kWide, value); }
  static HWY_INLINE Wide Sqrt(Wide values) { return hn::Sqrt(values); }
  static HWY_INLINE Wide Select(WideMask pick, Wide yes, Wide no) {
    return hn::IfThenElse(pick, yes, no);
  }
};

// Within these bounds, underflow has not harmed the sums, and neither the factors nor their
// products with a row's elements overflow or underflow.
template <class Work>
struct SafeRange {
  static constexpr bool kFloat = sizeof(Work) == 4;
  static constexpr double kDenominator = kFloat ? 0x1p100 : 0x1p500;
  static constexpr double kInverse = kFloat ? 0x1p126 : 0x1p1022;
  static constexpr double kDot = kFloat ? 0x1p100 : 0x1p960;  // times min(1, n^2)
  // This near min_norm, rounding could put a row on the wrong side of the clamp.
  static constexpr double kClampMargin = kFloat ? 0x1p-21 : 0x1p-50;

  SafeRange(const l2norm_problem& problem, bool is_backward)
      : least_sum(static_cast<double>(problem.length) * (kFloat ? 0x1p-120 : 0x1p-1016)),
        least_norm(std::sqrt(least_sum)) {
    // A large enough epsilon drowns what underflow does to the norm.
    const double drowning = least_norm * (kFloat ? 0x1p15 : 0x1p30);
    if (problem.min_norm >= least_norm || (!is_backward && problem.norm_epsilon >= drowning)) {
      least_norm = 0;
    }
  }

  // Underflow costs each term half a subnormal step at most, which is nothing beside this.
  double least_sum;
  double least_norm;
};

template <class Work>
HWY_INLINE void StoreAsWork(Wide values, Work* to) {
  const hn::Rebind<Work, hn::ScalableTag<double>> tag;
  if constexpr (sizeof(Work) == 4) {
    hn::Store(hn::DemoteTo(tag, values), tag, to);
  } else {
    hn::Store(values, tag, to);
  }
}

// The rows of a block whose sums cannot be trusted, in rising order.
template <int64_t kRows>
struct DoubtfulRows {
  uint16_t rows[kRows];
  int64_t count = 0;

  HWY_INLINE void Add(WideMask doubtful, int64_t first) {
    for (uint64_t bits = hn::BitsFromMask(kWide, doubtful); bits != 0; bits &= bits - 1) {
      rows[count++] = first + hwy::Num0BitsBelowLS1Bit_Nonzero64(bits);
    }
  }
};

// The last group of side-by-side rows that was searched to its end, and a bit for each of them.
struct Searched {
  int64_t first = -1;
  uint64_t found = 0;
};

template <class Pass, int64_t kRows>
struct Factors {
  using Work = typename Pass::Work;

  alignas(kCacheLine) Work inverse[kRows];
  alignas(kCacheLine) Work projection[kRows];
  alignas(kCacheLine) double wide_inverse[Pass::kWidens ? kRows : 1];
  alignas(kCacheLine) double wide_projection[Pass::kWidens ? kRows : 1];
  DoubtfulRows<kRows> careful;

  FactorsView<Work> From(int64_t row) const {
    const int64_t wide_row = Pass::kWidens ? row : 0;
    return {inverse + row, projection + row, wide_inverse + wide_row, wide_projection + wide_row};
  }

  // rows_with(tensor, first, asked, test) tells which of the asked rows, in the vector of them that
  // starts at `first`, have an element that passes the test.
  template <class RowsWith>
  HWY_INLINE void Compute(const Pass& pass, const BlockSums<kRows, Pass::kMoments>& sums,
                          int64_t rows, const Epsilons<Wide>& epsilons, const SafeRange<Work> range,
                          const RowsWith& rows_with) {
    using Safe = SafeRange<Work>;
    constexpr auto kOf = WideMath::Constant;
    careful.count = 0;
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      const Wide squares = hn::Load(kWide, sums.of[kSquares].sum + first);
      const RowFormula<WideMath> formula(squares, epsilons);
      const Wide norm = formula.norm();
      Wide inverses = formula.Inverse();
      Wide dot = kOf(0);
      WideMask bounded = hn::And(formula.denominator() <= kOf(Safe::kDenominator),
                                 inverses <= kOf(Safe::kInverse));
      const WideMask x_counts = norm >= kOf(range.least_norm);
      WideMask dot_counts = bounded;
      if constexpr (Pass::kBackward) {
        dot = hn::Load(kWide, sums.of[kDot].sum + first);
        StoreAsWork(formula.Projection(dot), projection + first);
        bounded = hn::And(bounded, hn::AbsDiff(norm, epsilons.min_norm) >=
                                       epsilons.min_norm * kOf(Safe::kClampMargin));
        const Wide squared_norm = squares + epsilons.sum_epsilon;
        dot_counts = hn::And(hn::Abs(dot) >= kOf(range.least_sum) * hn::Max(squared_norm, kOf(1)),
                             hn::Abs(dot) < kOf(Safe::kDot) * hn::Min(squared_norm, kOf(1)));
      }

      const WideMask present = hn::FirstN(kWide, std::min(kWideLanes, rows - first));
      WideMask doubtful = hn::AndNot(hn::And(bounded, hn::And(x_counts, dot_counts)), present);
      if (HWY_UNLIKELY(!hn::AllFalse(kWide, doubtful))) {
        const auto with = [&](auto* tensor, WideMask suspected, auto test) L2NORM_INLINE_LAMBDA {
          const WideMask asked = hn::And(doubtful, suspected);
          if (hn::AllFalse(kWide, asked)) return asked;
          return hn::And(asked, rows_with(tensor, first, asked, test));
        };
        const auto zero = [&](auto* tensor, WideMask suspected) L2NORM_INLINE_LAMBDA {
          return hn::AndNot(with(tensor, suspected, kIsNonzero), suspected);
        };
        // NaN spreads by itself. In float64 an overflow gives a NaN sum too.
        const WideMask nan = hn::IsNaN(squares);
        doubtful = hn::AndNot(Pass::kWidens ? nan : with(pass.x, nan, kIsNan), doubtful);
        // Only a scale can make dy underflow, and a clamped row has no use for its dot product.
        if constexpr (!Pass::kScaled) {
          dot_counts = hn::Or(dot_counts, norm < epsilons.min_norm);
          doubtful = hn::AndNot(hn::And(bounded, hn::And(x_counts, dot_counts)), doubtful);
        }
        // Padding and masked losses make zero rows common, and their sums are exact.
        const WideMask x_zero = zero(pass.x, squares == kOf(0));
        if constexpr (Pass::kBackward) {
          const WideMask no_dot = dot == kOf(0);
          if constexpr (!Pass::kScaled) dot_counts = hn::Or(dot_counts, hn::And(x_zero, no_dot));
          dot_counts = hn::Or(dot_counts, zero(pass.dy, hn::AndNot(dot_counts, no_dot)));
          dot_counts = hn::Or(dot_counts, with(pass.dy, hn::IsNaN(dot), kIsNan));
        }
        const WideMask safe = hn::And(bounded, hn::And(hn::Or(x_counts, x_zero), dot_counts));
        doubtful = hn::AndNot(safe, doubtful);
        careful.Add(doubtful, first);
        inverses = hn::IfThenElse(doubtful, kOf(-1), inverses);
      }
      StoreAsWork(inverses, inverse + first);
    }
  }

  // From the careful rows' sums in float64.
  HWY_INLINE void ComputeWide(const BlockSums<kRows, Pass::kMoments>& sums, int64_t rows,
                              const Epsilons<Wide>& epsilons) {
    // Only a zero row has a larger inverse. This one overflows all but zero, and keeps zero zero.
    const Wide largest = WideMath::Constant(0x1p700);
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      const RowFormula<WideMath> formula(hn::Load(kWide, sums.of[kSquares].sum + first), epsilons);
      const Wide inverses = formula.Inverse();
      hn::Store(hn::IfThenElse(inverses > largest, largest, inverses), kWide, wide_inverse + first);
      if constexpr (Pass::kBackward) {
        const Wide dot = hn::Load(kWide, sums.of[kDot].sum + first);
        hn::Store(formula.Projection(dot), kWide, wide_projection + first);
      }
    }
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_FACTORS_H_
