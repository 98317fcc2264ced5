// The layout for the last axis: a row is contiguous, and a block is a few rows that stay in L1
// between their sum and their write. Where a block is not written while the next is summed, summing
// prefetches the output and writing prefetches the next input, which keeps memory busy too.
#ifndef L2NORM_CPU_SIMD_ROWS_H_
#define L2NORM_CPU_SIMD_ROWS_H_

#include <utility>

#include "cpu/scale_gradient.h"
#include "cpu/simd/factors.h"
#include "cpu/simd/row_writer.h"

namespace l2norm::cpu::L2NORM_ISA {

template <class PassType>
class Rows {
 public:
  using Pass = PassType;
  using Element = typename Pass::Element;
  static constexpr bool kSharesVectors = false;
  static constexpr int64_t kMaxRows = 128;
  static constexpr int64_t kSegmentLength = int64_t{1} << 15;
  using Sums = BlockSums<kMaxRows, Pass::kMoments>;
  using View = FactorsView<typename Pass::Work, kMaxRows>;
  using Rest = RowRest<Pass>;

  // The output streams once it and the input about fill the cache. A pool's threads may bring
  // caches of their own.
  explicit Rows(const Call& call)
      : pass_(call, CachesFor(call).last / 16 * (call.pool == nullptr ? 7 : 10)),
        rows_(call.problem.outer),
        length_(call.problem.length),
        overlaps_(GainsByOverlap(CachesFor(call).last)),
        streams_(pass_.may_stream && (overlaps_ || (Joins() && IsAligned(0)))),
        block_rows_(BlockRows(CachesFor(call).first)),
        leaves_l1_(length_ >
                   std::max(kLeastBlockElements, CachesFor(call).first / 2 / Pass::kBytes)),
        // Where fetching the output would not help, x is fetched instead, which saves a branch.
        prefetched_(streams_ || leaves_l1_ ? pass_.x : pass_.out),
        ahead_(PrefetchDistance(CachesFor(call).second)) {
    if constexpr (Pass::kScaled) {
      HWY_UNROLL(1)
      for (int64_t i = -Io::kCount; i < Io::kCount; ++i) {
        const int64_t position = std::clamp<int64_t>(i < 0 ? length_ + i : i, 0, length_ - 1);
        wrapped_[Io::kCount + i] = pass_.scale[position * pass_.scale_stride];
      }
      if (pass_.scale_stride == 0) pass_.scale = wrapped_ + Io::kCount;
    }
  }

  const Pass& pass() const { return pass_; }
  bool overlaps() const { return overlaps_; }
  int64_t block_count() const { return hwy::DivCeil(rows_, block_rows_); }
  int64_t RowOffset(const Block& block, int64_t row) const { return block.offset + row * length_; }

  Block BlockAt(int64_t index) const {
    const int64_t first = index * block_rows_;
    return {first * length_, std::min(block_rows_, rows_ - first)};
  }

  // Sums positions [begin, end) of each row.
  HWY_NOINLINE void Measure(const Block block, int64_t begin, int64_t end, Sums& sums) const {
    const auto accumulate = [pass = pass_, block, prefetched = prefetched_](
                                auto& chain, int64_t start, int64_t position,
                                auto extent) L2NORM_INLINE_LAMBDA {
      Io::ReadBackwards(position, extent, [&](int64_t i, auto part) L2NORM_INLINE_LAMBDA {
        const int64_t at = block.offset + start + i;
        if constexpr (kPrefetches<decltype(part)>) Prefetch<kL1>(prefetched, at);
        pass.Accumulate(chain, at, part, pass.ScalesFrom(i, part));
      });
    };
    const int64_t length = length_;  // stores cannot alias local copies, so they stay in registers
    const auto from = [&](int64_t first) L2NORM_INLINE_LAMBDA {
      return
          [&, first](auto& chain, int64_t row, int64_t position, auto extent)
              L2NORM_INLINE_LAMBDA { accumulate(chain, (first + row) * length, position, extent); };
    };
    if (!IsShort()) {
      for (int64_t first = 0; first < block.count; first += kWideLanes) {
        Loops::Store(Loops::InTurn(block.count - first, begin, end, from(first)), sums, first);
      }
    } else if constexpr (Pass::kWidens) {
      Loops::InFours(block.count, length, sums, accumulate);
    } else {
      Loops::InBatches(block.count, sums, [&](int64_t first, int64_t rows) L2NORM_INLINE_LAMBDA {
        return Loops::Abreast(rows, length, from(first));
      });
    }
  }

