// Writes contiguous rows piece by piece, so that later rows can be summed in between. Its vectors
// follow the output's address, wherever the rows begin. One that lies across the end of a row waits
// for the next row's factors, so a row must hold a whole vector.
#ifndef L2NORM_CPU_SIMD_ROW_WRITER_H_
#define L2NORM_CPU_SIMD_ROW_WRITER_H_

#include "cpu/simd/pass.h"

namespace l2norm::cpu::L2NORM_ISA {

// The elements [at, end) of a row that are still to be written, and their factors.
template <class Pass>
struct RowRest {
  int64_t at = -1;
  int64_t end = -1;
  typename Pass::Vector inverse = Pass::Zero();
  typename Pass::Vector projection = Pass::Zero();
};

// Stores is Whole or Streamed.
template <class Pass, class Stores>
struct RowWriter {
  using Io = typename Pass::Io;
  using Vector = typename Pass::Vector;

  const Pass& pass;
  const typename Pass::Work* inverses;  // from the next row on
  const typename Pass::Work* projections;
  const typename Pass::Element* first_scale;  // with those of the elements before it
  int64_t begin;                              // of the positions that are written in each row
  int64_t end;
  int64_t ahead;  // from an element that is written to one that is prefetched
  RowRest<Pass> rest;

  HWY_INLINE void StartRow() {
    const Vector inverse = hn::Set(Io::kTag, *inverses++);
    const Vector projection = Pass::kBackward ? hn::Set(Io::kTag, *projections++) : inverse;
    if (const int64_t waiting = rest.end - rest.at; waiting > 0) {
      const auto earlier = hn::FirstN(Io::kTag, waiting);
      const Vector scales = Pass::kScaled ? Io::Load(first_scale - waiting, Whole{}) : Pass::Zero();
      const auto result =
          pass.Apply(rest.at, Whole{}, hn::IfThenElse(earlier, rest.inverse, inverse),
                     hn::IfThenElse(earlier, rest.projection, projection), scales);
      Io::Store(result.out, pass.out + rest.at, Stores{});
      rest.at += Io::kCount;
    }
    rest.end += end - begin;
    rest.inverse = inverse;
    if constexpr (Pass::kBackward) rest.projection = projection;
  }

  // Writes `count` elements, which are whole vectors, unless the row has fewer left.
  HWY_INLINE bool Advance(int64_t count) {
    if (rest.at + count > rest.end) return false;
    const Pass here = pass.From(rest.at, end - (rest.end - rest.at));
    HWY_UNROLL(8)
    for (int64_t i = 0; i < count; i += Io::kCount) {
      if (i % Pass::kLine == 0) here.From(i, 0).template PrefetchInputs<kL1>(ahead);
      const Vector scales = here.ScalesFrom(i, Whole{});
      Io::Store(here.Apply(i, Whole{}, rest.inverse, rest.projection, scales).out, here.out + i,
                Stores{});
    }
    rest.at += count;
    return true;
  }

  HWY_INLINE void FinishRow() {
    while (Advance(Pass::kLine)) {
    }
    if constexpr (Pass::kLine > 4 * Io::kCount) Advance(4 * Io::kCount);
    if constexpr (Pass::kLine > 2 * Io::kCount) Advance(2 * Io::kCount);
    if constexpr (Pass::kLine > Io::kCount) Advance(Io::kCount);
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_ROW_WRITER_H_
