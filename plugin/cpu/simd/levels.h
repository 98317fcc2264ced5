// The careful path of float64, which has no wider type. A row's x and dy, and the scale, are each
// multiplied by a level: a power of two that brings them to where nothing leaves the range.
#ifndef L2NORM_CPU_SIMD_LEVELS_H_
#define L2NORM_CPU_SIMD_LEVELS_H_

#include "cpu/simd/lanes.h"

namespace l2norm::cpu::L2NORM_ISA {

inline constexpr hn::RebindToSigned<hn::ScalableTag<double>> kExponentTag;
using Exponents = hn::Vec<decltype(kExponentTag)>;

inline constexpr int kFractionBits = 52;
inline constexpr int64_t kExponentBias = 1023;

// The sign bit must be clear. Zero counts as 2^-1023, and infinity and NaN as 2^1024.
HWY_INLINE Exponents ExponentOf(Wide values) {
  const auto biased =
      hn::ShiftRight<kFractionBits>(hn::BitCast(hn::ScalableTag<uint64_t>(), values));
  return hn::BitCast(kExponentTag, biased) - hn::Set(kExponentTag, kExponentBias);
}

// Limited to the normal numbers.
HWY_INLINE Wide PowerOfTwo(Exponents exponents) {
  const Exponents biased =
      hn::Clamp(exponents + hn::Set(kExponentTag, kExponentBias), hn::Set(kExponentTag, 1),
                hn::Set(kExponentTag, 2 * kExponentBias - 1));
  return hn::BitCast(kWide, hn::ShiftLeft<kFractionBits>(biased));
}

// Brings a sum of magnitudes to about 2^64. Then d is above 1 on a row of any length, so no element
// that underflows here would have shown in y. The exponent is even, for UndoingRoot.
HWY_INLINE Wide LevelOf(Wide magnitudes) {
  const Exponents exponents = hn::Set(kExponentTag, 64) - ExponentOf(hn::Abs(magnitudes));
  return PowerOfTwo(hn::AndNot(hn::Set(kExponentTag, 1), exponents));
}

// Multiplying by this twice turns the levelled dx into dx. Its square may be out of range.
HWY_INLINE Wide UndoingRoot(Wide x_level, Wide dy_level, Wide scale_level) {
  return PowerOfTwo(
      hn::ShiftRight<1>(ExponentOf(x_level) - ExponentOf(dy_level) - ExponentOf(scale_level)));
}

HWY_NOINLINE inline double LevelOf(const Unaligned<double>* values, int64_t count) {
  Wide magnitudes = hn::Zero(kWide);
  Lanes<double>::ForEach(0, count, [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
    magnitudes += hn::Abs(Lanes<double>::Load(values + i, extent));
  });
  return hn::GetLane(LevelOf(hn::SumOfLanes(kWide, magnitudes)));
}

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_LEVELS_H_