  // Writes positions [begin, end) of `block` while it sums those of `next`, which has no more rows.
  HWY_INLINE void WriteWhileMeasuring(const Block block, const View& factors, const Block next,
                                      int64_t begin, int64_t end, Sums& sums, Rest& rest) const {
    if (rest.end != block.offset + begin) StartAt(block.offset + begin, factors, rest);
    const Block summed = kInterleaves && !IsShort() ? next : Block{};
    if (pass_.may_stream) {
      if constexpr (Io::kCanStream)
        Overlap<Streamed>(block, factors, summed, begin, end, sums, rest);
    } else if constexpr (!Pass::kBackward) {
      Overlap<Whole>(block, factors, summed, begin, end, sums, rest);
    }
    if (summed.count != next.count) Measure(next, begin, end, sums);
  }

  // Writes the elements that still wait.
  HWY_NOINLINE void Finish(Rest& rest) const {
    const int64_t count = rest.end - rest.at;
    if (count == 0) return;
    const Vector scales = pass_.ScalesFrom(rest.at % length_, count);
    Io::Store(pass_.Apply(rest.at, count, rest.inverse, rest.projection, scales).out,
              pass_.out + rest.at, count);
    rest.at = rest.end;
  }

  HWY_INLINE void MeasureCarefully(const Block block, const View factors, Sums& sums) const {
    const Rows self = *this;
    const auto accumulate = [&](auto& chain, int64_t row, int64_t position, auto extent,
                                auto widen) L2NORM_INLINE_LAMBDA {
      Io::ReadBackwards(position, extent, [&](int64_t i, auto part) L2NORM_INLINE_LAMBDA {
        self.pass_.AccumulateCarefully(chain, self.RowOffset(block, row) + i, part,
                                       self.pass_.ScalesFrom(i, part), widen);
      });
    };
    for (int64_t first = 0; first < block.count; first += kWideLanes) {
      Wide lanes[Pass::kMoments][kWideLanes];
      HWY_UNROLL(1)
      for (int64_t i = 0; i < kWideLanes; ++i) {
        const bool is_careful = first + i < block.count && factors.inverse[first + i] < 0;
        const auto row = WideSummation<Pass::kMoments, Work>::Along(
            first + i, is_careful ? self.length_ : 0, accumulate);
        for (int m = 0; m < Pass::kMoments; ++m) lanes[m][i] = row.of[m];
      }
      for (int m = 0; m < Pass::kMoments; ++m) {
        hn::Store(SumEachVector(lanes[m]), kWide, sums.of[m].sum + first);
      }
    }
  }

  HWY_INLINE void MeasureLevelled(const Block block, const View factors, Sums& sums) const {
    const Rows self = *this;
    for (int64_t first = 0; first < block.count; first += kWideLanes) {
      const auto totals = Loops::InTurn(
          block.count - first, 0, self.length_,
          [&](auto& chain, int64_t row, int64_t position, auto extent) L2NORM_INLINE_LAMBDA {
            const auto factor = [&](CarefulFactor which, int64_t /*lane*/) L2NORM_INLINE_LAMBDA {
              return hn::Set(kWide, *factors.Careful(which, first + row));
            };
            Io::ReadBackwards(position, extent, [&](int64_t i, auto part) L2NORM_INLINE_LAMBDA {
              self.pass_.AccumulateLevelled(chain, self.RowOffset(block, first + row) + i, part,
                                            self.pass_.ScalesFrom(i, part), factor);
            });
          });
      Loops::Store(totals, sums, first);
    }
  }

