// The loops that sum rows, for every kernel. They fix the order of the additions. The caller's
// accumulate(chain, row, position, extent) loads one vector and adds its terms to `chain`.
#ifndef L2NORM_CPU_SIMD_MEASURE_H_
#define L2NORM_CPU_SIMD_MEASURE_H_

#include <algorithm>

#include "cpu/simd/sums.h"

namespace l2norm::cpu::L2NORM_ISA {

// On short rows the loop costs as much as the work, so the usual lengths can be unrolled.
template <bool kUnrolls, class Visit>
HWY_INLINE void WithCommonLengths(int64_t length, const Visit& visit) {
  if constexpr (kUnrolls) {
    if (length == 16) return visit(16);
    if (length == 32) return visit(32);
    if (length == 48) return visit(48);
    if (length == 64) return visit(64);
    if (length == 128) return visit(128);
  }
  visit(length);
}

template <int64_t kRows, int kMoments>
using BlockSums = Moments<BlockSum<kRows>, kMoments>;

// Stands in for a writer (row_writer.h, column_writer.h) in a loop that only sums.
struct NoWriter {
  HWY_INLINE void StartRow() const {}
  HWY_INLINE void Advance(int64_t /*count*/) const {}
  HWY_INLINE void FinishRow() const {}
  HWY_INLINE void operator()(int64_t /*terms*/, int64_t /*row*/) const {}
};

// Takes kMoments sums of each row, in runs of kTerms. kTight is for a result with no rounding to
// spare: a float32 term then meets four, and adding up a row's float64 lanes rounds only once.
template <class T, int kMoments, int64_t kTerms, bool kTight = false>
class Summation {
 public:
  using Io = Lanes<T>;
  using Chain = Moments<typename Io::Vector, kMoments>;
  using Totals = Moments<Wide, kMoments>;

  template <class Sums>
  static HWY_INLINE void Store(const Totals& totals, Sums& sums, int64_t first) {
    for (int m = 0; m < kMoments; ++m) hn::Store(totals.of[m], kWide, sums.of[m].sum + first);
  }

  // Calls measure(first, rows) for each vector of a block's rows, and stores the totals.
  template <class Sums, class Measure>
  static HWY_INLINE void InBatches(int64_t count, Sums& sums, const Measure& measure) {
    const auto batch = [&](int64_t first, int64_t rows)
                           L2NORM_INLINE_LAMBDA { Store(measure(first, rows), sums, first); };
    int64_t first = 0;
    for (; first + kWideLanes <= count; first += kWideLanes) batch(first, kWideLanes);
    if (first < count) batch(first, count - first);
  }

  // Short contiguous rows advance together, a vector of each at a time, and so share one loop.
  // They have at most one run in float64, and half a run in the other types.
  template <class Accumulate>
  static HWY_INLINE Totals Abreast(int64_t rows, int64_t length, const Accumulate& accumulate) {
    const auto half_runs = [&](int64_t begin, int64_t end) L2NORM_INLINE_LAMBDA {
      std::array<Chain, kWideLanes> chains;
      for (Chain& chain : chains) chain = Empty();
      Io::ForEach(begin, end, [&](int64_t position, auto extent) L2NORM_INLINE_LAMBDA {
        HWY_UNROLL(8)
        for (int64_t row = 0; row < kWideLanes; ++row) {
          accumulate(chains[row], std::min(row, rows - 1), position, extent);
        }
      });
      return chains;
    };
    const int64_t middle = kIsDouble ? std::min(length, kRun / 2) : length;
    const auto first = half_runs(0, middle);
    const auto second = half_runs(middle, length);
    Totals totals;
    HWY_UNROLL(3)
    for (int m = 0; m < kMoments; ++m) {
      if constexpr (kIsDouble) {
        Wide lanes[kWideLanes];
        for (int64_t i = 0; i < kWideLanes; ++i) lanes[i] = first[i].of[m] + second[i].of[m];
        totals.of[m] = SumLanes(lanes, hn::Zero(kWide));
      } else {
        totals.of[m] = SumEachChain([&](int64_t row) { return first[row].of[m]; });
      }
    }
    return totals;
  }

