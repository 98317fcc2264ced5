// The layout for inner axes (NCHW channels): neighbouring rows lie side by side, so each lane
// holds its own row. A block is a tile of them that stays in L2 between its two passes.
#ifndef L2NORM_CPU_SIMD_COLUMNS_H_
#define L2NORM_CPU_SIMD_COLUMNS_H_

#include <array>

#include "cpu/scale_gradient.h"
#include "cpu/simd/column_writer.h"
#include "cpu/simd/factors.h"

namespace l2norm::cpu::L2NORM_ISA {

template <class PassType>
class Columns {
 public:
  using Pass = PassType;
  using Element = typename Pass::Element;
  static constexpr bool kSharesVectors = true;
  // The sums and factors lie on the stack, and those of the other passes take more room.
  static constexpr int64_t kMaxRows = Pass::kWidens && !Pass::kBackward ? 2048 : 1024;
  static constexpr int64_t kSegmentLength = 512;
  using Sums = BlockSums<kMaxRows, Pass::kMoments>;
  using View = FactorsView<typename Pass::Work, kMaxRows>;
  using Writer = ColumnWriter<Pass, View>;
  struct Rest {};  // tiles share no vectors

  // An output of a quarter of the cache streams. That is sooner than for contiguous rows, because
  // strided output is slow to fetch for writing.
  explicit Columns(const Call& call)
      : pass_(call, CachesFor(call).last / 4),
        outer_(call.problem.outer),
        length_(call.problem.length),
        inner_(call.problem.inner),
        width_(TileWidth(CachesFor(call).second)),
        tiles_(hwy::DivCeil(inner_, width_)),
        // What follows one of several tiles may be another thread's output.
        padded_end_(tiles_ == 1 ? length_ - hwy::DivCeil(Io::kCount, inner_) : 0),
        period_(!Pass::kScaled && tiles_ == 1 && (pass_.may_stream || SplitsLines())
                    ? hwy::RoundUpTo(Pass::kLine, inner_)
                    : 0),
        waiting_bytes_(CachesFor(call).second * (Pass::kBackward ? 1 : 4) / 2) {}

  const Pass& pass() const { return pass_; }
  // Within the cache, a second tile would only crowd the first out of L2. A line that two spans
  // share cannot be streamed, which on short spans costs more than is saved.
  bool overlaps() const {
    const int64_t span = period_ != 0 ? length_ * inner_ : width_;
    return pass_.may_stream && (!SplitsLines() || span >= kNarrowest);
  }
  int64_t block_count() const { return outer_ * tiles_; }
  int64_t RowOffset(const Block& block, int64_t row) const { return block.offset + row; }

  Block BlockAt(int64_t index) const {
    const int64_t first = index % tiles_ * width_;
    return {index / tiles_ * length_ * inner_ + first, std::min(width_, inner_ - first)};
  }

  // Sums positions [begin, end) of each row. The writer, if there is one, keeps pace.
  L2NORM_ONE_COPY HWY_NOINLINE void Measure(const Block block, int64_t begin, int64_t end,
                                            Sums& sums, Writer* writer = nullptr) const {
    Sum(
        block, begin, end, sums,
        [pass = pass_](auto& chain, int64_t at, auto extent, Vector scale, int64_t /*row*/)
            L2NORM_INLINE_LAMBDA { pass.Accumulate(chain, at, extent, scale); },
        [&](int64_t terms, int64_t row) L2NORM_INLINE_LAMBDA {
          if (Io::kCanStream && HWY_UNLIKELY(writer != nullptr && row % kTurn == 0)) {
            writer->Advance(terms * std::min(kTurn, block.count - row));
          }
        });
  }

  // Writes positions [begin, end) of `block` while it sums those of `next`, if that has any rows.
  HWY_NOINLINE void WriteWhileMeasuring(const Block block, const View& factors, const Block next,
                                        int64_t begin, int64_t end, Sums& sums,
                                        Rest& /*rest*/) const {
    // The gradient reads twice as many streams. Where they are long, it leaves them to the
    // processor's own prefetching and takes no turns. In 16 bits it is limited by arithmetic.
    const bool prefetches = next.count != 0 && (!Pass::kBackward || width_ < Pass::kPage / 2);
    const bool takes_turns = !Pass::kBackward || (prefetches && sizeof(Element) > 2);
    const int64_t lead = takes_turns ? inner_ * std::max(kRun, Pass::kPage / inner_) : 0;
    Writer writer(pass_, block, factors, begin, end, inner_, period_,
                  prefetches ? next.offset - block.offset + lead : 0);
    if (!takes_turns) writer.Finish();
    if (next.count != 0) Measure(next, begin, end, sums, takes_turns ? &writer : nullptr);
    if (takes_turns) writer.Finish();
  }