  template <bool kIsCareful>
  HWY_INLINE void Write(const Block block, int64_t begin, int64_t end, const View factors,
                        ScaleTotals totals) const {
    if constexpr (kCanJoin && !kIsCareful) {
      if (Joins()) {
        const bool streams = streams_ && IsAligned(block.offset);
        return streams ? WriteJoined<typename Io::StreamedIfAble>(block, factors)
                       : WriteJoined<Whole>(block, factors);
      }
    }
    const Rows self = *this;
    const Pass& pass = self.pass_;
    const bool sums_dscale = Pass::kBackward && Pass::kScaled && totals.sum != nullptr;
    RunningSum<Work> dscale;
    const int64_t count = end - begin;
    for (int64_t row = 0; row < block.count; ++row) {
      const int64_t offset = self.RowOffset(block, row) + begin;
      const Vector inverse = hn::Set(Io::kTag, factors.inverse[row]);
      const Vector projection = hn::Set(Io::kTag, Pass::kBackward ? factors.projection[row] : 0);
      Wide careful[Pass::kCarefulFactors];
      for (int which = 0; kIsCareful && which < Pass::kCarefulFactors; ++which) {
        careful[which] = hn::Set(kWide, *factors.Careful(static_cast<CarefulFactor>(which), row));
      }
      const auto write = [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
        if constexpr (kPrefetches<decltype(extent)>) {
          const int64_t next = offset + i + self.ahead_;
          self.leaves_l1_ ? pass.template PrefetchInputs<kL2>(next)
                          : pass.template PrefetchInputs<kL1>(next);
        }
        const int64_t position = begin + i;
        const Vector scales = self.pass_.ScalesFrom(position, extent);
        typename Pass::template Result<Vector> result;
        if constexpr (kIsCareful) {
          result = pass.ApplyCarefully(offset + i, extent, scales,
                                       [&](CarefulFactor which, int64_t /*lane*/)
                                           L2NORM_INLINE_LAMBDA { return careful[which]; });
        } else {
          result = pass.Apply(offset + i, extent, inverse, projection, scales);
        }
        Io::Store(result.out, pass.out + offset + i, extent);
        if (!sums_dscale) return;
        if (pass.scale_stride == 0) return dscale.Add(result.terms);
        AddLanewise(result.terms, totals.sum + position, totals.excess + position);
      };
      Io::ByLines(0, count, write);
    }
    if (sums_dscale && pass.scale_stride == 0) totals.Add(0, hn::ReduceSum(kWide, dscale.lanes()));
  }

  template <class Test>
  HWY_NOINLINE WideMask RowsWith(const Element* tensor, const Block& block, int64_t first,
                                 WideMask asked, Test test, Searched& /*searched*/) const {
    uint8_t bits[8] = {};
    for (uint64_t left = hn::BitsFromMask(kWide, asked); left != 0; left &= left - 1) {
      const auto lane = static_cast<int64_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(left));
      const bool found = HasAny(tensor + RowOffset(block, first + lane), length_, 1, test);
      bits[0] |= static_cast<int>(found) << lane;
    }
    return hn::LoadMaskBits(kWide, bits);
  }

