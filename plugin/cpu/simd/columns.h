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
  using Io = typename Pass::Io;
  using Work = typename Pass::Work;
  using Vector = typename Pass::Vector;
  static constexpr int64_t kWidest = 8192 / sizeof(Work);
  static constexpr int64_t kMaxRows = kWidest + kCacheLine;  // the last tile also gets the shift
  static constexpr int64_t kSegmentLength = 512;
  using Sums = BlockSums<kMaxRows, Pass::kMoments>;
  using View = FactorsView<Work, kMaxRows>;
  struct Seam {};  // blocks share no vectors

  explicit Columns(const Call& call)
      : pass_(call),
        outer_(call.problem.outer),
        length_(call.problem.length),
        inner_(call.problem.inner),
        width_(TileWidth(CachesFor(call).second)),
        tiles_(hwy::DivCeil(inner_, width_)),
        shift_(call.dscale == nullptr && inner_ % kLine == 0 ? -pass_.ToLine(0) & (kLine - 1) : 0),
        // What follows one of several tiles may be another thread's output.
        padded_end_(tiles_ == 1 ? length_ - hwy::DivCeil(Io::kCount, inner_) : 0),
        period_(WritesWholeMaps() ? hwy::RoundUpTo(kLine, inner_) : 0),
        ahead_(inner_ * hwy::DivCeil(Pass::kPage, width_)) {}

  const Pass& pass() const { return pass_; }
  // Within the cache, a second tile would only crowd the first out of L2.
  bool overlaps() const { return pass_.is_large; }
  // A line that two spans share cannot be streamed, and on short spans that costs more than is
  // saved.
  bool streams() const {
    const int64_t span = period_ != 0 ? length_ * inner_ : std::min(width_, inner_);
    return pass_.may_stream && (!SplitsLines() || span >= kLongSpan);
  }
  int64_t block_count() const { return outer_ * tiles_; }

  Block BlockAt(int64_t index) const {
    const int64_t tile = index % tiles_;
    const int64_t first = tile == 0 ? 0 : tile * width_ - shift_;
    const int64_t end = tile == tiles_ - 1 ? inner_ : (tile + 1) * width_ - shift_;
    return {index / tiles_ * length_ * inner_ + first, end - first};
  }

  // Sums positions [begin, end) of each row.
  HWY_NOINLINE void Measure(const Block block, int64_t begin, int64_t end, Sums& sums) const {
    Sum(block, begin, end, sums, Nothing(),
        [pass = pass_](auto& chain, int64_t at, auto extent, Vector scale, int64_t /*row*/)
            L2NORM_INLINE_LAMBDA { pass.Accumulate(chain, at, extent, scale); });
  }

  // Writes positions [begin, end) of `block` while it sums those of `next`, if that has any rows.
  HWY_NOINLINE void WriteAndMeasure(Writing writing, const Block block, const View& factors,
                                    const Block next, int64_t begin, int64_t end, Sums& sums,
                                    Seam& /*seam*/, ScaleTotals totals) const {
    const auto write = writing == kCareful    ? &Columns::Write<kCareful>
                       : writing == kStreamed ? &Columns::Write<kStreamedIfAble>
                                              : &Columns::Write<kCached>;
    Progress progress{begin, end, period_};
    if (next.count != 0) {
      int64_t summed = 0;
      int64_t written = 0;
      const auto keep_up = [&](int64_t elements) L2NORM_INLINE_LAMBDA {
        summed += elements;
        if (summed < written + kBurst) return;
        (this->*write)(block, factors, progress, summed - written, totals);
        written = summed;
      };
      // The hardware would find a run's many short streams too late.
      const int64_t ahead = std::max(kRun * inner_, 2 * ahead_);
      Sum(next, begin, end, sums, keep_up,
          [pass = pass_, ahead](auto& chain, int64_t at, auto extent, Vector scale, int64_t /*row*/)
              L2NORM_INLINE_LAMBDA {
                pass.PrefetchInputs(at + ahead);
                pass.Accumulate(chain, at, extent, scale);
              });
    }
    (this->*write)(block, factors, progress, block.count * (end - begin), totals);
  }

  void Close(Seam& /*seam*/) const {}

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
    Sum(block, 0, length_, sums, Nothing(),
        [&, pass = pass_](auto& chain, int64_t at, auto extent, Vector scale, int64_t row)
            L2NORM_INLINE_LAMBDA {
              pass.AccumulateLevelled(chain, at, extent, scale, CarefulFactorsAt(factors, row));
            });
  }

  // Continues a whole map's factors with copies of themselves, for a line that starts at any row.
  HWY_INLINE void Repeat(Work* factors) const {
    for (int64_t i = inner_, row = 0; period_ != 0 && i < period_ + kLine; ++i) {
      factors[i] = factors[row];
      if (++row == inner_) row = 0;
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
  static constexpr int64_t kRun = kRunTerms<Work>;
  static constexpr int64_t kLine = Pass::kLine;
  static constexpr int64_t kNarrowest = 16 * kLine;
  static constexpr int64_t kLongSpan = 32 * kLine;
  // Sums and writes take turns of this many elements. The sums' prefetches bridge the writes.
  static constexpr int64_t kBurst = 64 * Io::kCount;

  // A span is what is contiguous: one position of a tile, or all the positions of a whole map.
  struct Progress {
    int64_t position;  // at which the span starts
    int64_t end;
    int64_t period_end;  // where in a whole map the factors begin again
    int64_t done = 0;    // elements of the span
    int64_t due = 0;     // counted from the span's start
    RunningSum<Work> dscale{};
  };

  // Writes about `count` more elements of the block, in the order of their addresses.
  template <Writing kWriting>
  HWY_NOINLINE void Write(const Block block, const View& view, Progress& progress, int64_t count,
                          ScaleTotals totals) const {
    const Pass pass = pass_;  // stores cannot alias local copies, so they stay in registers
    const View factors = view;
    const int64_t inner = inner_;
    const int64_t end = progress.end;
    constexpr bool kMayJoin = !Pass::kScaled && kWriting != kCareful;
    const int64_t positions = kMayJoin && period_ != 0 ? end - progress.position : 1;
    const int64_t span = block.count * positions;
    const int64_t period = period_;
    const bool sums_dscale = Pass::kHasScaleGradient && totals.sum != nullptr;
    // Grouping lanes by their address would change how dS is summed.
    const bool aligns =
        kWriting == kStreamed || (kWriting == kCached && span >= kLongSpan && !sums_dscale);
    const int64_t ahead = ahead_;
    int64_t position = progress.position;
    int64_t i = progress.done;
    int64_t due = progress.due + count;
    int64_t period_end = progress.period_end;
    RunningSum<Work> dscale = progress.dscale;
    for (; position < end; position += positions, due -= span, i = 0) {
      const int64_t offset = block.offset + position * inner;
      const Vector scale = pass.ScaleAt(position);
      const auto write = [&](int64_t at, auto extent) L2NORM_INLINE_LAMBDA {
        const int64_t row = kMayJoin ? at + (period - period_end) : at;
        const auto result = Apply<kWriting>(pass, offset + at, extent, factors, row, scale);
        Io::Store(result.out, pass.out + offset + at, extent);
        if (kWriting != kStreamed && sums_dscale) dscale.Add(result.terms);
      };
      if (aligns && i == 0) {
        i = std::min(span, pass.ToLine(offset));
        Io::ForEach(0, i, write);
        if constexpr (kWriting == kStreamed) FetchSharedLines(offset + 4 * positions * inner, span);
      }
      for (const int64_t stop = std::min(span, due); i + kLine <= stop;) {
        if constexpr (!kMayJoin && kWriting != kStreamed)
          Prefetch<kL1, true>(pass.out, offset + i + ahead);
        for (int64_t lane = 0; lane < kLine; lane += Io::kCount)
          write(i + lane, StoreOf<kWriting>{});
        i += kLine;
        if constexpr (kMayJoin) period_end = i < period_end ? period_end : period_end + period;
      }
      if (i + kLine <= span) break;
      Io::ForEach(i, span, write);
      if (sums_dscale) {
        totals.Add(position * pass.scale_stride, hn::ReduceSum(kWide, dscale.lanes()));
        dscale = {};
      }
    }
    progress.position = position;
    progress.done = i;
    progress.due = due;
    progress.period_end = period_end;
    if constexpr (Pass::kHasScaleGradient) progress.dscale = dscale;
  }

  // Streamed stores would queue behind the fetch of a span's ragged ends.
  HWY_INLINE void FetchSharedLines(int64_t offset, int64_t span) const {
    if (pass_.ToLine(offset) != 0) Prefetch<kL1, true>(pass_.out, offset);
    if (pass_.ToLine(offset + span) != 0) Prefetch<kL1, true>(pass_.out, offset + span);
  }

  // A tile of all the rows is contiguous, so it can be one span, without ragged ends in between.
  bool WritesWholeMaps() const {
    return !Pass::kScaled && tiles_ == 1 && (SplitsLines() || inner_ < kNarrowest);
  }

  // Whether spans share cache lines at every position. Tiles of a wider map are shifted instead.
  bool SplitsLines() const {
    return inner_ % kLine != 0 || (pass_.ToLine(0) != 0 && inner_ <= kWidest);
  }

  template <class AfterRun, class Accumulate>
  HWY_INLINE void Sum(const Block block, int64_t begin, int64_t end, Sums& sums,
                      const AfterRun& after_run, const Accumulate& accumulate) const {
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
        block.count, begin, end, sums, start, padded_end_, after_run);
  }

  static HWY_INLINE auto CarefulFactorsAt(const View& factors, int64_t row) {
    return [&factors, row](CarefulFactor which, int64_t lane)
               L2NORM_INLINE_LAMBDA { return hn::Load(kWide, factors.Careful(which, row + lane)); };
  }

  // A careful row's neighbours keep the bits that they would have had without it.
  template <Writing kWriting, class Extent>
  static HWY_INLINE auto Apply(const Pass& pass, int64_t at, Extent extent, const View& factors,
                               int64_t row, Vector scale) {
    const Vector inverse = Lanes<Work>::Load(factors.inverse + row, extent);
    const Vector projection =
        Pass::kBackward ? Lanes<Work>::Load(factors.projection + row, extent) : inverse;
    if constexpr (kWriting == kCareful) {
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

  // Equal tiles of whole cache lines, which with their output take half of L2. A tile that cannot
  // stay there is read twice anyway, and then long spans read best. They also split fewest lines.
  int64_t TileWidth(int64_t cache_bytes) const {
    const int64_t fitting = cache_bytes / 4 / Pass::kInputBytes / length_;
    const bool is_wide =
        2 * fitting < kNarrowest || inner_ <= 2 * fitting || (pass_.may_stream && SplitsLines());
    const int64_t widest = is_wide ? kWidest : std::clamp(fitting, kNarrowest, kWidest);
    return hwy::RoundUpTo(hwy::DivCeil(inner_, hwy::DivCeil(inner_, widest)), kLine);
  }

  Pass pass_;
  int64_t outer_;
  int64_t length_;
  int64_t inner_;
  int64_t width_;
  int64_t tiles_;
  int64_t shift_;  // of the borders between tiles, onto the output's cache lines
  int64_t padded_end_;
  int64_t period_;  // of the factors in a whole map, or 0 if spans are single positions
  int64_t ahead_;   // to the same row, a page of the tile further on
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_COLUMNS_H_