  void Finish(Rest& /*rest*/) const {}

  HWY_INLINE void MeasureCarefully(const Block block, const View /*factors*/, Sums& sums) const {
    const Pass pass = pass_;
    const int64_t inner = inner_;
    WideSummation<Pass::kMoments, Work>::Across(
        block.count, length_, sums,
        [&](auto& chain, int64_t row, int64_t position, auto extent, auto widen)
            L2NORM_INLINE_LAMBDA {
              pass.AccumulateCarefully(chain, block.offset + position * inner + row, extent,
                                       pass.ScaleAt(position), widen);
            });
  }

  HWY_INLINE void MeasureLevelled(const Block block, const View factors, Sums& sums) const {
    Sum(block, 0, length_, sums,
        [&, pass = pass_](auto& chain, int64_t at, auto extent, Vector scale, int64_t row)
            L2NORM_INLINE_LAMBDA {
              pass.AccumulateLevelled(chain, at, extent, scale, CarefulFactorsAt(factors, row));
            });
  }

  // For a line that starts at any row, continues a block's factors with copies of themselves.
  HWY_INLINE void Repeat(typename Pass::Work* factors) const {
    if (period_ == 0) return;
    for (int64_t i = inner_, row = 0; i < period_ + Pass::kLine; ++i) {
      factors[i] = factors[row];
      if (++row == inner_) row = 0;
    }
  }

