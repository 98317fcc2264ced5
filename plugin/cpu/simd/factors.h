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

HWY_INLINE Epsilons<Wide> WideEpsilons(const l2norm_problem& problem) {
  return {hn::Set(kWide, problem.sum_epsilon), hn::Set(kWide, problem.min_norm),
          hn::Set(kWide, problem.norm_epsilon)};
}

// Within these bounds, underflow has not harmed the sums, and neither the factors nor their
// products with a row's elements overflow or underflow.
template <class Work>
struct SafeRange {
  static constexpr bool kFloat = sizeof(Work) == 4;
  static constexpr double kDenominator = kFloat ? 0x1p100 : 0x1p500;
  static constexpr double kInverse = kFloat ? 0x1p126 : 0x1p1022;
  static constexpr double kDot = kFloat ? 0x1p100 : 0x1p960;  // times min(1, n^2)
  static constexpr double kOrdinary = 0x1p100;
  // This near min_norm, rounding could put a row on the wrong side of the clamp.
  static constexpr double kClampMargin = kFloat ? 0x1p-21 : 0x1p-50;

  HWY_NOINLINE SafeRange(const l2norm_problem& problem, bool is_backward)
      : least_sum(static_cast<double>(problem.length) * (kFloat ? 0x1p-120 : 0x1p-1016)),
        least_norm(std::sqrt(least_sum)) {
    // A large enough epsilon drowns what underflow does to the norm.
    const double drowning = least_norm * (kFloat ? 0x1p15 : 0x1p30);
    if (problem.min_norm >= least_norm || (!is_backward && problem.norm_epsilon >= drowning)) {
      least_norm = 0;
    }
    const double unclamped = problem.min_norm * problem.min_norm * (1 + 0x1p-18);
    const double least = std::max({least_sum, unclamped, 1 / kOrdinary});
    least_ordinary = least > kOrdinary || problem.norm_epsilon > 0x1p50 ? 2 * kOrdinary : least;
    has_norm_epsilon = problem.norm_epsilon != 0;
  }

  // Underflow costs each term half a subnormal step at most, which is nothing beside this.
  double least_sum;
  double least_norm;
  // An ordinary row's n^2 lies between this and kOrdinary: well inside the range, and unclamped.
  double least_ordinary;
  bool has_norm_epsilon;
};

template <class Work>
HWY_INLINE void StoreAsWork(Wide values, Work* to) {
  const hn::Rebind<Work, hn::ScalableTag<double>> tag;
  if constexpr (sizeof(Work) == 4) {
    hn::Store(Demote(tag, values), tag, to);
  } else {
    hn::Store(values, tag, to);
  }
}

HWY_INLINE Wide LoadAsWide(const double* from) { return hn::Load(kWide, from); }
HWY_INLINE Wide LoadAsWide(const float* from) {
  return hn::PromoteTo(kWide, hn::Load(HalfTag(), from));
}

// The last group of side-by-side rows that was searched to its end, and a bit for each of them.
struct Searched {
  int64_t first = -1;
  uint64_t found = 0;
};

// Pass is that of the working type, so that float32 and the 16-bit types share this code.
template <class Pass, int64_t kRows>
struct Factors {
  using Work = typename Pass::Work;

  // With room for a cache line's worth of elements that starts at any row.
  alignas(kCacheLine) Work inverse[kRows + kCacheLine / 2];
  alignas(kCacheLine) Work projection[kRows + kCacheLine / 2];
  alignas(kCacheLine) double careful[Pass::kCarefulFactors][kRows];
  bool has_careful;

  FactorsView<Work, kRows> From(int64_t row) const {
    return {inverse + row, projection + row, careful, row};
  }

