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
  static constexpr double kNorm = kFloat ? 0x1p30 : 0x1p240;  // and its inverse
  static constexpr double kDot = kFloat ? 0x1p66 : 0x1p528;   // and its inverse
  static constexpr double kInverse = kFloat ? 0x1p126 : 0x1p1022;
  // This near min_norm, rounding could put a row on the wrong side of the clamp.
  static constexpr double kClampMargin = kFloat ? 0x1p-21 : 0x1p-50;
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

template <class Pass, int64_t kRows>
struct Factors {
  using Work = typename Pass::Work;

  alignas(kCacheLine) Work inverse[kRows];
  alignas(kCacheLine) Work projection[kRows];
  DoubtfulRows<kRows> careful;  // left to CarefulRow, and their factors mean nothing

  // zero_rows(tensor, first) tells which of a vector of rows, from `first` on, are all zero.
  template <class ZeroRows>
  HWY_INLINE void Compute(const Pass& pass, const BlockSums<kRows, Pass::kMoments>& sums,
                          int64_t rows, const Epsilons<Wide>& epsilons, const ZeroRows& zero_rows) {
    using Safe = SafeRange<Work>;
    constexpr auto kOf = WideMath::Constant;
    careful.count = 0;
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      const Wide squares = hn::Load(kWide, sums.of[kSquares].sum + first);
      const RowFormula<WideMath> formula(squares, epsilons);
      const Wide inverses = formula.Inverse();
      Wide projections = kOf(0);
      Wide dot = kOf(0);
      WideMask bounded =
          hn::And(formula.denominator() <= kOf(Safe::kNorm), inverses <= kOf(Safe::kInverse));
      const WideMask x_counts = squares >= kOf(1 / (Safe::kNorm * Safe::kNorm));
      WideMask dot_counts = x_counts;
      if constexpr (Pass::kBackward) {
        dot = hn::Load(kWide, sums.of[kDot].sum + first);
        projections = formula.Projection(dot);
        const WideMask clear_of_clamp = hn::AbsDiff(formula.norm(), epsilons.min_norm) >=
                                        epsilons.min_norm * kOf(Safe::kClampMargin);
        bounded = hn::And(hn::And(bounded, clear_of_clamp), hn::Abs(dot) <= kOf(Safe::kDot));
        dot_counts = hn::Abs(dot) >= kOf(1 / Safe::kDot);
      }

      const WideMask present = hn::FirstN(kWide, std::min(kWideLanes, rows - first));
      const WideMask plain = hn::And(bounded, hn::And(x_counts, dot_counts));
      if (HWY_UNLIKELY(!hn::AllFalse(kWide, hn::AndNot(plain, present)))) {
        // Padding and masked losses make zero rows common, and their sums are exact.
        const WideMask x_zero = zero_rows(pass.x, first);
        WideMask safe = hn::And(bounded, hn::Or(x_counts, x_zero));
        if constexpr (Pass::kBackward) {
          // dy * scale may have underflowed, and a zero x hides that from the dot product.
          if constexpr (!Pass::kScaled) dot_counts = hn::Or(dot_counts, x_zero);
          if (!hn::AllFalse(kWide, hn::AndNot(dot_counts, present))) {
            safe = hn::And(safe, hn::Or(dot_counts, zero_rows(pass.dy, first)));
          }
        }
        careful.Add(hn::AndNot(safe, present), first);
      }
      StoreAsWork(inverses, inverse + first);
      if constexpr (Pass::kBackward) StoreAsWork(projections, projection + first);
    }
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_FACTORS_H_
