// The layout for the last axis: a row is contiguous, and a block is a few rows that fit in L1.
#ifndef L2NORM_CPU_SIMD_ROWS_H_
#define L2NORM_CPU_SIMD_ROWS_H_

#include "cpu/scale_gradient.h"
#include "cpu/simd/factors.h"

namespace l2norm::cpu::L2NORM_ISA {

template <class PassType>
class Rows {
 public:
  using Pass = PassType;
  static constexpr int64_t kMaxRows = 64;
  static constexpr int64_t kSegmentLength = int64_t{1} << 15;

  explicit Rows(const Call& call)
      : pass_(call),
        rows_(call.problem.outer),
        length_(call.problem.length),
        block_rows_(BlockRows(length_)),
        ahead_(length_ * Pass::kInputBytes <= kCachedRowBytes ? block_rows_ * length_ : 0) {}

  const Pass& pass() const { return pass_; }
  int64_t block_count() const { return hwy::DivCeil(rows_, block_rows_); }
  int64_t RowOffset(const Block& block, int64_t row) const { return block.offset + row * length_; }

  Block BlockAt(int64_t index) const {
    const int64_t first = index * block_rows_;
    return {first * length_, std::min(block_rows_, rows_ - first)};
  }

  // Sums positions [begin, end) of each row.
  HWY_INLINE void Measure(const Block& block, int64_t begin, int64_t end,
                          Moments<BlockSum<kMaxRows>>& sums) const {
    const Pass pass = pass_;
    for (int64_t first = 0; first < block.count; first += kWideLanes) {
      Wide squares[kWideLanes];
      Wide dots[kWideLanes];
      const int64_t present = std::min(kWideLanes, block.count - first);
      for (int64_t row = 0; row < kWideLanes; ++row) {
        Moments<Wide> moments{hn::Zero(kWide), hn::Zero(kWide)};
        if (row < present) moments = MeasureRow(pass, RowOffset(block, first + row), begin, end);
        squares[row] = moments.squares;
        if constexpr (Pass::kBackward) dots[row] = moments.dot;
      }
      hn::Store(SumEachVector(squares), kWide, sums.squares.sum + first);
      if constexpr (Pass::kBackward) hn::Store(SumEachVector(dots), kWide, sums.dot.sum + first);
    }
  }

  HWY_INLINE void Write(const Block& block, int64_t begin, int64_t end,
                        const Factors<Pass, kMaxRows>& factors, ScaleTotals totals) const {
    const Pass pass = pass_;
    const int64_t ahead = ahead_;
    const int64_t length = length_;
    const bool sums_dscale = Pass::kBackward && Pass::kScaled && totals.sum != nullptr;
    const Vector uniform = pass.ScaleAt(0);
    RunningSum<Work> dscale;
    int64_t offset = block.offset + begin;
    for (int64_t row = 0; row < block.count; ++row, offset += length) {
      const Vector inverse = hn::Set(Io::kTag, factors.inverse[row]);
      const Vector projection = hn::Set(Io::kTag, Pass::kBackward ? factors.projection[row] : 0);
      pass.WriteSpan(offset, end - begin, ahead, [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
        const int64_t position = begin + i;
        const Vector terms = pass.Write(offset + i, extent, inverse, projection,
                                        Scales(pass, position, extent, uniform));
        if (!sums_dscale) return;
        if (pass.scale_stride == 0) return dscale.Add(terms);
        AddLanewise(terms, totals.sum + position, totals.excess + position);
      });
    }
    if (sums_dscale && pass.scale_stride == 0) totals.Add(0, hn::ReduceSum(kWide, dscale.lanes()));
  }

  HWY_NOINLINE WideMask ZeroRows(const typename Pass::Element* tensor, const Block& block,
                                 int64_t first) const {
    uint8_t bits[8] = {};
    for (int64_t row = first; row < std::min(first + kWideLanes, block.count); ++row) {
      const auto* values = tensor + RowOffset(block, row);
      bool zero = true;
      for (int64_t i = 0; zero && i < length_; i += Io::kCount) {
        zero = hn::AllTrue(Io::kTag,
                           Io::Load(values + i, std::min(Io::kCount, length_ - i)) == Pass::Zero());
      }
      bits[0] |= static_cast<int>(zero) << (row - first);
    }
    return hn::LoadMaskBits(kWide, bits);
  }

 private:
  using Io = typename Pass::Io;
  using Work = typename Pass::Work;
  using Vector = typename Pass::Vector;
  static constexpr int64_t kRun = kRunTerms<Work> * Io::kCount;
  static constexpr int64_t kBlockBytes = 8192;
  // Fetching the next row early pays only while both stay in L2.
  static constexpr int64_t kCachedRowBytes = int64_t{256} << 10;

  static int64_t BlockRows(int64_t length) {
    const int64_t rows = std::clamp<int64_t>(kBlockBytes / Pass::kInputBytes / length, 1, kMaxRows);
    return rows < kWideLanes ? rows : rows - rows % kWideLanes;
  }

  template <class Extent>
  static HWY_INLINE Vector Scales(const Pass& pass, int64_t position, Extent extent,
                                  Vector uniform) {
    if (!Pass::kScaled || pass.scale_stride == 0) return uniform;
    return Io::Load(pass.scale + position, extent);
  }

  static HWY_INLINE Moments<Vector> MeasureRun(const Pass& pass, int64_t offset, int64_t begin,
                                               int64_t count) {
    Moments<Vector> even{Pass::Zero(), Pass::Zero()};
    Moments<Vector> odd = even;
    const Vector uniform = pass.ScaleAt(0);
    const auto add = [&](Moments<Vector>& chain, int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
      pass.Accumulate(chain, offset + begin + i, extent, Scales(pass, begin + i, extent, uniform));
    };
    int64_t i = 0;
    for (; i + 2 * Io::kCount <= count; i += 2 * Io::kCount) {
      add(even, i, Whole{});
      add(odd, i + Io::kCount, Whole{});
    }
    if (i + Io::kCount <= count) {
      add(even, i, Whole{});
      i += Io::kCount;
    }
    if (i < count) add(odd, i, count - i);
    return Pass::Join(even, odd);
  }

  static HWY_INLINE Moments<Wide> MeasureRow(const Pass& pass, int64_t offset, int64_t begin,
                                             int64_t end) {
    // The ragged run is the last. Starting the sums with it spares short rows the loop.
    const int64_t whole_end = end - ((end - begin - 1) % kRun + 1);
    const Moments<Vector> last = MeasureRun(pass, offset, whole_end, end - whole_end);
    RunningSum<Work> squares(last.squares);
    RunningSum<Work> dot(last.dot);
    for (; begin < whole_end; begin += kRun) {
      const Moments<Vector> run = MeasureRun(pass, offset, begin, kRun);
      squares.Add(run.squares);
      dot.Add(run.dot);
    }
    return {squares.lanes(), dot.lanes()};
  }

  Pass pass_;
  int64_t rows_;
  int64_t length_;
  int64_t block_rows_;
  int64_t ahead_;
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_ROWS_H_
