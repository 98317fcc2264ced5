// Sums whose error does not grow with the length: a short run of terms is summed in the working
// type, and the runs in float64, with compensation where that is the working type too.
#ifndef L2NORM_CPU_SIMD_SUMS_H_
#define L2NORM_CPU_SIMD_SUMS_H_

#include <array>

#include "cpu/compensated_sum.h"
#include "cpu/simd/lanes.h"

namespace l2norm::cpu::L2NORM_ISA {

// Terms in a run. For a float32 y, none may meet more than four roundings. They cost y 2 ULP,
// rounding 1/d adds one, and so does the product where it lands just past a power of two. Float64
// runs are shorter, because there the formula's own roundings count too.
template <class Work>
inline constexpr int64_t kRunTerms = sizeof(Work) == 4 ? 8 : 4;
// For a 16-bit y, whose own rounding is thousands of times larger than the sum's.
inline constexpr int64_t kCoarseRunTerms = 32;

// What a row is reduced to. Y needs the first sum, dX the first two, and a cosine all three.
enum Moment : uint8_t {
  kSquares,       // sum(x^2), or sum(a^2)
  kDot,           // sum(dy * x), or sum(a * b)
  kOtherSquares,  // sum(b^2)
};

template <class Value, int kCount>
struct Moments {
  Value of[kCount];
};

// The sum of several runs along one row, still spread over the lanes.
template <class Work>
class RunningSum {
 public:
  using Vector = typename Lanes<Work>::Vector;

  HWY_INLINE void Add(Vector run) {
    if constexpr (sizeof(Work) == 4) {
      sum_ += hn::PromoteLowerTo(kWide, run) + hn::PromoteUpperTo(kWide, run);
    } else {
      AddCompensated(sum_, excess_, run);
    }
  }

  HWY_INLINE Wide lanes() const { return sum_; }
  HWY_INLINE Wide excess() const { return excess_; }

 private:
  Wide sum_ = hn::Zero(kWide);
  Wide excess_ = hn::Zero(kWide);
};

// Adds each lane of `run` to its own element of `sum`. Only float64 touches `excess`.
template <class Vector>
HWY_INLINE void AddLanewise(Vector run, double* sum, double* excess) {
  if constexpr (sizeof(hn::TFromV<Vector>) == 4) {
    double* upper = sum + kWideLanes;
    hn::StoreU(hn::Add(hn::LoadU(kWide, sum), hn::PromoteLowerTo(kWide, run)), kWide, sum);
    hn::StoreU(hn::Add(hn::LoadU(kWide, upper), hn::PromoteUpperTo(kWide, run)), kWide, upper);
  } else {
    Wide sums = hn::LoadU(kWide, sum);
    Wide excesses = hn::LoadU(kWide, excess);
    AddCompensated(sums, excesses, run);
    hn::StoreU(sums, kWide, sum);
    hn::StoreU(excesses, kWide, excess);
  }
}

// Lane i of the result is the sum of the lanes of rows[i], added in the same order for every i.
template <int64_t kRows = kWideLanes>
HWY_INLINE Wide SumEachVector(const Wide* rows) {
  if constexpr (kRows == 1) {
    return rows[0];
  } else {
    const Wide low = SumEachVector<kRows / 2>(rows);
    const Wide high = SumEachVector<kRows / 2>(rows + kRows / 2);
    return hn::Add(hn::ConcatEven(kWide, high, low), hn::ConcatOdd(kWide, high, low));
  }
}

// As SumEachVector, but each addition's rounding error is kept in `errors`.
template <int64_t kRows>
HWY_INLINE Wide SumEachVector(const Wide* rows, Wide& errors) {
  if constexpr (kRows == 1) {
    errors = hn::Zero(kWide);
    return rows[0];
  } else {
    Wide lost[2];
    const Wide low = SumEachVector<kRows / 2>(rows, lost[0]);
    const Wide high = SumEachVector<kRows / 2>(rows + kRows / 2, lost[1]);
    const Wide even = hn::ConcatEven(kWide, high, low);
    const Wide odd = hn::ConcatOdd(kWide, high, low);
    const Wide sum = even + odd;
    const Wide odd_part = sum - even;
    errors = SumEachVector<2>(lost) + ((even - (sum - odd_part)) + (odd - odd_part));
    return sum;
  }
}

// Each row's sum less its `excess`, rounded once.
HWY_INLINE Wide SumEachVectorExactly(const Wide* rows, Wide excess) {
  Wide errors;
  const Wide sums = SumEachVector<kWideLanes>(rows, errors);
  return sums + (errors - excess);
}

// As SumEachVector, for float32 vectors that each hold half a run. That leaves one rounding to
// spend, so pairs of lanes are added before they are widened, which halves the conversions.
template <class ChainOf>
HWY_INLINE Wide SumEachChain(const ChainOf& chain_of) {
  constexpr auto kTag = Lanes<float>::kTag;
  Wide rows[kWideLanes / 2];
  for (int64_t pair = 0; pair < kWideLanes / 2; ++pair) {
    const auto low = chain_of(2 * pair);
    const auto high = chain_of(2 * pair + 1);
    const auto both = hn::ConcatLowerLower(kTag, high, low) + hn::ConcatUpperUpper(kTag, high, low);
    rows[pair] = hn::PromoteEvenTo(kWide, both) + hn::PromoteOddTo(kWide, both);
  }
  return SumEachVector<kWideLanes / 2>(rows);
}

// The sums of four contiguous rows, which are taken together. Their lanes are added in float32
// for kRoundings steps, which is one or two, and from there on in float64.
class FourSums {
 public:
  using Vector = Lanes<float>::Vector;

