// Turns rows into strips, in which each lane has its own row. A strip has one vector for each
// position along the rows, and then one with their 1 / d. So its pitch is one more than the length.
#ifndef L2NORM_CPU_SIMD_STRIPS_H_
#define L2NORM_CPU_SIMD_STRIPS_H_

#include <array>

#include "cpu/simd/unit_rows.h"

namespace l2norm::cpu::L2NORM_ISA {

template <class Work>
class StripMaker {
 public:
  explicit StripMaker(const CosinePlan& plan) : plan_(plan), copy_((plan.length + 1) * kSide) {}

  // `to` has room for whole strips. Spare lanes repeat the last row.
  HWY_NOINLINE void Run(const Rows& from, const UnitRows<Work>& to) const {
    for (int64_t first = 0; first < from.count; first += kRows) {
      const int64_t count = std::min(kRows, from.count - first);
      BlockSum<kRows> squares;
      squares.template Clear<Work>(count);
      for (int64_t row = 0; row < count; row += kSide) {
        const int64_t rows = std::min(kSide, count - row);
        Transpose(Readable(from.Part(first + row, plan_.length), rows), rows,
                  to.Part(first + row, rows).values, squares.sum + row, squares.excess + row);
      }
      Invert(from.Part(first, plan_.length), squares.sum, to.Part(first, count));
    }
  }

 private:
  using Io = Lanes<Work>;
  using Element = Unaligned<Work>;
  static constexpr int64_t kSide = Io::kCount;
  static constexpr int64_t kRows = 128;

  // The first `rows` in the working type, where a whole vector may be read at each row's end.
  HWY_INLINE const Element* Readable(const Rows& from, int64_t rows) const {
    const int64_t count = rows * plan_.length;
    const int64_t overrun = -plan_.length & (kSide - 1);
    if (from.type == kWorkType<Work> && count + overrun <= from.count * plan_.length) {
      return static_cast<const Element*>(from.data);
    }
    WidenRows({1, count, 0, 0}, from.type, from.data, copy_.get());
    return reinterpret_cast<const Element*>(copy_.get());
  }

  HWY_INLINE void Transpose(const Element* from, int64_t rows, Work* strip, double* squares,
                            double* excess) const {
    for (int64_t at = 0, length = plan_.length; at < length; at += kSide) {
      std::array<typename Io::Vector, kSide> lines;
      const Element* row = from + at;
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kSide; ++i) {
        lines[i] = Io::Load(row, Whole{});
        row += i + 1 < rows ? length : 0;
      }
      HWY_UNROLL(4)
      for (int64_t step = 1; step < kSide; step *= 2) {
        const auto old = lines;
        HWY_UNROLL(8)
        for (int64_t i = 0; i < kSide / 2; ++i) {
          lines[i] = hn::ConcatEven(Io::kTag, old[2 * i + 1], old[2 * i]);
          lines[i + kSide / 2] = hn::ConcatOdd(Io::kTag, old[2 * i + 1], old[2 * i]);
        }
      }
      typename Io::Vector chains[2] = {hn::Zero(Io::kTag), hn::Zero(Io::kTag)};
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kSide; ++i) {
        if (at + i >= length) break;
        hn::Store(lines[i], Io::kTag, strip + (at + i) * kSide);
        chains[i % 2] = hn::MulAdd(lines[i], lines[i], chains[i % 2]);
      }
      AddLanewise(chains[0] + chains[1], squares, excess);
    }
  }

  HWY_INLINE void Invert(const Rows& from, const double* squares, const UnitRows<Work>& to) const {
    const int64_t length = plan_.length;
    alignas(kCacheLine) Work inverses[kRows];
    DoubtfulRows<kRows> doubtful;
    const int64_t lanes = hwy::RoundUpTo(to.count, kSide);
    hn::Store(hn::Zero(Io::kTag), Io::kTag, inverses + lanes - kSide);
    InvertNorms(plan_, to.count, squares, inverses, to.denominators, doubtful);
    for (int64_t i = 0; i < doubtful.count; ++i) {
      // Such a row is normalised first.
      const int64_t row = doubtful.rows[i];
      const Rows values = from.Part(row, length, 1);
      Normaliser<Work>::Run(plan_, values, {copy_.get(), to.denominators + row, length, 1});
      Work* lane = to.values + (row - row % kSide) * to.pitch + row % kSide;
      for (int64_t at = 0; at < length; ++at) lane[at * kSide] = copy_.get()[at];
      inverses[row] = 1;
    }
    for (int64_t row = 0; row < lanes; row += kSide) {
      hn::Store(hn::Load(Io::kTag, inverses + row), Io::kTag,
                to.values + row * to.pitch + length * kSide);
    }
  }

  const CosinePlan& plan_;
  const Buffer<Work> copy_;
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_STRIPS_H_
