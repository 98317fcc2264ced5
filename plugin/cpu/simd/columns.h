// The layout for inner axes (NCHW channels): neighbouring rows lie side by side, so each lane
// holds its own row. A block is a tile of them that stays in L2 between its two passes.
#ifndef L2NORM_CPU_SIMD_COLUMNS_H_
#define L2NORM_CPU_SIMD_COLUMNS_H_

#include <array>

#include "cpu/scale_gradient.h"
#include "cpu/simd/factors.h"

namespace l2norm::cpu::L2NORM_ISA {

template <class PassType>
class Columns {
 public:
  using Pass = PassType;
  using Element = typename Pass::Element;
  static constexpr int64_t kMaxRows = 1024;
  static constexpr int64_t kSegmentLength = 512;

  explicit Columns(const Call& call)
      : pass_(call),
        outer_(call.problem.outer),
        length_(call.problem.length),
        inner_(call.problem.inner),
        width_(TileWidth(length_, inner_)),
        tiles_(hwy::DivCeil(inner_, width_)) {}

  const Pass& pass() const { return pass_; }
  bool streams() const { return pass_.StreamsSpans(width_, inner_); }
  int64_t block_count() const { return outer_ * tiles_; }
  int64_t RowOffset(const Block& block, int64_t row) const { return block.offset + row; }

  Block BlockAt(int64_t index) const {
    const int64_t first = index % tiles_ * width_;
    return {index / tiles_ * length_ * inner_ + first, std::min(width_, inner_ - first)};
  }

  // Sums positions [begin, end) of each row.
  HWY_INLINE void Measure(const Block& block, int64_t begin, int64_t end,
                          BlockSums<kMaxRows, Pass::kMoments>& sums) const {
    const Pass pass = pass_;
    const int64_t inner = inner_;
    const auto start = [&](int64_t first, int64_t terms) L2NORM_INLINE_LAMBDA {
      std::array<Vector, kRun> scales;
      for (int64_t i = 0; i < kRun; ++i)
        scales[i] = i < terms ? pass.ScaleAt(first + i) : Pass::Zero();
      return [&, scales, offset = block.offset + first * inner](auto& chain, int64_t row, int64_t i,
                                                                auto extent) L2NORM_INLINE_LAMBDA {
        pass.template PrefetchInputs<kL1>(offset + (i + kRun) * inner + row);
        pass.Accumulate(chain, offset + i * inner + row, extent, scales[i]);
      };
    };
    Summation<typename Pass::Type, Pass::kMoments, kRun>::Across(block.count, begin, end, sums,
                                                                 start);
  }

  template <bool kStreams>
  HWY_INLINE void Write(const Block& block, int64_t begin, int64_t end,
                        const typename Pass::Work* inverses, const typename Pass::Work* projections,
                        ScaleTotals totals) const {
    const Pass pass = pass_;
    const int64_t inner = inner_;
    const int64_t count = block.count;
    // The stride defeats the hardware's prefetcher.
    const int64_t next_tile = DistanceToNext(block);
    const int64_t near = inner * hwy::DivCeil(kPrefetchedElements, count);
    const bool is_ragged = !pass.HasWholeLines(inner);
    const bool sums_dscale = Pass::kBackward && Pass::kScaled && totals.sum != nullptr;
    int64_t offset = block.offset + begin * inner;
    for (int64_t position = begin; position < end; ++position, offset += inner) {
      const Vector scale = pass.ScaleAt(position);
      RunningSum<Work> dscale;
      if (kStreams && is_ragged) {
        // A ragged span's first and last lines are not streamed, so they are read first.
        Prefetch<kL1, true>(pass.out, offset + near);
        Prefetch<kL1, true>(pass.out, offset + near + count - 1);
      }
      pass.template WriteSpan<kStreams>(
          offset, count, [&](int64_t row, auto extent) L2NORM_INLINE_LAMBDA {
            next_tile != 0 ? pass.template PrefetchInputs<kL2>(offset + row + next_tile)
                           : pass.template PrefetchInputs<kL1>(offset + row + near);
            // Fetched for writing, since another thread's prefetch may have taken the line.
            if constexpr (!kStreams) Prefetch<kL1, true>(pass.out, offset + row + near);
            const Vector inverse = Lanes<Work>::Load(inverses + row, extent);
            const Vector projection =
                Pass::kBackward ? Lanes<Work>::Load(projections + row, extent) : inverse;
            const Vector terms = pass.Write(offset + row, extent, inverse, projection, scale);
            if (sums_dscale) dscale.Add(terms);
          });
      if (sums_dscale) {
        totals.Add(position * pass.scale_stride, hn::ReduceSum(kWide, dscale.lanes()));
      }
    }
  }

  HWY_NOINLINE WideMask ZeroRows(const Element* tensor, const Block& block, int64_t first) const {
    const int64_t present = std::min(kWideLanes, block.count - first);
    const auto* values = tensor + block.offset + first;
    Vector bits = Pass::Zero();
    for (int64_t i = 0; i < length_; ++i)
      bits = hn::Or(bits, Io::Load(values + i * inner_, present));
    uint8_t zero[8] = {};
    hn::StoreMaskBits(Io::kTag, bits == Pass::Zero(), zero);
    return hn::LoadMaskBits(kWide, zero);
  }

 private:
  using Io = typename Pass::Io;
  using Work = typename Pass::Work;
  using Vector = typename Pass::Vector;
  static constexpr int64_t kRun = kRunTerms<Work>;
  static constexpr int64_t kTileBytes = int64_t{256} << 10;
  static constexpr int64_t kNarrowestBytes = 1024;
  static constexpr int64_t kPrefetchedElements = 8192 / sizeof(Element);

  // Equal tiles of whole cache lines.
  static int64_t TileWidth(int64_t length, int64_t inner) {
    constexpr int64_t kSize = sizeof(Element);
    const int64_t fitting = kTileBytes / Pass::kInputBytes / length;
    // A tile that cannot stay in L2 is read twice anyway, and then long spans read best.
    const int64_t widest = 2 * fitting < kNarrowestBytes / kSize
                               ? kMaxRows
                               : std::clamp(fitting, kNarrowestBytes / kSize, kMaxRows);
    return hwy::RoundUpTo(hwy::DivCeil(inner, hwy::DivCeil(inner, widest)), kCacheLine / kSize);
  }

  // 0 if the next tile is likely to be cached already, or would push this one out of L2.
  int64_t DistanceToNext(const Block& block) const {
    if (!pass_.is_large || length_ * block.count * Pass::kInputBytes > 2 * kTileBytes) return 0;
    const bool is_last_tile = (block.offset + block.count) % inner_ == 0;
    return block.count + (is_last_tile ? (length_ - 1) * inner_ : 0);
  }

  Pass pass_;
  int64_t outer_;
  int64_t length_;
  int64_t inner_;
  int64_t width_;
  int64_t tiles_;
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_COLUMNS_H_