  template <int kRoundings>
  HWY_INLINE void Add(Vector a, Vector b, Vector c, Vector d) {
    const auto [first, second] = Interleaved<float>(a, b);
    const auto [third, fourth] = Interleaved<float>(c, d);
    const auto [lower, upper] = Interleaved<double>(first + second, third + fourth);
    if constexpr (kRoundings == 2) return AddWidened(lower + upper);
    AddWidened(lower);
    AddWidened(upper);
  }

  template <int64_t kLanes = kWideLanes>
  HWY_INLINE void Store(double* to) const {
    if constexpr (kLanes == 8) {
      const hn::CappedTag<double, kLanes / 2> half;
      hn::StoreU(hn::LowerHalf(half, lower_) + hn::UpperHalf(half, lower_), half, to);
    } else {
      hn::StoreU(lower_, kWide, to);
      if constexpr (kLanes == 2) hn::StoreU(upper_, kWide, to + 2);
    }
  }

 private:
  // The lower halves of each 16 bytes of a and b, and the upper halves, in units of a Unit.
  template <class Unit>
  static HWY_INLINE std::array<Vector, 2> Interleaved(Vector a, Vector b) {
    const hn::ScalableTag<Unit> units;
    const auto first = hn::BitCast(units, a);
    const auto second = hn::BitCast(units, b);
    return {hn::BitCast(Lanes<float>::kTag, hn::InterleaveLower(units, first, second)),
            hn::BitCast(Lanes<float>::kTag, hn::InterleaveUpper(units, first, second))};
  }

  // Each 16 bytes hold a term of each row.
  HWY_INLINE void AddWidened(Vector terms) {
    const Wide lower = hn::PromoteLowerTo(kWide, terms);
    const Wide upper = hn::PromoteUpperTo(kWide, terms);
    if constexpr (kWideLanes == 2) {
      lower_ += lower;
      upper_ += upper;
    } else {
      lower_ += lower + upper;
    }
  }

  // Adding to minus zero changes nothing, so the compiler leaves out the first addition.
  Wide lower_ = hn::Set(kWide, -0.0);
  Wide upper_ = lower_;
};

// One sum for each row of a block.
template <int64_t kRows>
struct BlockSum {
  alignas(kCacheLine) double sum[kRows + 4];  // FourSums may start at any row
  alignas(kCacheLine) double excess[kRows];

  template <class Work>
  HWY_INLINE void Clear(int64_t rows) {
    // Float32 vectors cover two of these, so clear past the last row.
    for (int64_t row = 0; row < rows; row += 2 * kWideLanes) {
      for (const int64_t at : {row, row + kWideLanes}) {
        hn::Store(hn::Zero(kWide), kWide, sum + at);
        if constexpr (sizeof(Work) == 8) hn::Store(hn::Zero(kWide), kWide, excess + at);
      }
    }
  }

  // Compensation turns an overflow into NaN. Float32 does without, so there NaN proves a NaN input.
  template <class Work>
  HWY_INLINE void Add(const BlockSum& part, int64_t rows) {
    for (int64_t row = 0; row < rows; row += kWideLanes) {
      const Wide terms = hn::Load(kWide, part.sum + row);
      if constexpr (sizeof(Work) == 8) {
        AddLanewise(terms, sum + row, excess + row);
      } else {
        hn::Store(hn::Load(kWide, sum + row) + terms, kWide, sum + row);
      }
    }
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_SUMS_H_
