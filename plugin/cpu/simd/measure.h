// The loops that sum rows, for every kernel. They fix the order of the additions. The caller's
// accumulate(chain, row, position, extent) loads one vector and adds its terms to `chain`.
#ifndef L2NORM_CPU_SIMD_MEASURE_H_
#define L2NORM_CPU_SIMD_MEASURE_H_

#include <algorithm>

#include "cpu/simd/sums.h"

namespace l2norm::cpu::L2NORM_ISA {

// What a loop that only sums does after each run.
struct Nothing {
  template <class... Arguments>
  HWY_INLINE void operator()(Arguments... /*unused*/) const {}
};

// Takes kMoments sums of each row, in runs of kTerms. kTight is for a result with no rounding to
// spare: a float32 term then meets four, and adding up a row's float64 lanes rounds only once.
template <class T, int kMoments, int64_t kTerms, bool kTight = false>
class Summation {
 public:
  using Io = Lanes<T>;
  using Work = typename Io::Work;
  using Chain = Moments<typename Io::Vector, kMoments>;

  // Positions [begin, end) of a block's contiguous rows. Calls after_run(row, from, count) with
  // each run's positions.
  template <class Sums, class Accumulate, class AfterRun = Nothing>
  static HWY_INLINE void Along(int64_t rows, int64_t begin, int64_t end, Sums& sums,
                               const Accumulate& accumulate, const AfterRun& after_run = {}) {
    if constexpr (!kIsDouble) {
      if (end <= Io::kCount) return InFours<1>(rows, end, sums, accumulate, after_run);
      if (end <= 2 * Io::kCount) return InFours<2>(rows, end, sums, accumulate, after_run);
    }
    if constexpr (kTerms == 8) {
      if (end <= 3 * Io::kCount) return InFours<3>(rows, end, sums, accumulate, after_run);
      if (end <= 4 * Io::kCount) return InFours<4>(rows, end, sums, accumulate, after_run);
    }
    end <= kRun ? InTurn<true>(rows, begin, end, sums, accumulate, after_run)
                : InTurn<false>(rows, begin, end, sums, accumulate, after_run);
  }

