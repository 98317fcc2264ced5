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
  static constexpr bool kSharesVectors = true;
  static constexpr int64_t kMaxRows = 1024;
  static constexpr int64_t kSegmentLength = 512;

  explicit Columns(const Call& call)
      : pass_(call, kStreamedBytes),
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

  HWY_INLINE void MeasureCarefully(const Block block, const DoubtfulRows<kMaxRows>& /*careful*/,
                                   BlockSums<kMaxRows, Pass::kMoments>& sums) const {
    const Pass pass = pass_;
    const int64_t inner = inner_;
    WideSummation<Pass::kMoments>::Across(
        block.count, length_, sums,
        [&](auto& chain, int64_t row, int64_t position, auto extent, auto widen)
            L2NORM_INLINE_LAMBDA {
              pass.Accumulate(chain, block.offset + position * inner + row, extent,
                              pass.ScaleAt(position), widen);
            });
  }

  template <Writing kWriting>
  HWY_INLINE void Write(const Block& block, int64_t begin, int64_t end,
                        const FactorsView<typename Pass::Work> factors, ScaleTotals totals) const {
    constexpr bool kStreams = kWriting == kStreamed;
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
            if constexpr (kPrefetches<decltype(extent)>) {
              next_tile != 0 ? pass.template PrefetchInputs<kL2>(offset + row + next_tile)
                             : pass.template PrefetchInputs<kL1>(offset + row + near);
              // Fetched for writing, since another thread's prefetch may have taken the line.
              if constexpr (!kStreams) Prefetch<kL1, true>(pass.out, offset + row + near);
            }
            const auto result = Apply<kWriting>(pass, offset + row, extent, factors, row, scale);
            Io::Store(result.out, pass.out + offset + row, extent);
            if (sums_dscale) dscale.Add(result.terms);
          });
      if (sums_dscale) {
        totals.Add(position * pass.scale_stride, hn::ReduceSum(kWide, dscale.lanes()));
      }
    }
  }

  template <class Test>
  HWY_NOINLINE WideMask RowsWith(const Element* tensor, const Block& block, int64_t first,
                                 WideMask asked, Test test, Searched& searched) const {
    // A walk down the rows is slow, so one walk serves a whole group.
    constexpr int64_t kGroup = 64;
    const int64_t shift = first % kGroup;
    const int64_t group = first - shift;
    const uint64_t wanted = hn::BitsFromMask(kWide, asked) << shift;
    uint64_t found = searched.found;
    if (searched.first != group) {
      found = 0;
      const int64_t count = std::min(kGroup, block.count - group);
      const Element* values = tensor + block.offset + group;
      int64_t i = 0;
      for (; i < length_ && (found & wanted) != wanted; ++i) {
        Io::ForEach(0, count, [&](int64_t row, auto extent) L2NORM_INLINE_LAMBDA {
          const auto passed = test(Io::Load(values + i * inner_ + row, extent));
          found |= hn::BitsFromMask(Io::kTag, passed) << row;
        });
      }
      if (i == length_) searched = {group, found};
    }
    const uint8_t bits[8] = {static_cast<uint8_t>((found & wanted) >> shift)};
    return hn::LoadMaskBits(kWide, bits);
  }

 private:
  using Io = typename Pass::Io;
  using Work = typename Pass::Work;
  using Vector = typename Pass::Vector;
  static constexpr int64_t kRun = kRunTerms<Work>;
  // Lower than for contiguous rows, because strided output is slow to fetch for writing.
  static constexpr int64_t kStreamedBytes = int64_t{8} << 20;
  static constexpr int64_t kTileBytes = int64_t{256} << 10;
  static constexpr int64_t kNarrowestBytes = 1024;
  static constexpr int64_t kPrefetchedElements = 8192 / sizeof(Element);

  // A careful row's neighbours keep the bits that they would have had without it.
  template <Writing kWriting, class Extent>
  static HWY_INLINE auto Apply(const Pass& pass, int64_t at, Extent extent,
                               const FactorsView<Work>& factors, int64_t row, Vector scale) {
    const Vector inverse = Lanes<Work>::Load(factors.inverse + row, extent);
    const Vector projection =
        Pass::kBackward ? Lanes<Work>::Load(factors.projection + row, extent) : inverse;
    if constexpr (kWriting == kCareful) {
      const auto careful = inverse < Pass::Zero();
      if (!hn::AllFalse(Io::kTag, careful)) {
        const auto load = [&](const double* wide) L2NORM_INLINE_LAMBDA {
          return WidePair{hn::Load(kWide, wide + row), hn::Load(kWide, wide + row + kWideLanes)};
        };
        const WidePair inverses = load(factors.wide_inverse);
        auto result =
            pass.ApplyCarefully(at, extent, inverses,
                                Pass::kBackward ? load(factors.wide_projection) : inverses, scale);
        if (hn::AllTrue(Io::kTag, careful)) return result;
        const auto plain = pass.Apply(at, extent, inverse, projection, scale);
        result.out = hn::IfThenElse(careful, result.out, plain.out);
        result.terms = hn::IfThenElse(careful, result.terms, plain.terms);
        return result;
      }
    }
    return pass.Apply(at, extent, inverse, projection, scale);
  }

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