  // Short contiguous rows in float32, four at a time and in parts of four vectors. A part of more
  // than two rounds three times. Here accumulate(chain, start, position, extent) is given the row's
  // start in place of its number.
  template <class Sums, class Accumulate>
  static HWY_INLINE void InFours(int64_t rows, int64_t length, Sums& sums,
                                 const Accumulate& accumulate) {
    const int64_t last_part = (length - 1) & -(4 * Io::kCount);
    const int64_t last_vector = (length - 1) & -Io::kCount;
    const auto with_last_vectors = [&](const auto& visit) L2NORM_INLINE_LAMBDA {
      const int64_t vectors = (last_vector - last_part) / Io::kCount + 1;
      if (vectors == 1) return visit(std::integral_constant<int, 1>());
      if (vectors == 2) return visit(std::integral_constant<int, 2>());
      if (vectors == 3) return visit(std::integral_constant<int, 3>());
      visit(std::integral_constant<int, 4>());
    };
    const auto measure = [&](const auto& with_vectors) L2NORM_INLINE_LAMBDA {
      for (int64_t row = 0; row < rows;) {
        // The last few rows go one by one, each as four of itself.
        const bool is_four = row + 4 <= rows;
        const int64_t start = row * length;
        const int64_t pitch = is_four ? length : 0;
        FourSums totals[kMoments];
        const auto add = [&](int64_t begin, auto vectors, auto extent) L2NORM_INLINE_LAMBDA {
          const auto part = [&](int64_t i) L2NORM_INLINE_LAMBDA {
            return Part<decltype(vectors)::value>(start + i * pitch, begin, extent, accumulate);
          };
          const Chain parts[] = {part(0), part(1), part(2), part(3)};
          constexpr int kRoundings = kTight && decltype(vectors)::value > 2 ? 1 : 2;
          for (int m = 0; m < kMoments; ++m) {
            totals[m].template Add<kRoundings>(parts[0].of[m], parts[1].of[m], parts[2].of[m],
                                               parts[3].of[m]);
          }
        };
        with_vectors([&](auto vectors)
                         L2NORM_INLINE_LAMBDA { add(last_part, vectors, length - last_vector); });
        for (int64_t begin = 0; begin < last_part; begin += 4 * Io::kCount) {
          add(begin, std::integral_constant<int, 4>(), typename Io::Second{});
        }
        for (int m = 0; m < kMoments; ++m) totals[m].Store(sums.of[m].sum + row);
        row += is_four ? 4 : 1;
      }
    };
    // A loop for each count saves a tenth of the time, which is worth the code only here.
    if constexpr (std::is_same_v<T, float> && Io::kCount >= 8 && kMoments == 1) {
      with_last_vectors([&](auto vectors) L2NORM_INLINE_LAMBDA {
        measure([&](const auto& visit) L2NORM_INLINE_LAMBDA { visit(vectors); });
      });
    } else {
      measure(with_last_vectors);
    }
  }

  // Positions [begin, end) of longer contiguous rows, one row after another. The writer keeps
  // pace, run by run.
  template <class Accumulate, class Writer = NoWriter>
  static HWY_INLINE Totals InTurn(int64_t rows, int64_t begin, int64_t end,
                                  const Accumulate& accumulate, Writer&& writer = {}) {
    Wide lanes[kMoments][kWideLanes];
    Wide excesses[kMoments][kWideLanes];
    HWY_UNROLL(1)
    for (int64_t row = 0; row < kWideLanes; ++row) {
      RunningSum<typename Io::Work> sums[kMoments];
      const auto add_run = [&](int64_t first, uint64_t count) L2NORM_INLINE_LAMBDA {
        const Chain run = Run(count / Io::kCount, count % Io::kCount,
                              [&](Chain& chain, int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
                                accumulate(chain, row, first + i * Io::kCount, extent);
                              });
        for (int m = 0; m < kMoments; ++m) sums[m].Add(run.of[m]);
      };
      if (row < rows) {
        writer.StartRow();
        int64_t first = begin;
        for (; first + kRun <= end; first += kRun) {
          add_run(first, kRun);
          writer.Advance(kRun);
        }
        if (first < end) add_run(first, end - first);
        writer.FinishRow();
      }
      for (int m = 0; m < kMoments; ++m) {
        lanes[m][row] = sums[m].lanes();
        excesses[m][row] = sums[m].excess();
      }
    }
    Totals totals;
    for (int m = 0; m < kMoments; ++m)
      totals.of[m] = SumLanes(lanes[m], SumEachVector(excesses[m]));
    return totals;
  }

