// The careful path of float32 and the 16-bit types. Float64 holds every product of their values,
// so rows that left the safe range are summed again in it, and need no rescaling. The caller's
// accumulate(chain, row, position, extent, widen) adds the half of a vector that `widen` picks.
#ifndef L2NORM_CPU_SIMD_WIDENED_H_
#define L2NORM_CPU_SIMD_WIDENED_H_

#include "cpu/simd/measure.h"

namespace l2norm::cpu::L2NORM_ISA {

using Floats = Lanes<float>;
using HalfTag = hn::Rebind<float, hn::ScalableTag<double>>;

// Widens the lower or the upper half of a vector.
template <bool kUpper>
struct Widen {
  HWY_INLINE Wide operator()(Floats::Vector values) const {
    return kUpper ? hn::PromoteUpperTo(kWide, values) : hn::PromoteLowerTo(kWide, values);
  }

  template <class T, class Extent>
  HWY_INLINE Wide Load(const Unaligned<T>* from, Extent extent) const {
    if constexpr (std::is_same_v<T, float> && std::is_base_of_v<Whole, Extent>) {
      // Converting straight from memory saves a shuffle.
      const hn::Repartition<uint8_t, HalfTag> bytes;
      const auto* half = reinterpret_cast<const uint8_t*>(from + (kUpper ? kWideLanes : 0));
      return hn::PromoteTo(kWide, hn::BitCast(HalfTag(), hn::LoadU(bytes, half)));
    } else {
      return (*this)(Lanes<T>::Load(from, extent));
    }
  }
};
inline constexpr Widen<false> kLowerHalf;
inline constexpr Widen<true> kUpperHalf;

HWY_INLINE Floats::Vector Narrowed(Wide lower, Wide upper) {
  const HalfTag half;
  return hn::Combine(Floats::kTag, Demote(half, upper), Demote(half, lower));
}

// What float64 and the fast path have in place of Widen.
struct Unchanged {
  template <class Values>
  HWY_INLINE Values operator()(Values values) const {
    return values;
  }

  template <class T, class Extent>
  HWY_INLINE auto Load(const Unaligned<T>* from, Extent extent) const {
    return Lanes<T>::Load(from, extent);
  }
};

// Plain sums in float64, of vectors of Work.
template <int kMoments, class Work = float>
class WideSummation {
 public:
  using Io = Lanes<Work>;

  // One contiguous row's sums, still spread over the lanes.
  template <class Accumulate>
  static HWY_INLINE Moments<Wide, kMoments> Along(int64_t row, int64_t length,
                                                  const Accumulate& accumulate) {
    Halves even;
    Halves odd;
    int64_t begin = 0;
    for (; begin + 2 * Io::kCount <= length; begin += 2 * Io::kCount) {
      even.Add(accumulate, row, begin, Whole{});
      odd.Add(accumulate, row, begin + Io::kCount, Whole{});
    }
    Io::ForEach(begin, length, [&](int64_t position, auto extent) L2NORM_INLINE_LAMBDA {
      even.Add(accumulate, row, position, extent);
    });
    Moments<Wide, kMoments> lanes;
    for (int m = 0; m < kMoments; ++m) {
      lanes.of[m] = even.lower.of[m] + odd.lower.of[m];
      if constexpr (kHasHalves) lanes.of[m] += even.upper.of[m] + odd.upper.of[m];
    }
    return lanes;
  }

  // Rows that lie side by side, one in each lane.
  template <class Sums, class Accumulate>
  static HWY_INLINE void Across(int64_t rows, int64_t length, Sums& sums,
                                const Accumulate& accumulate) {
    constexpr int64_t kPositions = 8;
    for (int m = 0; m < kMoments; ++m) sums.of[m].template Clear<float>(rows);
    for (int64_t begin = 0; begin < length; begin += kPositions) {
      const int64_t end = std::min(length, begin + kPositions);
      Io::ForEach(0, rows, [&](int64_t row, auto extent) L2NORM_INLINE_LAMBDA {
        Halves run;
        for (int64_t i = begin; i < end; ++i) run.Add(accumulate, row, i, extent);
        for (int m = 0; m < kMoments; ++m) {
          double* lower = sums.of[m].sum + row;
          double* upper = lower + kWideLanes;
          hn::Store(hn::Load(kWide, lower) + run.lower.of[m], kWide, lower);
          if constexpr (kHasHalves)
            hn::Store(hn::Load(kWide, upper) + run.upper.of[m], kWide, upper);
        }
      });
    }
  }

 private:
  static constexpr bool kHasHalves = sizeof(Work) == 4;

  struct Halves {
    Moments<Wide, kMoments> lower;
    Moments<Wide, kMoments> upper;

    HWY_INLINE Halves() {
      for (int m = 0; m < kMoments; ++m) lower.of[m] = upper.of[m] = hn::Zero(kWide);
    }

    template <class Accumulate, class Extent>
    HWY_INLINE void Add(const Accumulate& accumulate, int64_t row, int64_t position,
                        Extent extent) {
      if constexpr (kHasHalves) {
        accumulate(lower, row, position, extent, kLowerHalf);
        accumulate(upper, row, position, extent, kUpperHalf);
      } else {
        accumulate(lower, row, position, extent, Unchanged{});
      }
    }
  };
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_WIDENED_H_