 private:
  using Io = typename Pass::Io;
  using Work = typename Pass::Work;
  using Vector = typename Pass::Vector;
  using Loops =
      Summation<typename Pass::Type, Pass::kMoments,
                sizeof(Element) == 2 && !Pass::kBackward ? kCoarseRunTerms : kRunTerms<Work>,
                Pass::kTight>;
  static constexpr bool kCanJoin = Io::kCount >= 8 && !Pass::kScaled;
  static constexpr int64_t kJoinedLength = Pass::kBackward ? 128 : 256;
  // A 16-bit y is limited by its conversions, and is faster in turns of a whole block.
  static constexpr bool kInterleaves = sizeof(Element) > 2 || Pass::kBackward;
  // In a smaller block, the formula's latency would show.
  static constexpr int64_t kLeastBlockElements = 2 * Pass::kPage;

  // Short rows are summed several at a time, and never along with a write. A ragged end makes the
  // other way dearer.
  bool IsShort() const {
    if (!Pass::kWidens) return length_ <= kRunTerms<Work> * Io::kCount;
    if (Pass::kBackward || !kInterleaves) return length_ <= 256;
    return length_ < std::max<int64_t>(64, (length_ % Io::kCount == 0 ? 8 : 12) * Io::kCount);
  }

  bool Joins() const { return kCanJoin && length_ <= kJoinedLength; }
  bool IsAligned(int64_t at) const { return pass_.ToLine(at) % Io::kCount == 0; }

  bool GainsByOverlap(int64_t cache_bytes) const {
    // Unless they stream, the gradient and short rows are limited by arithmetic. An output that may
    // have left the cache must be prefetched, which only the other way does.
    if (!pass_.may_stream)
      return !Pass::kBackward && !IsShort() && rows_ * length_ * Pass::kBytes <= cache_bytes / 2;
    // Joined rows stream by themselves if they are aligned.
    if (IsShort() && Joins() && IsAligned(0)) return false;
    return length_ * sizeof(Work) >= kCacheLine;
  }

  // A block's tensors take half of L1, or more if the output does not stay there. Short rows take
  // turns by the block, and a long turn leaves memory idle. The 16-bit types do not keep it busy.
  int64_t BlockRows(int64_t cache_bytes) const {
    const int64_t fitting = cache_bytes * (pass_.is_large ? 3 : 2) / 4 / Pass::kBytes;
    const bool takes_turns = streams_ && IsShort() && sizeof(Element) > 2;
    // A row that has segments is alone in its block.
    const int64_t elements =
        takes_turns ? Pass::kPage : std::clamp(fitting, kLeastBlockElements, kSegmentLength);
    const int64_t rows = std::clamp<int64_t>(elements / length_, 1, kMaxRows);
    if (Joins() && !overlaps_) return std::max(Io::kCount, rows - rows % Io::kCount);
    return rows < kWideLanes ? rows : rows - rows % kWideLanes;
  }

  // To the next block, and further where that would leave memory too little time.
  int64_t PrefetchDistance(int64_t cache_bytes) const {
    // Fetching the next row early pays only while both stay in L2.
    if (length_ * Pass::kInputBytes > cache_bytes / 4) return 0;
    return std::max(block_rows_ * length_, streams_ ? kLeastBlockElements : 0);
  }

  // Writes what waits, and what lies between `first` and the next aligned vector.
  HWY_NOINLINE void StartAt(int64_t first, const View& factors, Rest& rest) const {
    Finish(rest);
    rest = {first, first + pass_.ToLine(first) % Io::kCount, hn::Set(Io::kTag, *factors.inverse),
            hn::Set(Io::kTag, Pass::kBackward ? *factors.projection : 0)};
    Finish(rest);
    rest.end = first;  // as if a row had ended there
  }

