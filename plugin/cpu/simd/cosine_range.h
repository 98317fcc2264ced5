// Which rows the cosine kernels may sum in the working type, and which need the careful path.
#ifndef L2NORM_CPU_SIMD_COSINE_RANGE_H_
#define L2NORM_CPU_SIMD_COSINE_RANGE_H_

#include "cpu/simd/factors.h"

namespace l2norm::cpu::L2NORM_ISA {

// Underflow in the sums is negligible beside a d of this or more.
template <class Work>
inline constexpr double kSmallestDenominator = sizeof(Work) == 8 ? 0x1p-450 : 0x1p-40;
// No sum has overflowed if the squares are at most this.
template <class Work>
inline constexpr double kLargestSquares = sizeof(Work) == 8 ? 0x1p900 : 0x1p120;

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

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_COSINE_RANGE_H_
