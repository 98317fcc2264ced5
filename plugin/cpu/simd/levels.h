// The careful path of float64, which has no wider type. A row's x and its dy * scale are each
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

// dy * scale may be out of range, and so may its level. Both are handled through their roots.
// This is sqrt(|a * b|) to within a factor of two, or too large for a subnormal number.
HWY_INLINE Wide RoughRoot(Wide a, Wide b) {
  const auto halved = [](Wide values) L2NORM_INLINE_LAMBDA {
    return hn::ShiftRight<1>(hn::BitCast(hn::ScalableTag<uint64_t>(), hn::Abs(values)));
  };
  const auto is_zero = hn::Or(a == hn::Zero(kWide), b == hn::Zero(kWide));
  return hn::IfThenZeroElse(is_zero, hn::BitCast(kWide, halved(a) + halved(b)));
}

// Brings a sum of roots to about 1.
HWY_INLINE Wide RootLevelOf(Wide roots) { return PowerOfTwo(hn::Neg(ExponentOf(hn::Abs(roots)))); }

// a * b * root^2, in an order in which no step overflows.
HWY_INLINE Wide LevelledProduct(Wide a, Wide b, Wide root) {
  const auto a_is_less = hn::Abs(a) < hn::Abs(b);
  return hn::IfThenElse(a_is_less, a, b) * root * hn::IfThenElse(a_is_less, b, a) * root;
}

// Multiplying by this twice turns the levelled dx into dx. Its square may be out of range.
HWY_INLINE Wide UndoingRoot(Wide x_level, Exponents upstream_level) {
  return PowerOfTwo(hn::ShiftRight<1>(ExponentOf(x_level) - upstream_level));
}

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_LEVELS_H_