  // After each run that it sums in `next`, writes as much of `block`.
  template <class Stores>
  HWY_NOINLINE void Overlap(const Block block, const View& factors, const Block next, int64_t begin,
                            int64_t end, Sums& sums, Rest& rest) const {
    const Pass pass = pass_;
    const int64_t length = length_;
    const Element* first_scale = begin == 0 ? wrapped_ + Io::kCount : pass.From(0, begin).scale;
    // A single input from memory needs the longest lead.
    const int64_t lead = streams_ && !Pass::kBackward ? 2 * Pass::kPage : Pass::kPage / 2;
    const int64_t ahead = (next.count != 0 ? block.count * length : ahead_) + lead;
    RowWriter<Pass, Stores> writer{
        pass, factors.inverse, factors.projection, first_scale, begin, end, ahead, rest};
    for (int64_t first = 0; kInterleaves && first < next.count; first += kWideLanes) {
      const auto accumulate = [&](auto& chain, int64_t row, int64_t position,
                                  auto extent) L2NORM_INLINE_LAMBDA {
        Io::ReadBackwards(position, extent, [&](int64_t i, auto part) L2NORM_INLINE_LAMBDA {
          pass.Accumulate(chain, next.offset + (first + row) * length + i, part,
                          pass.ScalesFrom(i, part));
        });
      };
      Loops::Store(Loops::InTurn(next.count - first, begin, end, accumulate, writer), sums, first);
    }
    for (int64_t row = next.count; row < block.count; ++row) {
      writer.StartRow();
      writer.FinishRow();
    }
    rest = writer.rest;
  }

  // As many short rows as a vector has lanes are written as one span, which has no ragged end.
  // Each lane looks up the factors of the row that it is in.
  template <class Stores>
  HWY_INLINE void WriteJoined(const Block block, const View factors) const {
    constexpr int kFraction = 24;
    const Rows self = *this;
    const Pass& pass = self.pass_;
    const hn::RebindToUnsigned<hn::DFromV<Vector>> whole_numbers;
    // 1 / length in fixed point. Its rounding adds up to less than one element over the span.
    const uint32_t step = ((1 << kFraction) - 1) / static_cast<uint32_t>(self.length_) + 1;
    const auto start = hn::Iota(whole_numbers, 0) * hn::Set(whole_numbers, step);
    for (int64_t row = 0; row < block.count; row += Io::kCount) {
      const int64_t offset = self.RowOffset(block, row);
      const Vector inverses = hn::LoadU(Io::kTag, factors.inverse + row);
      const Vector projections =
          Pass::kBackward ? hn::LoadU(Io::kTag, factors.projection + row) : inverses;
      // Two in turn, so that each addition has two vectors' time to finish.
      auto rows = start;
      auto next_rows = start + hn::Set(whole_numbers, step * Io::kCount);
      Io::ByLines(
          0, std::min(Io::kCount, block.count - row) * self.length_,
          [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
            if constexpr (kPrefetches<decltype(extent)>) {
              pass.template PrefetchInputs<kL1>(offset + i + self.ahead_);
            }
            const auto lanes = hn::IndicesFromVec(Io::kTag, hn::ShiftRight<kFraction>(rows));
            if constexpr (std::is_integral_v<decltype(extent)>) {
              rows += hn::Set(whole_numbers, step * extent);
              next_rows += hn::Set(whole_numbers, step * extent);
            } else {
              rows = std::exchange(next_rows, rows + hn::Set(whole_numbers, 2 * step * Io::kCount));
            }
            const auto result =
                pass.Apply(offset + i, extent, hn::TableLookupLanes(inverses, lanes),
                           hn::TableLookupLanes(projections, lanes), Pass::Zero());
            if constexpr (std::is_integral_v<decltype(extent)>) {
              Io::Store(result.out, pass.out + offset + i, extent);
            } else {
              Io::Store(result.out, pass.out + offset + i, Stores{});
            }
          });
    }
  }

  Pass pass_;
  int64_t rows_;
  int64_t length_;
  bool overlaps_;
  bool streams_;
  int64_t block_rows_;
  bool leaves_l1_;  // a single row does, with what is fetched for it
  const Element* prefetched_;
  int64_t ahead_;
  // The scale on both sides of a row's start. A scale of one value is always read from here, so the
  // loops need no second form for it.
  Element wrapped_[2 * Io::kCount];
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_ROWS_H_