  // Positions [begin, end) of rows that lie side by side, one in each lane. For each run,
  // start(first, terms) returns its accumulate, whose positions count from `first`. Before position
  // `padded_end`, a whole vector may be read at the last row. Its spare lanes' sums mean nothing.
  // Calls write(terms, row) after each vector of a run.
  template <class Sums, class Start, class Write = NoWriter>
  static HWY_INLINE void Across(int64_t rows, int64_t begin, int64_t end, Sums& sums,
                                const Start& start, int64_t padded_end = 0,
                                const Write& write = {}) {
    for (int m = 0; m < kMoments; ++m) sums.of[m].template Clear<typename Io::Work>(rows);
    const auto add_run = [&](int64_t terms) L2NORM_INLINE_LAMBDA {
      const auto accumulate = start(begin, terms);
      const int64_t lanes = begin + terms <= padded_end ? hwy::RoundUpTo(rows, Io::kCount) : rows;
      Io::ForEach(0, lanes, [&](int64_t row, auto extent) L2NORM_INLINE_LAMBDA {
        // Without masks, the code that loads part of a vector is too long to unroll.
        constexpr bool kUnrolls = kHasMasks || !std::is_integral_v<decltype(extent)>;
        const Chain run = Run<kUnrolls>(
            terms, 0, [&](Chain& chain, int64_t i, auto /*whole*/) L2NORM_INLINE_LAMBDA {
              accumulate(chain, row, i, extent);
            });
        for (int m = 0; m < kMoments; ++m) {
          AddLanewise(run.of[m], sums.of[m].sum + row, sums.of[m].excess + row);
        }
        write(terms, row);
      });
    };
    for (; begin + kTerms <= end; begin += kTerms) add_run(kTerms);
    if (begin < end) add_run(end - begin);
  }

 private:
  static constexpr bool kIsDouble = std::is_same_v<T, double>;
  static constexpr int64_t kRun = kTerms * Io::kCount;
  static constexpr int kChains = kTight && !kIsDouble ? 4 : 2;  // in a run

  static HWY_INLINE Wide SumLanes(const Wide* rows, Wide excess) {
    return kTight && kIsDouble ? SumEachVectorExactly(rows, excess) : SumEachVector(rows);
  }

  static HWY_INLINE Chain Empty() {
    Chain chain;
    for (auto& sum : chain.of) sum = hn::Zero(Io::kTag);
    return chain;
  }

  template <int kVectors, class Extent, class Accumulate>
  static HWY_INLINE Chain Part(int64_t start, int64_t begin, Extent last,
                               const Accumulate& accumulate) {
    Chain first = Empty();
    Chain second = first;
    if constexpr (kVectors > 1) accumulate(first, start, begin, Whole{});
    if constexpr (kVectors > 2) accumulate(first, start, begin + Io::kCount, typename Io::Second{});
    if constexpr (kVectors > 3) accumulate(second, start, begin + 2 * Io::kCount, Whole{});
    accumulate(kVectors > 3 ? second : first, start, begin + (kVectors - 1) * Io::kCount, last);
    for (int m = 0; kVectors > 3 && m < kMoments; ++m) first.of[m] += second.of[m];
    return first;
  }

  // One run: `terms` whole vectors, and then `rest` lanes of another. add(chain, i, extent) adds
  // the i-th. The chains take turns, and their total is the same however far they have turned.
  template <bool kUnrolls = true, class Add>
  static HWY_INLINE Chain Run(int64_t terms, int64_t rest, const Add& add) {
    std::array<Chain, kChains> chains;
    for (Chain& chain : chains) chain = Empty();
    if constexpr (kUnrolls) {
      HWY_UNROLL(4)
      for (int64_t i = 0; i < kTerms; i += 2) {
        if (i >= terms) break;
        add(chains[i % kChains], i, Whole{});
        if (i + 1 >= terms) break;
        add(chains[i % kChains + 1], i + 1, typename Io::Second{});
      }
    } else {
      HWY_UNROLL(1)
      for (int64_t i = 0; i < terms; ++i) {
        add(chains[0], i, Whole{});
        for (int turn = 1; turn < kChains; ++turn) std::swap(chains[turn - 1], chains[turn]);
      }
    }
    if (rest != 0) add(chains[kChains - 1], terms, rest);
    HWY_UNROLL(3)
    for (int m = 0; m < kMoments; ++m) {
      for (int i = 2; i < kChains; ++i) chains[i - 2].of[m] += chains[i].of[m];
      chains[0].of[m] += chains[1].of[m];
    }
    return chains[0];
  }
};

inline constexpr auto kIsNonzero = [](auto values) L2NORM_INLINE_LAMBDA {
  return hn::Not(values == hn::Zero(hn::DFromV<decltype(values)>()));
};
inline constexpr auto kIsNan = [](auto values) L2NORM_INLINE_LAMBDA { return hn::IsNaN(values); };

// Whether any of `length` elements, `step` apart, passes a test that zero fails.
template <class T, class Test>
bool HasAny(const Unaligned<T>* row, int64_t length, int64_t step, const Test& test) {
  using Io = Lanes<T>;
  const int64_t width = step == 1 ? Io::kCount : 1;
  int64_t i = 0;
  for (; step == 1 && i + Io::kCount <= length; i += Io::kCount) {
    if (!hn::AllFalse(Io::kTag, test(Io::Load(row + i, Whole{})))) return true;
  }
  for (; i < length; i += width) {
    const auto part = Io::Load(row + i * step, std::min(width, length - i));
    if (!hn::AllFalse(Io::kTag, test(part))) return true;
  }
  return false;
}

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_MEASURE_H_