  // A float64 root and quotient would take longer than all else on short rows. Ordinary rows take
  // them in float32, and one step of Newton's method makes that right to 44 bits. Other rows get a
  // negative inverse. Returns whether there are any.
  HWY_NOINLINE bool ComputeOrdinary(const BlockSums<kRows, Pass::kMoments>& sums, int64_t rows,
                                    const l2norm_problem& problem, const SafeRange<Work> range) {
    const Epsilons<Wide> epsilons = WideEpsilons(problem);
    using Safe = SafeRange<Work>;
    constexpr auto kOf = WideMath::Constant;
    const auto narrow = [](double value) {
      return hn::Set(Floats::kTag, static_cast<float>(value));
    };
    const auto one = narrow(1);
    const auto least = narrow(range.least_ordinary);
    const auto least_dot = narrow(range.least_sum);
    const auto squared_norms = [&](int64_t first) L2NORM_INLINE_LAMBDA {
      return hn::Load(kWide, sums.of[kSquares].sum + first) + epsilons.sum_epsilon;
    };
    auto all = hn::SetMask(Floats::kTag, true);
    auto any = hn::SetMask(Floats::kTag, false);
    for (int64_t first = 0; first < rows; first += Floats::kCount) {
      const int64_t upper = first + kWideLanes < rows ? first + kWideLanes : first;
      const auto rough = Narrowed(squared_norms(first), squared_norms(upper));
      auto ordinary = hn::And(rough >= least, rough <= narrow(Safe::kOrdinary));
      if constexpr (Pass::kBackward) {
        const double* dots = sums.of[kDot].sum;
        const auto size = hn::Abs(Narrowed(LoadAsWide(dots + first), LoadAsWide(dots + upper)));
        ordinary = hn::And(ordinary, hn::And(size >= least_dot * hn::Max(rough, one),
                                             size < narrow(Safe::kDot) * hn::Min(rough, one)));
      }
      all = hn::And(all, ordinary);
      any = hn::Or(any, ordinary);
      hn::Store(hn::IfThenElse(ordinary, one / hn::Sqrt(rough), narrow(-1)), Floats::kTag,
                inverse + first);
    }
    if (hn::AllFalse(Floats::kTag, any)) return true;
    // A second loop, because one chain of both would be too long for iterations to overlap.
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      const Wide guess = LoadAsWide(inverse + first);
      const Wide square = squared_norms(first);
      const Wide error = hn::NegMulAdd(square * kOf(0.5), guess * guess, kOf(0.5));
      const Wide reciprocal = hn::MulAdd(guess, error, guess);
      Wide inverses = reciprocal;
      if (range.has_norm_epsilon) {
        inverses = kOf(1) / hn::MulAdd(square, reciprocal, epsilons.norm_epsilon);
      }
      if constexpr (Pass::kBackward) {
        const Wide dot = hn::Load(kWide, sums.of[kDot].sum + first);
        StoreAsWork(dot * reciprocal * inverses, projection + first);
      }
      StoreAsWork(hn::IfNegativeThenElse(guess, guess, inverses), inverse + first);
    }
    return !hn::AllTrue(Floats::kTag, all);
  }

  // Some of the rows that Compute would find careful, found without a root or a quotient.
  static HWY_INLINE WideMask AreHopeless(Wide squares, Wide dot, const Epsilons<Wide>& epsilons,
                                         const SafeRange<Work>& range) {
    constexpr auto kOf = WideMath::Constant;
    const WideMask overflowed =
        Pass::kWidens ? squares == hn::Inf(kWide) : hn::Not(squares < hn::Inf(kWide));
    if constexpr (!Pass::kBackward) return overflowed;
    const WideMask unclamped = squares > kOf(4) * epsilons.min_norm * epsilons.min_norm;
    const WideMask underflowed =
        hn::And(hn::Abs(dot) > kOf(0), hn::Abs(dot) < kOf(range.least_sum));
    return hn::Or(overflowed, hn::And(unclamped, underflowed));
  }

  // rows_with(tensor, first, asked, test) tells which of the asked rows, in the vector of them that
  // starts at `first`, have an element that passes the test.
  template <class Tensors, class RowsWith>
  HWY_INLINE void Compute(const Tensors& pass, const BlockSums<kRows, Pass::kMoments>& sums,
                          int64_t rows, const l2norm_problem& problem, const SafeRange<Work> range,
                          const RowsWith& rows_with) {
    using Safe = SafeRange<Work>;
    constexpr auto kOf = WideMath::Constant;
    has_careful = false;
    if constexpr (Pass::kWidens) {
      if (!ComputeOrdinary(sums, rows, problem, range)) return;
    }
    const Epsilons<Wide> epsilons = WideEpsilons(problem);
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      WideMask present = hn::FirstN(kWide, std::min(kWideLanes, rows - first));
      if constexpr (Pass::kWidens) {
        present = hn::And(present, LoadAsWide(inverse + first) < kOf(0));
        if (hn::AllFalse(kWide, present)) continue;
      }
      const auto store = [&](Wide values, Work* to) L2NORM_INLINE_LAMBDA {
        StoreAsWork(Pass::kWidens ? hn::IfThenElse(present, values, LoadAsWide(to)) : values, to);
      };
      const Wide squares = hn::Load(kWide, sums.of[kSquares].sum + first);
      const Wide dot = hn::Load(kWide, sums.of[Pass::kBackward ? kDot : kSquares].sum + first);
      if (hn::AllFalse(kWide, hn::AndNot(AreHopeless(squares, dot, epsilons, range), present))) {
        store(kOf(-1), inverse + first);
        has_careful = true;
        continue;
      }
      const RowFormula<WideMath> formula(squares, epsilons);
      const Wide norm = formula.norm();
      Wide inverses = formula.Inverse();
      WideMask bounded = hn::And(formula.denominator() <= kOf(Safe::kDenominator),
                                 inverses <= kOf(Safe::kInverse));
      const WideMask x_counts = norm >= kOf(range.least_norm);
      WideMask dot_counts = bounded;
      if constexpr (Pass::kBackward) {
        store(formula.Projection(dot), projection + first);
        bounded = hn::And(bounded, hn::AbsDiff(norm, epsilons.min_norm) >=
                                       epsilons.min_norm * kOf(Safe::kClampMargin));
        const Wide squared_norm = squares + epsilons.sum_epsilon;
        dot_counts = hn::And(hn::Abs(dot) >= kOf(range.least_sum) * hn::Max(squared_norm, kOf(1)),
                             hn::Abs(dot) < kOf(Safe::kDot) * hn::Min(squared_norm, kOf(1)));
      }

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
        if constexpr (Pass::kWidens) doubtful = hn::AndNot(hn::IsNaN(squares), doubtful);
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
        has_careful |= !hn::AllFalse(kWide, doubtful);
        inverses = hn::IfThenElse(doubtful, kOf(-1), inverses);
      }
      store(inverses, inverse + first);
    }
  }

  // From the careful rows' sums in float64. Where only the sums were out of range, a row gets
  // plain factors after all.
  HWY_NOINLINE void ComputeWidened(const BlockSums<kRows, Pass::kMoments>& sums, int64_t rows,
                                   const l2norm_problem& problem) {
    const Epsilons<Wide> epsilons = WideEpsilons(problem);
    constexpr auto kOf = WideMath::Constant;
    const auto within = [&](Wide values, Wide unit, double limit) L2NORM_INLINE_LAMBDA {
      return hn::And(hn::Abs(values) >= unit * kOf(1 / limit),
                     hn::Abs(values) <= unit * kOf(limit));
    };
    // Only a zero row has a larger inverse. This one overflows all but zero, and keeps zero zero.
    const Wide largest = kOf(0x1p700);
    has_careful = false;
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      const Wide old = LoadAsWide(inverse + first);
      const WideMask wanted =
          hn::And(old < kOf(0), hn::FirstN(kWide, std::min(kWideLanes, rows - first)));
      if (hn::AllFalse(kWide, wanted)) continue;
      const RowFormula<WideMath> formula(hn::Load(kWide, sums.of[kSquares].sum + first), epsilons);
      const Wide inverses = formula.Inverse();
      hn::Store(hn::IfThenElse(inverses > largest, largest, inverses), kWide,
                careful[kInverse] + first);
      WideMask plain = hn::And(wanted, within(inverses, kOf(1), SafeRange<Work>::kInverse));
      if constexpr (Pass::kBackward) {
        const Wide dot = hn::Load(kWide, sums.of[kDot].sum + first);
        const Wide projections = formula.Projection(dot);
        hn::Store(projections, kWide, careful[kProjection] + first);
        // Nothing here tells whether float32 holds dy * scale.
        plain = hn::And(plain, hn::SetMask(kWide, !Pass::kScaled));
        plain = hn::And(plain, hn::And(within(projections, kOf(1), SafeRange<Work>::kInverse),
                                       within(dot, formula.norm(), SafeRange<Work>::kDot)));
        StoreAsWork(hn::IfThenElse(plain, projections, LoadAsWide(projection + first)),
                    projection + first);
      }
      StoreAsWork(hn::IfThenElse(plain, inverses, old), inverse + first);
      has_careful |= !hn::AllFalse(kWide, hn::AndNot(plain, wanted));
    }
  }

  // From the sums of magnitudes. Those of x wait in the place of the inverses.
  HWY_INLINE void ComputeLevels(const BlockSums<kRows, Pass::kMoments>& sums, int64_t rows,
                                const l2norm_problem& problem) {
    const Epsilons<Wide> epsilons = WideEpsilons(problem);
    const Wide epsilon =
        hn::Max(hn::Sqrt(epsilons.sum_epsilon), hn::Max(epsilons.min_norm, epsilons.norm_epsilon));
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      const Wide magnitudes = hn::Load(kWide, sums.of[kSquares].sum + first);
      hn::Store(magnitudes, kWide, careful[kInverse] + first);
      const Wide x_level = LevelOf(magnitudes + epsilon);
      hn::Store(x_level, kWide, careful[kXLevel] + first);
      if constexpr (Pass::kBackward) {
        const Wide sizes = hn::Load(kWide, sums.of[kDot].sum + first);
        const Wide dy_level = Pass::kScaled ? RootLevelOf(sizes) : LevelOf(sizes);
        const Exponents exponents = ExponentOf(dy_level);
        hn::Store(dy_level, kWide, careful[kDyLevel] + first);
        hn::Store(UndoingRoot(x_level, Pass::kScaled ? exponents + exponents : exponents), kWide,
                  careful[kUndoingRoot] + first);
      }
    }
  }

  // From the levelled sums.
  HWY_INLINE void ComputeLevelled(const BlockSums<kRows, Pass::kMoments>& sums, int64_t rows,
                                  const l2norm_problem& problem) {
    const Epsilons<Wide> epsilons = WideEpsilons(problem);
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      const Wide level = hn::Load(kWide, careful[kXLevel] + first);
      const Wide squares = hn::Load(kWide, sums.of[kSquares].sum + first);
      // Compensation turns infinity into NaN. The magnitudes tell which of them the row holds.
      const RowFormula<WideMath> formula(
          hn::IfThenElse(hn::IsNaN(squares), hn::Load(kWide, careful[kInverse] + first), squares),
          {epsilons.sum_epsilon * level * level, epsilons.min_norm * level,
           epsilons.norm_epsilon * level});
      hn::Store(formula.Inverse(), kWide, careful[kInverse] + first);
      if constexpr (Pass::kBackward) {
        const Wide dot = hn::Load(kWide, sums.of[kDot].sum + first);
        hn::Store(formula.Projection(dot), kWide, careful[kProjection] + first);
      }
    }
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_FACTORS_H_
