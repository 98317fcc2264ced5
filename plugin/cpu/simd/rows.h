// The layout for the last axis: a row is contiguous, and a block is a few rows that fit in L1.
// Summing a block prefetches its output, and writing it prefetches the next block's input, so
// memory stays as busy as in a copy.
#ifndef L2NORM_CPU_SIMD_ROWS_H_
#define L2NORM_CPU_SIMD_ROWS_H_

#include <utility>

#include "cpu/scale_gradient.h"
#include "cpu/simd/factors.h"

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

  explicit Rows(const Call& call)
      : pass_(call, kStreamedBytes),
        rows_(call.problem.outer),
        length_(call.problem.length),
        block_rows_(BlockRows(length_)),
        // Where fetching the output would not help, x is fetched instead, which saves a branch.
        prefetched_(streams() || length_ > kBlockElements ? pass_.x : pass_.out),
        next_block_(length_ <= kCachedLength ? block_rows_ * length_ : 0) {
    if (Pass::kScaled && pass_.scale_stride == 0) {
      std::fill_n(copies_, Io::kCount, *pass_.scale);
      scales_ = copies_;
    }
  }

  const Pass& pass() const { return pass_; }
  bool streams() const {
    const int64_t span = length_ * (kCanJoin && length_ <= kJoinedLength ? Io::kCount : 1);
    return pass_.StreamsSpans(span, span);
  }
  int64_t block_count() const { return hwy::DivCeil(rows_, block_rows_); }
  int64_t RowOffset(const Block& block, int64_t row) const { return block.offset + row * length_; }

  Block BlockAt(int64_t index) const {
    const int64_t first = index * block_rows_;
    return {first * length_, std::min(block_rows_, rows_ - first)};
  }

  // Sums positions [begin, end) of each row.
  HWY_INLINE void Measure(const Block block, int64_t begin, int64_t end, Sums& sums) const {
    const Rows self = *this;  // stores cannot alias a local copy, so it stays in registers
    const auto accumulate = [&](auto& chain, int64_t start, int64_t position,
                                auto extent) L2NORM_INLINE_LAMBDA {
      Io::ReadBackwards(position, extent, [&](int64_t i, auto part) L2NORM_INLINE_LAMBDA {
        const int64_t at = block.offset + start + i;
        if constexpr (kPrefetches<decltype(part)>) Prefetch<kL1>(self.prefetched_, at);
        self.pass_.Accumulate(chain, at, part, self.Scales(i, part));
      });
    };
    const auto from = [&](int64_t first) L2NORM_INLINE_LAMBDA {
      return [&, first](auto& chain, int64_t row, int64_t position, auto extent)
                 L2NORM_INLINE_LAMBDA {
                   accumulate(chain, (first + row) * self.length_, position, extent);
                 };
    };
    if (length_ > kShortLength) {
      for (int64_t first = 0; first < block.count; first += kWideLanes) {
        Loops::Store(Loops::InTurn(block.count - first, begin, end, from(first)), sums, first);
      }
    } else if constexpr (Pass::kWidens) {
      Loops::InFours(block.count, length_, sums, accumulate);
    } else {
      Loops::InBatches(block.count, sums, [&](int64_t first, int64_t rows) L2NORM_INLINE_LAMBDA {
        return Loops::Abreast(rows, self.length_, from(first));
      });
    }
  }

  HWY_INLINE void MeasureCarefully(const Block block, const View factors, Sums& sums) const {
    const Rows self = *this;
    const auto accumulate = [&](auto& chain, int64_t row, int64_t position, auto extent,
                                auto widen) L2NORM_INLINE_LAMBDA {
      Io::ReadBackwards(position, extent, [&](int64_t i, auto part) L2NORM_INLINE_LAMBDA {
        self.pass_.AccumulateCarefully(chain, self.RowOffset(block, row) + i, part,
                                       self.Scales(i, part), widen);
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
                                            self.Scales(i, part), factor);
            });
          });
      Loops::Store(totals, sums, first);
    }
  }

  template <Writing kWriting>
  HWY_INLINE void Write(const Block& block, int64_t begin, int64_t end, const View factors,
                        ScaleTotals totals) const {
    if constexpr (kCanJoin && kWriting != kCareful) {
      if (length_ <= kJoinedLength) return WriteJoined<kWriting == kStreamed>(block, factors);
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
      constexpr bool kIsCareful = kWriting == kCareful;
      Wide careful[Pass::kCarefulFactors];
      for (int which = 0; kIsCareful && which < Pass::kCarefulFactors; ++which) {
        careful[which] = hn::Set(kWide, *factors.Careful(static_cast<CarefulFactor>(which), row));
      }
      const auto write = [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
        if constexpr (kPrefetches<decltype(extent)>) {
          const int64_t next = offset + i + self.next_block_;
          count > kBlockElements ? pass.template PrefetchInputs<kL2>(next)
                                 : pass.template PrefetchInputs<kL1>(next);
        }
        const int64_t position = begin + i;
        const Vector scales = self.Scales(position, extent);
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
      pass.template WriteSpan<kWriting == kStreamed>(offset, count, write);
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
  // An output this large would leave the cache before it is read.
  static constexpr int64_t kStreamedBytes = int64_t{20} << 20;
  static constexpr int64_t kShortLength = Pass::kWidens ? 256 : kRunTerms<Work> * Io::kCount;
  static constexpr int64_t kBlockElements = (Pass::kBackward ? 8192 : 12288) / sizeof(Element);
  // A streamed output takes no room in L1, and its input comes from further away.
  static constexpr int64_t kStreamedBlockElements = 32768 / Pass::kInputBytes;
  // Fetching the next row early pays only while both stay in L2.
  static constexpr int64_t kCachedLength = (int64_t{256} << 10) / Pass::kInputBytes;

  int64_t BlockRows(int64_t length) const {
    const int64_t elements = pass_.is_large ? kStreamedBlockElements : kBlockElements;
    const int64_t rows = std::clamp<int64_t>(elements / length, 1, kMaxRows);
    if (kCanJoin && length <= kJoinedLength) return std::max(Io::kCount, rows - rows % Io::kCount);
    return rows < kWideLanes ? rows : rows - rows % kWideLanes;
  }

  // As many short rows as a vector has lanes are written as one span, which has no ragged end.
  // Each lane looks up the factors of the row that it is in.
  template <bool kStreams>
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
      pass.template WriteSpan<kStreams>(
          offset, std::min(Io::kCount, block.count - row) * self.length_,
          [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
            if constexpr (kPrefetches<decltype(extent)>) {
              pass.template PrefetchInputs<kL1>(offset + i + self.next_block_);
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
            Io::Store(result.out, pass.out + offset + i, extent);
          });
    }
  }

  template <class Extent>
  HWY_INLINE Vector Scales(int64_t position, Extent extent) const {
    if constexpr (!Pass::kScaled) return Pass::Zero();
    return Io::Load(scales_ + (position & -pass_.scale_stride), extent);
  }

  Pass pass_;
  int64_t rows_;
  int64_t length_;
  int64_t block_rows_;
  const Element* prefetched_;
  int64_t next_block_;
  // A scale of one value is read from a vector of copies, so the loops need no second form for it.
  const Element* scales_ = pass_.scale;
  Element copies_[Io::kCount];
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_ROWS_H_
