// The layout for the last axis: a row is contiguous, and a block is a few rows that fit in L1.
// Summing a block prefetches its output, and writing it prefetches the next block's input, so
// memory stays as busy as in a copy.
#ifndef L2NORM_CPU_SIMD_ROWS_H_
#define L2NORM_CPU_SIMD_ROWS_H_

#include "cpu/scale_gradient.h"
#include "cpu/simd/factors.h"

namespace l2norm::cpu::L2NORM_ISA {

template <class PassType>
class Rows {
 public:
  using Pass = PassType;
  using Element = typename Pass::Element;
  static constexpr int64_t kMaxRows = 128;
  static constexpr int64_t kSegmentLength = int64_t{1} << 15;

  explicit Rows(const Call& call)
      : pass_(call),
        rows_(call.problem.outer),
        length_(call.problem.length),
        block_rows_(BlockRows(length_)),
        // Where fetching the output would not help, x is fetched instead, which saves a branch.
        prefetched_(streams() || length_ > kBlockElements ? pass_.x : pass_.out),
        next_block_(length_ <= kCachedLength ? block_rows_ * length_ : 0) {}

  const Pass& pass() const { return pass_; }
  bool streams() const { return pass_.StreamsSpans(length_, length_); }
  int64_t block_count() const { return hwy::DivCeil(rows_, block_rows_); }
  int64_t RowOffset(const Block& block, int64_t row) const { return block.offset + row * length_; }

  Block BlockAt(int64_t index) const {
    const int64_t first = index * block_rows_;
    return {first * length_, std::min(block_rows_, rows_ - first)};
  }

  // Sums positions [begin, end) of each row.
  HWY_INLINE void Measure(const Block& block, int64_t begin, int64_t end,
                          Moments<BlockSum<kMaxRows>>& sums) const {
    const Rows self = *this;  // stores cannot alias a local copy, so it stays in registers
    const auto in_batches = [&](const auto& measure) L2NORM_INLINE_LAMBDA {
      const auto batch = [&](int64_t first, int64_t rows) L2NORM_INLINE_LAMBDA {
        const Moments<Wide> moments = measure(self.RowOffset(block, first), rows);
        hn::Store(moments.squares, kWide, sums.squares.sum + first);
        if constexpr (Pass::kBackward) hn::Store(moments.dot, kWide, sums.dot.sum + first);
      };
      int64_t first = 0;
      for (; first + kWideLanes <= block.count; first += kWideLanes) batch(first, kWideLanes);
      if (first < block.count) batch(first, block.count - first);
    };
    if (length_ > kShortLength) {
      return in_batches([&](int64_t offset, int64_t rows) L2NORM_INLINE_LAMBDA {
        return self.MeasureInTurn(offset, rows, begin, end);
      });
    }
    WithCommonLengths(length_, [&](int64_t length) L2NORM_INLINE_LAMBDA {
      in_batches([&](int64_t offset, int64_t rows)
                     L2NORM_INLINE_LAMBDA { return self.MeasureAbreast(offset, rows, length); });
    });
  }

  template <bool kStreams>
  HWY_INLINE void Write(const Block& block, int64_t begin, int64_t end,
                        const typename Pass::Work* inverses, const typename Pass::Work* projections,
                        ScaleTotals totals) const {
    const Rows self = *this;
    const Pass& pass = self.pass_;
    const bool sums_dscale = Pass::kBackward && Pass::kScaled && totals.sum != nullptr;
    const Vector uniform = pass.ScaleAt(0);
    RunningSum<Work> dscale;
    WithCommonLengths(end - begin, [&](int64_t count) L2NORM_INLINE_LAMBDA {
      for (int64_t row = 0; row < block.count; ++row) {
        const int64_t offset = self.RowOffset(block, row) + begin;
        const Vector inverse = hn::Set(Io::kTag, inverses[row]);
        const Vector projection = hn::Set(Io::kTag, Pass::kBackward ? projections[row] : 0);
        const auto write = [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
          const int64_t next = offset + i + self.next_block_;
          count > kBlockElements ? pass.template PrefetchInputs<kL2>(next)
                                 : pass.template PrefetchInputs<kL1>(next);
          const int64_t position = begin + i;
          const Vector terms = pass.Write(offset + i, extent, inverse, projection,
                                          self.Scales(position, extent, uniform));
          if (!sums_dscale) return;
          if (pass.scale_stride == 0) return dscale.Add(terms);
          AddLanewise(terms, totals.sum + position, totals.excess + position);
        };
        pass.template WriteSpan<kStreams>(offset, count, write);
      }
    });
    if (sums_dscale && pass.scale_stride == 0) totals.Add(0, hn::ReduceSum(kWide, dscale.lanes()));
  }

  HWY_NOINLINE WideMask ZeroRows(const Element* tensor, const Block& block, int64_t first) const {
    uint8_t bits[8] = {};
    for (int64_t row = first; row < std::min(first + kWideLanes, block.count); ++row) {
      const Element* values = tensor + RowOffset(block, row);
      bool zero = true;
      for (int64_t i = 0; zero && i < length_; i += Io::kCount) {
        const Vector part = Io::Load(values + i, std::min(Io::kCount, length_ - i));
        zero = hn::AllTrue(Io::kTag, part == Pass::Zero());
      }
      bits[0] |= static_cast<int>(zero) << (row - first);
    }
    return hn::LoadMaskBits(kWide, bits);
  }