  template <bool kIsCareful>
  HWY_INLINE void Write(const Block block, int64_t begin, int64_t end, const View factors,
                        ScaleTotals totals) const {
    if constexpr (!Pass::kScaled && !kIsCareful) {
      if (period_ != 0) return WriteJoined(block, begin, end, factors);
    }
    const Pass pass = pass_;
    const int64_t inner = inner_;
    const int64_t count = block.count;
    // The stride defeats the hardware's prefetcher.
    const int64_t next_tile = DistanceToNext(block);
    const int64_t near = inner * hwy::DivCeil(kPrefetchedElements, count);
    const bool sums_dscale = Pass::kBackward && Pass::kScaled && totals.sum != nullptr;
    int64_t offset = block.offset + begin * inner;
    for (int64_t position = begin; position < end; ++position, offset += inner) {
      const Vector scale = pass.ScaleAt(position);
      RunningSum<Work> dscale;
      Io::ByLines(0, count, [&](int64_t row, auto extent) L2NORM_INLINE_LAMBDA {
        if constexpr (kPrefetches<decltype(extent)>) {
          if (next_tile != 0) pass.template PrefetchInputs<kL2>(offset + row + next_tile);
          // Fetched for writing, since another thread's prefetch may have taken the line.
          Prefetch<kL1, true>(pass.out, offset + row + near);
        }
        const auto result = Apply<kIsCareful>(pass, offset + row, extent, factors, row, scale);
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
  static constexpr int64_t kNarrowest = 16 * Pass::kLine;
  // Sums and writes take turns, each with a run of this many rows.
  static constexpr int64_t kTurn = 4 * kCacheLine / Pass::kInputBytes;
  static constexpr int64_t kPrefetchedElements = 2 * Pass::kPage;

  bool SplitsLines() const { return pass_.ToLine(0) != 0 || inner_ % Pass::kLine != 0; }

  template <class Accumulate, class Writing = NoWriter>
  HWY_INLINE void Sum(const Block block, int64_t begin, int64_t end, Sums& sums,
                      const Accumulate& accumulate, const Writing& write = {}) const {
    const Pass pass = pass_;
    const int64_t inner = inner_;
    const auto start = [&](int64_t first, int64_t terms) L2NORM_INLINE_LAMBDA {
      std::array<Vector, kRun> scales;
      for (int64_t i = 0; i < kRun; ++i)
        scales[i] = i < terms ? pass.ScaleAt(first + i) : Pass::Zero();
      return [&, scales, offset = block.offset + first * inner](auto& chain, int64_t row, int64_t i,
                                                                auto extent) L2NORM_INLINE_LAMBDA {
        accumulate(chain, offset + i * inner + row, extent, scales[i], row);
      };
    };
    Summation<typename Pass::Type, Pass::kMoments, kRun, Pass::kTight>::Across(
        block.count, begin, end, sums, start, padded_end_, write);
  }

  static HWY_INLINE auto CarefulFactorsAt(const View& factors, int64_t row) {
    return [&factors, row](CarefulFactor which, int64_t lane)
               L2NORM_INLINE_LAMBDA { return hn::Load(kWide, factors.Careful(which, row + lane)); };
  }

  // A tile of all the rows is contiguous, so it is written as one span, which has no ragged ends.
  HWY_INLINE void WriteJoined(const Block block, int64_t begin, int64_t end,
                              const View factors) const {
    const Pass pass = pass_;
    const int64_t period = period_;
    const int64_t offset = block.offset + begin * inner_;
    const int64_t next_tile = DistanceToNext(block);
    int64_t period_end = period;
    Io::ByLines(0, (end - begin) * inner_, [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
      if constexpr (kPrefetches<decltype(extent)>) {
        if (next_tile != 0) pass.template PrefetchInputs<kL2>(offset + i + next_tile);
        // Once a cache line is enough, since the factors run on for one past their period.
        period_end = i < period_end ? period_end : period_end + period;
      }
      const int64_t row = i + period - period_end;
      const Vector inverse = hn::LoadU(Io::kTag, factors.inverse + row);
      const Vector projection =
          Pass::kBackward ? hn::LoadU(Io::kTag, factors.projection + row) : inverse;
      const auto result = pass.Apply(offset + i, extent, inverse, projection, Pass::Zero());
      Io::Store(result.out, pass.out + offset + i, extent);
    });
  }

  // A careful row's neighbours keep the bits that they would have had without it.
  template <bool kIsCareful, class Extent>
  static HWY_INLINE auto Apply(const Pass& pass, int64_t at, Extent extent, const View& factors,
                               int64_t row, Vector scale) {
    const Vector inverse = Lanes<Work>::Load(factors.inverse + row, extent);
    const Vector projection =
        Pass::kBackward ? Lanes<Work>::Load(factors.projection + row, extent) : inverse;
    if constexpr (kIsCareful) {
      const auto careful = inverse < Pass::Zero();
      if (!hn::AllFalse(Io::kTag, careful)) {
        auto result = pass.ApplyCarefully(at, extent, scale, CarefulFactorsAt(factors, row));
        if (hn::AllTrue(Io::kTag, careful)) return result;
        const auto plain = pass.Apply(at, extent, inverse, projection, scale);
        result.out = hn::IfThenElse(careful, result.out, plain.out);
        result.terms = hn::IfThenElse(careful, result.terms, plain.terms);
        return result;
      }
    }
    return pass.Apply(at, extent, inverse, projection, scale);
  }

  // Equal tiles of whole cache lines, which with their output take half of L2.
  int64_t TileWidth(int64_t cache_bytes) const {
    const int64_t fitting = cache_bytes / 4 / Pass::kInputBytes / length_;
    // A tile that cannot stay in L2 is read twice anyway, and then long spans read best. They also
    // stream best, and the processor prefetches poorly along parts of a page.
    const bool is_wide = 2 * fitting < kNarrowest || inner_ <= std::max(2 * fitting, Pass::kPage) ||
                         pass_.may_stream;
    // Even wide tiles leave a few for the threads to share.
    const int64_t widest = is_wide ? std::clamp<int64_t>(outer_ * inner_ / 4, 1024, kMaxRows)
                                   : std::clamp(fitting, kNarrowest, kMaxRows);
    return hwy::RoundUpTo(hwy::DivCeil(inner_, hwy::DivCeil(inner_, widest)), Pass::kLine);
  }

  // 0 if the next tile is likely to be cached already, or is too large to wait in the cache.
  int64_t DistanceToNext(const Block& block) const {
    if (!pass_.is_large || length_ * block.count * Pass::kInputBytes > waiting_bytes_) return 0;
    const bool is_last_tile = (block.offset + block.count) % inner_ == 0;
    return block.count + (is_last_tile ? (length_ - 1) * inner_ : 0);
  }

  Pass pass_;
  int64_t outer_;
  int64_t length_;
  int64_t inner_;
  int64_t width_;
  int64_t tiles_;
  int64_t padded_end_;
  int64_t period_;         // of the factors in a map that is written as one span, or else 0
  int64_t waiting_bytes_;  // of the largest tile that is worth prefetching whole
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_COLUMNS_H_
