// Rows divided by their d, in a buffer of the working type. A cosine is then a dot product, and no
// row is too large or too small for it.
#ifndef L2NORM_CPU_SIMD_UNIT_ROWS_H_
#define L2NORM_CPU_SIMD_UNIT_ROWS_H_

#include "cpu/careful_row.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/cosine_range.h"

namespace l2norm::cpu::L2NORM_ISA {

// Rows of a tensor, which follow each other.
struct Rows {
  const void* data;
  int32_t type;
  int64_t count;

  // Those from `first` on, and no more than `most`.
  Rows Part(int64_t first, int64_t length, int64_t most = INT64_MAX) const {
    return {ElementAt(data, type, first * length), type, std::min(most, count - first)};
  }
};

// Each row has room for whole vectors.
template <class Work>
struct UnitRows {
  Work* values;
  Denominator* denominators;  // kept only for a min_product
  int64_t pitch;
  int64_t count;

  UnitRows Part(int64_t first, int64_t rows) const {
    return {values + first * pitch, denominators + first, pitch, rows};
  }
};

// Rows that are a large power of two apart would compete for the same sets of the cache.
template <class Work>
int64_t RowPitch(int64_t length) {
  const int64_t padded = hwy::RoundUpTo(length, Lanes<Work>::kCount);
  return padded * sizeof(Work) % 1024 == 0 ? padded + kCacheLine / sizeof(Work) : padded;
}

template <class Work>
class UnitRowBuffer {
 public:
  UnitRowBuffer(int64_t rows, int64_t pitch)
      : pitch_(pitch), values_(rows * pitch_), denominators_(rows) {}

  UnitRows<Work> Part(int64_t first, int64_t rows) const {
    return UnitRows<Work>{values_.get(), denominators_.get(), pitch_, 0}.Part(first, rows);
  }

 private:
  int64_t pitch_;
  Buffer<Work> values_;
  Buffer<Denominator> denominators_;
};

// Turns the sums of squares of up to kRows rows into each row's 1 / d, and lists the rows whose
// sums cannot be trusted. Both arrays have room for whole vectors.
template <class Sum, class Work, int64_t kRows>
HWY_INLINE void InvertNorms(const CosinePlan& plan, int64_t rows, const Sum* sums, Work* inverses,
                            Denominator* denominators, DoubtfulRows<kRows>& doubtful) {
  constexpr auto kOf = WideMath::Constant;
  const auto& [sum_epsilon, min_norm, norm_epsilon] = plan.epsilons;
  const Epsilons<Wide> epsilons{kOf(sum_epsilon), kOf(min_norm), kOf(norm_epsilon)};
  for (int64_t first = 0; first < rows; first += kWideLanes) {
    const int64_t present = std::min(kWideLanes, rows - first);
    const Wide squares = LoadAsWide(sums + first);
    const RowFormula<WideMath> formula(squares, epsilons);
    const Wide d = formula.denominator();
    StoreAsWork(formula.Inverse(), inverses + first);
    WideMask safe =
        hn::And(d >= kOf(kSmallestDenominator<Work>), d * d <= kOf(kLargestSquares<Work>));
    // A NaN sum proves that the row holds NaN, except in float64, where overflow gives NaN too.
    if constexpr (sizeof(Work) == 4) safe = hn::Or(safe, hn::IsNaN(squares));
    doubtful.Add(hn::AndNot(safe, hn::FirstN(kWide, present)), first);
    if (plan.min_product == 0) continue;
    alignas(kCacheLine) double values[kWideLanes];
    hn::Store(d, kWide, values);
    for (int64_t i = 0; i < present; ++i) denominators[first + i] = {values[i], 0};
  }
}

template <class Work>
class Normaliser {
 public:
  static HWY_NOINLINE void Run(const CosinePlan& plan, const Rows& from, const UnitRows<Work>& to) {
    for (int64_t first = 0; first < from.count; first += kRows) {
      const UnitRows<Work> batch = to.Part(first, std::min(kRows, from.count - first));
      const void* rows = from.Part(first, plan.length).data;
      if (from.type == kWorkType<Work>) {
        RunBatch(plan, static_cast<const Element*>(rows), plan.length, batch);
      } else {
        WidenRows({batch.count, plan.length, plan.length, to.pitch}, from.type, rows, batch.values);
        RunBatch(plan, reinterpret_cast<const Element*>(batch.values), to.pitch, batch);
      }
    }
  }

 private:
  using Io = Lanes<Work>;
  using Element = Unaligned<Work>;
  using Loops = Summation<Work, 1, kRunTerms<Work>>;
  static constexpr int64_t kRows = 16;

  static HWY_NOINLINE void RunBatch(const CosinePlan& plan, const Element* from, int64_t pitch,
                                    const UnitRows<Work>& to) {
    const int64_t length = plan.length;
    BlockSums<kRows, 1> sums;
    Loops::InBatches(to.count, sums, [&](int64_t first, int64_t rows) L2NORM_INLINE_LAMBDA {
      const auto accumulate = [&](auto& chain, int64_t row, int64_t position,
                                  auto extent) L2NORM_INLINE_LAMBDA {
        const auto values = Io::Load(from + (first + row) * pitch + position, extent);
        chain.of[kSquares] = hn::MulAdd(values, values, chain.of[kSquares]);
      };
      if (length <= kRunTerms<Work> / 2 * Io::kCount)
        return Loops::Abreast(rows, length, accumulate);
      return Loops::InTurn(rows, 0, length, accumulate);
    });
    alignas(kCacheLine) Work inverses[kRows];
    DoubtfulRows<kRows> doubtful;
    InvertNorms(plan, to.count, sums.of[kSquares].sum, inverses, to.denominators, doubtful);
    for (int64_t i = 0; i < doubtful.count; ++i) inverses[doubtful.rows[i]] = 1;
    for (int64_t row = 0; row < to.count; ++row) {
      Work* values = to.values + row * to.pitch;
      const auto inverse = hn::Set(Io::kTag, inverses[row]);
      Io::ForEach(0, length, [&](int64_t at, auto extent) L2NORM_INLINE_LAMBDA {
        hn::Store(Io::Load(from + row * pitch + at, extent) * inverse, Io::kTag, values + at);
      });
    }
    for (int64_t i = 0; i < doubtful.count; ++i) {
      const UnitRows<Work> row = to.Part(doubtful.rows[i], 1);
      // Padding makes zero rows common, so they are spared the careful path.
      const bool is_zero = !HasAny(reinterpret_cast<Element*>(row.values), length, 1, kIsNonzero);
      *row.denominators =
          is_zero ? Denominator{} : NormaliseCarefully(row.values, length, plan.epsilons);
    }
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_UNIT_ROWS_H_