 private:
  using Io = typename Pass::Io;
  using Work = typename Pass::Work;
  using Vector = typename Pass::Vector;
  static constexpr int64_t kRun =
      (sizeof(Element) == 2 && !Pass::kBackward ? kCoarseRunTerms : kRunTerms<Work>)*Io::kCount;
  static constexpr int64_t kShortLength = kRunTerms<Work> * Io::kCount;
  static constexpr int64_t kBlockElements = 16384 / Pass::kInputBytes;
  // Fetching the next row early pays only while both stay in L2.
  static constexpr int64_t kCachedLength = (int64_t{256} << 10) / Pass::kInputBytes;

  static int64_t BlockRows(int64_t length) {
    const int64_t rows = std::clamp<int64_t>(kBlockElements / length, 1, kMaxRows);
    return rows < kWideLanes ? rows : rows - rows % kWideLanes;
  }

  // On short rows the loop costs as much as the work, so the usual head sizes are unrolled.
  template <class Visit>
  static HWY_INLINE void WithCommonLengths(int64_t length, const Visit& visit) {
    if constexpr (Io::kCount >= 8 && !Pass::kScaled) {
      if (length == 16) return visit(16);
      if (length == 32) return visit(32);
      if (length == 64) return visit(64);
      if (length == 128) return visit(128);
    }
    visit(length);
  }

  template <class Extent>
  HWY_INLINE Vector Scales(int64_t position, Extent extent, Vector uniform) const {
    if (!Pass::kScaled || pass_.scale_stride == 0) return uniform;
    return Io::Load(pass_.scale + position, extent);
  }

  template <class Extent>
  HWY_INLINE void Accumulate(Moments<Vector>& chain, int64_t offset, int64_t position,
                             Extent extent, Vector uniform) const {
    Prefetch<kL1>(prefetched_, offset + position);
    pass_.Accumulate(chain, offset + position, extent, Scales(position, extent, uniform));
  }

  // Short rows advance together, a vector of each at a time, and so share one loop's overhead.
  HWY_INLINE Moments<Wide> MeasureAbreast(int64_t offset, int64_t rows, int64_t length) const {
    const Vector uniform = pass_.ScaleAt(0);
    Moments<Wide> total{hn::Zero(kWide), hn::Zero(kWide)};
    for (int64_t begin = 0; begin < length; begin += kRun / 2) {
      Moments<Vector> chains[kWideLanes];
      for (auto& chain : chains) chain = {Pass::Zero(), Pass::Zero()};
      const auto advance = [&](int64_t position, auto extent) L2NORM_INLINE_LAMBDA {
        HWY_UNROLL(8)
        for (int64_t row = 0; row < kWideLanes; ++row) {
          const int64_t start = offset + std::min(row, rows - 1) * length;
          Accumulate(chains[row], start, position, extent, uniform);
        }
      };
      Io::ForEach(begin, std::min(length, begin + kRun / 2), advance);
      total.squares += SumEachChain([&](int64_t row) { return chains[row].squares; });
      total.dot += SumEachChain([&](int64_t row) { return chains[row].dot; });
    }
    return total;
  }

  HWY_INLINE Moments<Wide> MeasureInTurn(int64_t offset, int64_t rows, int64_t begin,
                                         int64_t end) const {
    Wide squares[kWideLanes];
    Wide dots[kWideLanes];
    HWY_UNROLL(1)
    for (int64_t row = 0; row < kWideLanes; ++row) {
      Moments<Wide> moments{hn::Zero(kWide), hn::Zero(kWide)};
      if (row < rows) moments = MeasureRow(offset + row * length_, begin, end);
      squares[row] = moments.squares;
      dots[row] = moments.dot;
    }
    return {SumEachVector(squares), SumEachVector(dots)};
  }

  HWY_INLINE Moments<Wide> MeasureRow(int64_t offset, int64_t begin, int64_t end) const {
    RunningSum<Work> squares;
    RunningSum<Work> dot;
    const auto add_run = [&](int64_t count) L2NORM_INLINE_LAMBDA {
      const Moments<Vector> run = MeasureRun(offset, begin, count);
      squares.Add(run.squares);
      dot.Add(run.dot);
    };
    for (; begin + kRun <= end; begin += kRun) add_run(kRun);
    if (begin < end) add_run(end - begin);
    return {squares.lanes(), dot.lanes()};
  }

  HWY_INLINE Moments<Vector> MeasureRun(int64_t offset, int64_t begin, int64_t count) const {
    Moments<Vector> even{Pass::Zero(), Pass::Zero()};
    Moments<Vector> odd = even;
    const Vector uniform = pass_.ScaleAt(0);
    int64_t i = 0;
    for (; i + 2 * Io::kCount <= count; i += 2 * Io::kCount) {
      Accumulate(even, offset, begin + i, Whole{}, uniform);
      Accumulate(odd, offset, begin + i + Io::kCount, Whole{}, uniform);
    }
    if (i + Io::kCount <= count) {
      Accumulate(even, offset, begin + i, Whole{}, uniform);
      i += Io::kCount;
    }
    if (i < count) Accumulate(odd, offset, begin + i, count - i, uniform);
    return Pass::Join(even, odd);
  }

  Pass pass_;
  int64_t rows_;
  int64_t length_;
  int64_t block_rows_;
  const Element* prefetched_;
  int64_t next_block_;
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_ROWS_H_