  // Positions [begin, end) of rows that lie side by side, one in each lane. For each run,
  // start(first, terms) returns its accumulate, whose positions count from `first`. Before position
  // `padded_end`, a whole vector may be read at the last row. Its spare lanes' sums mean nothing.
  // Calls after_run(elements) with the number that it has just read.
  template <class Sums, class Start, class AfterRun = Nothing>
  static HWY_INLINE void Across(int64_t rows, int64_t begin, int64_t end, Sums& sums,
                                const Start& start, int64_t padded_end = 0,
                                const AfterRun& after_run = {}) {
    for (int m = 0; m < kMoments; ++m) sums.of[m].template Clear<Work>(rows);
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
        after_run(terms * std::min(Io::kCount, rows - row));
      });
    };
    for (; begin + kTerms <= end; begin += kTerms) add_run(kTerms);
    if (begin < end) add_run(end - begin);
  }

 private:
  static constexpr bool kIsDouble = std::is_same_v<T, double>;
  static constexpr int64_t kRun = kTerms * Io::kCount;
  static constexpr int kChains = kTight && !kIsDouble ? 4 : 2;  // in a run

  // One row after another. Their lanes are added up for a vector's worth of rows at once.
  template <bool kOneRun, class Sums, class Accumulate, class AfterRun>
  static HWY_INLINE void InTurn(int64_t rows, int64_t begin, int64_t end, Sums& sums,
                                const Accumulate& accumulate, const AfterRun& after_run) {
    const int64_t last = kOneRun ? begin : end - 1 - (end - 1 - begin) % kRun;
    for (int64_t first = 0; first < rows; first += kWideLanes) {
      Wide lanes[kMoments][kWideLanes];
      Wide excesses[kMoments][kWideLanes];
      HWY_UNROLL(1)
      for (int64_t lane = 0; lane < kWideLanes; ++lane) {
        const int64_t row = first + lane;
        RunningSum<Work> totals[kMoments];
        const auto add_run = [&](int64_t from, uint64_t count) L2NORM_INLINE_LAMBDA {
          const Chain run = Run(count / Io::kCount, count % Io::kCount,
                                [&](Chain& chain, int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
                                  accumulate(chain, row, from + i * Io::kCount, extent);
                                });
          for (int m = 0; m < kMoments; ++m) {
            if constexpr (kOneRun) {
              totals[m] = RunningSum<Work>(run.of[m]);
            } else {
              totals[m].Add(run.of[m]);
            }
          }
          after_run(row, from, count);
        };
        if (row < rows) {
          for (int64_t from = begin; from < last; from += kRun) add_run(from, kRun);
          add_run(last, end - last);
        }
        for (int m = 0; m < kMoments; ++m) {
          lanes[m][lane] = totals[m].lanes();
          excesses[m][lane] = totals[m].excess();
        }
      }
      for (int m = 0; m < kMoments; ++m) {
        const Wide excess = kOneRun ? hn::Zero(kWide) : SumEachVector(excesses[m]);
        const Wide sum =
            kTight && kIsDouble ? SumEachVectorExactly(lanes[m], excess) : SumEachVector(lanes[m]);
        hn::Store(sum, kWide, sums.of[m].sum + first);
      }
    }
  }

  // Rows of kVectors vectors, the last of which may be partial. Adding up the lanes is most of
  // their cost, so four rows share it.
  template <int kVectors, class Sums, class Accumulate, class AfterRun>
  static HWY_INLINE void InFours(int64_t rows, int64_t length, Sums& sums,
                                 const Accumulate& accumulate, const AfterRun& after_run) {
    // A term meets four roundings in all if kTight, five in other runs of 8, and three in runs
    // of 4.
    constexpr int kRoundings = (kTight ? kVectors > 2 : kTerms == 4 && kVectors > 1) ? 1 : 2;
    const int64_t rest = ((length - 1) & (Io::kCount - 1)) + 1;
    for (int64_t row = 0; row < rows;) {
      // The last few rows go one by one, each as four of itself.
      const int64_t step = row + 4 <= rows ? 1 : 0;
      const auto run = [&](int64_t which) L2NORM_INLINE_LAMBDA {
        return Run(kVectors - 1, rest,
                   [&](Chain& chain, int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
                     accumulate(chain, row + which * step, i * Io::kCount, extent);
                   });
      };
      const Chain a = run(0), b = run(1), c = run(2), d = run(3);
      for (int m = 0; m < kMoments; ++m) {
        StoreFourSums<kRoundings>(a.of[m], b.of[m], c.of[m], d.of[m], sums.of[m].sum + row);
      }
      HWY_UNROLL(1)
      for (const int64_t last = row + 3 * step; row <= last; ++row) {
        after_run(row, 0, (kVectors - 1) * Io::kCount + rest);
      }
    }
  }

  // One run: `terms` whole vectors, and then `rest` lanes of another. add(chain, i, extent) adds
  // the i-th. The chains take turns, and their total is the same however far they have turned.
  template <bool kUnrolls = true, class Add>
  static HWY_INLINE Chain Run(int64_t terms, int64_t rest, const Add& add) {
    Chain chains[kChains];
    // Adding minus zero changes nothing, so the compiler leaves out a chain that stays empty.
    HWY_UNROLL(4)
    for (int i = 0; i < kChains; ++i) {
      for (auto& sum : chains[i].of) sum = hn::Set(Io::kTag, -0.0F);
    }
    if constexpr (kUnrolls) {
      HWY_UNROLL(8)
      for (int64_t i = 0; i < kTerms; ++i) {
        if (i >= terms) break;
        add(chains[i % kChains], i, Whole{});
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
      if constexpr (kChains == 4) {
        chains[0].of[m] += chains[2].of[m];
        chains[1].of[m] += chains[3].of[m];
      }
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
