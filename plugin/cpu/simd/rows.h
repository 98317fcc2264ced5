// The layout for the last axis: a row is contiguous, and a block is a few rows that stay in L1
// between their sum and their write.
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
  using Io = typename Pass::Io;
  using Work = typename Pass::Work;
  using Vector = typename Pass::Vector;
  static constexpr int64_t kMaxRows = 128;
  static constexpr int64_t kSegmentLength = int64_t{1} << 15;
  using Sums = BlockSums<kMaxRows, Pass::kMoments>;
  using View = FactorsView<Work, kMaxRows>;

  // The output is written in aligned vectors, wherever its rows begin. A vector that lies across
  // the end of a row waits here for the next row's factors.
  struct Seam {
    int64_t end = 0;       // of the elements whose factors have been seen
    int64_t waiting = 0;   // how many of them are not written
    bool is_head = false;  // the vector began before this thread's output, and Open has written it
    Vector inverse = Pass::Zero();
    Vector projection = Pass::Zero();
  };

  explicit Rows(const Call& call)
      : pass_(call),
        rows_(call.problem.outer),
        length_(call.problem.length),
        block_rows_(BlockRows(CachesFor(call).first)) {
    if constexpr (Pass::kScaled) {
      for (int64_t i = 0; i < 2 * Io::kCount; ++i) {
        wrapped_[i] = pass_.scale[(i + (length_ - 1) * Io::kCount) % length_ * pass_.scale_stride];
      }
      std::fill_n(copies_, kRun, *pass_.scale);
      if (pass_.scale_stride == 0) pass_.scale = copies_;
    }
  }

  const Pass& pass() const { return pass_; }
  bool streams() const { return pass_.may_stream; }
  bool overlaps() const { return true; }
  int64_t block_count() const { return hwy::DivCeil(rows_, block_rows_); }

  Block BlockAt(int64_t index) const {
    const int64_t first = index * block_rows_;
    return {first * length_, std::min(block_rows_, rows_ - first)};
  }

  // Sums positions [begin, end) of each row.
  HWY_NOINLINE void Measure(const Block block, int64_t begin, int64_t end, Sums& sums) const {
    Loops::Along(block.count, begin, end, sums, Reading(pass_, block, kAccumulate));
  }

  // Writes positions [begin, end) of `block` while it sums those of `next`, which has no more rows.
  HWY_INLINE void WriteAndMeasure(Writing writing, const Block block, const View& factors,
                                  const Block next, int64_t begin, int64_t end, Sums& sums,
                                  Seam& seam, ScaleTotals totals) const {
    if (writing == kCareful || totals.sum != nullptr) {
      Close(seam);
      WriteAnyRows(block, factors, begin, end, totals);
      return Measure(next, begin, end, sums);
    }
    if (seam.end == 0 || seam.is_head) Open(block, factors, begin, end, seam);
    writing == kStreamed ? Overlap<kStreamedIfAble>(block, factors, next, begin, end, sums, seam)
                         : Overlap<kCached>(block, factors, next, begin, end, sums, seam);
    seam.end = block.offset + (block.count - 1) * length_ + end;
  }

  // Writes the elements that still wait.
  HWY_NOINLINE void Close(Seam& seam) const {
    if (const int64_t count = seam.waiting; count > 0 && !seam.is_head) {
      const Vector scales = SeamScales(pass_, (seam.end - 1) % length_ + 1 - count, count);
      const auto result =
          pass_.Apply(seam.end - count, count, seam.inverse, seam.projection, scales);
      Io::Store(result.out, pass_.out + seam.end - count, count);
    }
    seam = {};
  }

  void Repeat(Work* /*factors*/) const {}

  HWY_INLINE void MeasureCarefully(const Block block, const View factors, Sums& sums) const {
    const auto accumulate = Reading(
        pass_, block, [](const Pass& pass, int64_t /*row*/, auto&&... terms) L2NORM_INLINE_LAMBDA {
          pass.AccumulateCarefully(terms...);
        });
    for (int64_t first = 0; first < block.count; first += kWideLanes) {
      Wide lanes[Pass::kMoments][kWideLanes];
      HWY_UNROLL(1)
      for (int64_t i = 0; i < kWideLanes; ++i) {
        const bool is_careful = first + i < block.count && factors.inverse[first + i] < 0;
        const auto row = WideSummation<Pass::kMoments, Work>::Along(
            first + i, is_careful ? length_ : 0, accumulate);
        for (int m = 0; m < Pass::kMoments; ++m) lanes[m][i] = row.of[m];
      }
      for (int m = 0; m < Pass::kMoments; ++m) {
        hn::Store(SumEachVector(lanes[m]), kWide, sums.of[m].sum + first);
      }
    }
  }

  HWY_INLINE void MeasureLevelled(const Block block, const View factors, Sums& sums) const {
    Loops::Along(block.count, 0, length_, sums,
                 Reading(pass_, block,
                         [&](const Pass& pass, int64_t row, auto&&... terms) L2NORM_INLINE_LAMBDA {
                           pass.AccumulateLevelled(terms..., CarefulFactorsOf(factors, row));
                         }));
  }

  template <class Test>
  HWY_NOINLINE WideMask RowsWith(const Element* tensor, const Block& block, int64_t first,
                                 WideMask asked, Test test, Searched& /*searched*/) const {
    uint8_t bits[8] = {};
    for (uint64_t left = hn::BitsFromMask(kWide, asked); left != 0; left &= left - 1) {
      const auto lane = static_cast<int64_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(left));
      const bool found = HasAny(tensor + block.offset + (first + lane) * length_, length_, 1, test);
      bits[0] |= static_cast<int>(found) << lane;
    }
    return hn::LoadMaskBits(kWide, bits);
  }

 private:
  using Loops = Summation<typename Pass::Type, Pass::kMoments, kRunTerms<Work>, Pass::kTight>;
  static constexpr int64_t kRun = kRunTerms<Work> * Io::kCount;
  static constexpr hn::RebindToSigned<hn::DFromV<Vector>> kIndexTag{};

  // Between a row's sum and its write, two blocks are read and one is written.
  int64_t BlockRows(int64_t cache_bytes) const {
    const int64_t fitting = cache_bytes * 3 / 4 / (Pass::kInputBytes + Pass::kBytes);
    const int64_t elements = std::min(fitting, kSegmentLength);  // a row in segments is alone
    const int64_t rows = std::clamp<int64_t>(elements / length_, 1, kMaxRows);
    return rows < kWideLanes ? rows : rows - rows % kWideLanes;
  }

  // A summing loop's accumulate, which calls add(pass, row, chain, at, extent, scales, ...).
  template <class Add>
  HWY_INLINE auto Reading(const Pass& pass, const Block block, const Add add) const {
    return [=, length = length_](auto& chain, int64_t row, int64_t position, auto extent,
                                 auto... more) L2NORM_INLINE_LAMBDA {
      const int64_t offset = block.offset + row * length;
      Io::ReadBackwards(position, extent, [&](int64_t i, auto part) L2NORM_INLINE_LAMBDA {
        add(pass, row, chain, offset + i, part, Scales(pass, i, part), more...);
      });
    };
  }

  static constexpr auto kAccumulate = [](const Pass& pass, int64_t /*row*/, auto&&... terms)
                                          L2NORM_INLINE_LAMBDA { pass.Accumulate(terms...); };

  // After each run that it sums in `next`, writes the same run of `block`.
  template <Writing kWriting>
  HWY_NOINLINE void Overlap(const Block block, const View& view, const Block next, int64_t begin,
                            int64_t end, Sums& sums, Seam& carried) const {
    const Pass pass = pass_;  // stores cannot alias local copies, so they stay in registers
    const View factors = view;
    const int64_t length = length_;
    Seam seam{0, carried.waiting & (Io::kCount - 1), carried.is_head, carried.inverse,
              carried.projection};
    const auto write = [&](int64_t row, int64_t from, int64_t count) L2NORM_INLINE_LAMBDA {
      WriteRun<kWriting>(pass, block.offset + row * length, from, count, factors, row, seam);
    };
    Loops::Along(next.count, begin, end, sums, Reading(pass, next, kAccumulate),
                 [&](int64_t row, int64_t from, int64_t count) L2NORM_INLINE_LAMBDA {
                   HWY_UNROLL(8)
                   for (int64_t i = 0; i < kRun; i += Pass::kLine) {
                     if (i >= count) break;
                     pass.PrefetchInputs(next.offset + row * length + from + i + Pass::kPage);
                   }
                   write(row, from, count);
                 });
    for (int64_t row = next.count; row < block.count; ++row) {
      for (int64_t from = begin; from < end; from += kRun)
        write(row, from, std::min(kRun, end - from));
    }
    carried.waiting = seam.waiting;
    carried.is_head = seam.is_head;
    carried.inverse = seam.inverse;
    carried.projection = seam.projection;
  }

  // Writes what lies before the block's first aligned vector.
  HWY_NOINLINE void Open(const Block block, const View& factors, int64_t begin, int64_t end,
                         Seam& seam) const {
    const int64_t start = block.offset + begin;
    const int64_t head = pass_.ToLine(start) % Io::kCount;
    for (int64_t row = 0; row < block.count && row * length_ < head; ++row) {
      const int64_t count = std::min(head - row * length_, end - begin);
      seam = {start + row * length_ + count, count, false, hn::Set(Io::kTag, factors.inverse[row]),
              hn::Set(Io::kTag, Pass::kBackward ? factors.projection[row] : 0)};
      Close(seam);
    }
    seam.waiting = -head & (Io::kCount - 1);
    seam.is_head = head != 0;
  }

  // Takes a run of positions of the row at `offset`, and writes the vectors that they complete.
  template <Writing kWriting>
  HWY_INLINE void WriteRun(const Pass& pass, int64_t offset, int64_t from, int64_t count,
                           const View& factors, int64_t row, Seam& seam) const {
    const Vector inverse = hn::Set(Io::kTag, factors.inverse[row]);
    const Vector projection = hn::Set(Io::kTag, Pass::kBackward ? factors.projection[row] : 0);
    const int64_t start = from - seam.waiting;
    const auto write = [&](int64_t i, Vector inverses, Vector projections) L2NORM_INLINE_LAMBDA {
      const int64_t at = offset + start + i;
      const Vector scales =
          i == 0 ? SeamScales(pass, start, Whole{}) : Scales(pass, start, Whole{}, i);
      Io::Store(pass.Apply(at, Whole{}, inverses, projections, scales).out, pass.out + at,
                StoreOf<kWriting>{});
    };
    const auto earlier =
        hn::RebindMask(Io::kTag, hn::Iota(kIndexTag, 0) < hn::Set(kIndexTag, seam.waiting));
    seam.inverse = hn::IfThenElse(earlier, seam.inverse, inverse);
    if constexpr (Pass::kBackward)
      seam.projection = hn::IfThenElse(earlier, seam.projection, projection);
    seam.waiting += count;
    if (HWY_UNLIKELY(count < Io::kCount && seam.waiting < Io::kCount)) return;
    if (HWY_LIKELY(!seam.is_head)) write(0, seam.inverse, seam.projection);
    seam.is_head = false;
    HWY_UNROLL(8)
    for (int64_t i = Io::kCount; i < kRun; i += Io::kCount) {
      // Only the ragged end of a run may or may not complete a vector.
      if (i + Io::kCount > count && (i >= count || i + Io::kCount > seam.waiting)) break;
      write(i, inverse, projection);
    }
    seam.waiting &= Io::kCount - 1;
    seam.inverse = inverse;
    if constexpr (Pass::kBackward) seam.projection = projection;
  }

  // The vectors start where each row does, so that the output's address cannot change dS.
  HWY_NOINLINE void WriteAnyRows(const Block block, const View& view, int64_t begin, int64_t end,
                                 ScaleTotals totals) const {
    const Pass pass = pass_;
    const View factors = view;
    const int64_t length = length_;
    const bool sums_dscale = Pass::kHasScaleGradient && totals.sum != nullptr;
    const int64_t next_block = block.count * std::min(length, 4 * Pass::kPage);
    RunningSum<Work> dscale;
    for (int64_t row = 0; row < block.count; ++row) {
      const int64_t offset = block.offset + row * length;
      const auto write = [&](const auto& apply) L2NORM_INLINE_LAMBDA {
        Io::ForEach(begin, end, [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
          pass.PrefetchInputs(offset + i + next_block);
          Prefetch<kL1, true>(pass.out, offset + i + Pass::kPage);
          const auto result = apply(offset + i, extent, Scales(pass, i, extent));
          Io::Store(result.out, pass.out + offset + i, extent);
          if (!sums_dscale) return;
          if (pass.scale_stride == 0) return dscale.Add(result.terms);
          AddLanewise(result.terms, totals.sum + i, totals.excess + i);
        });
      };
      if (factors.inverse[row] < 0) {
        write(
            [&, careful = CarefulFactorsOf(factors, row)](int64_t at, auto extent, Vector scales)
                L2NORM_INLINE_LAMBDA { return pass.ApplyCarefully(at, extent, scales, careful); });
      } else {
        const Vector inverse = hn::Set(Io::kTag, factors.inverse[row]);
        const Vector projection = hn::Set(Io::kTag, Pass::kBackward ? factors.projection[row] : 0);
        write([&](int64_t at, auto extent, Vector scales) L2NORM_INLINE_LAMBDA {
          return pass.Apply(at, extent, inverse, projection, scales);
        });
      }
    }
    if (sums_dscale && pass.scale_stride == 0) totals.Add(0, hn::ReduceSum(kWide, dscale.lanes()));
  }

  static HWY_INLINE auto CarefulFactorsOf(const View& factors, int64_t row) {
    std::array<Wide, Pass::kCarefulFactors> values;
    for (int which = 0; which < Pass::kCarefulFactors; ++which) {
      values[which] = hn::Set(kWide, *factors.Careful(static_cast<CarefulFactor>(which), row));
    }
    return [values](CarefulFactor which, int64_t /*lane*/)
               L2NORM_INLINE_LAMBDA { return values[which]; };
  }

  template <class Extent>
  static HWY_INLINE Vector Scales(const Pass& pass, int64_t position, Extent extent,
                                  int64_t further = 0) {
    if constexpr (!Pass::kScaled) return Pass::Zero();
    return Io::Load(pass.scale + ((position & -pass.scale_stride) + further), extent);
  }

  // A negative position lies in the row before.
  template <class Extent>
  HWY_INLINE Vector SeamScales(const Pass& pass, int64_t position, Extent extent) const {
    if constexpr (!Pass::kScaled) return Pass::Zero();
    return position < 0 ? Io::Load(wrapped_ + Io::kCount + position, extent)
                        : Scales(pass, position, extent);
  }

  Pass pass_;
  int64_t rows_;
  int64_t length_;
  int64_t block_rows_;
  Element wrapped_[2 * Io::kCount];  // the scale on both sides of a row's start
  // A scale of one value is read from copies, so that the loops need no second form for it.
  Element copies_[kRun];
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_ROWS_H_
