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
  static constexpr bool kSharesVectors = false;
  static constexpr int64_t kMaxRows = 128;
  static constexpr int64_t kSegmentLength = int64_t{1} << 15;

  explicit Rows(const Call& call)
      : pass_(call, kStreamedBytes),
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
                          BlockSums<kMaxRows, Pass::kMoments>& sums) const {
    const Rows self = *this;  // stores cannot alias a local copy, so it stays in registers
    const Vector uniform = pass_.ScaleAt(0);
    const auto accumulate = [&](int64_t first, int64_t length) L2NORM_INLINE_LAMBDA {
      return [&, length, offset = block.offset + first * length](
                 auto& chain, int64_t row, int64_t position, auto extent) L2NORM_INLINE_LAMBDA {
        const int64_t at = offset + row * length + position;
        if constexpr (kPrefetches<decltype(extent)>) Prefetch<kL1>(self.prefetched_, at);
        self.pass_.Accumulate(chain, at, extent, self.Scales(position, extent, uniform));
      };
    };
    if (length_ > kShortLength) {
      return Loops::InBatches(
          block.count, sums, [&](int64_t first, int64_t rows) L2NORM_INLINE_LAMBDA {
            return Loops::InTurn(rows, begin, end, accumulate(first, self.length_));
          });
    }
    WithCommonLengths<kUnrolls>(length_, [&](int64_t length) L2NORM_INLINE_LAMBDA {
      Loops::InBatches(block.count, sums, [&](int64_t first, int64_t rows) L2NORM_INLINE_LAMBDA {
        return Loops::Abreast(rows, length, accumulate(first, length));
      });
    });
  }

  HWY_INLINE void MeasureCarefully(const Block& block, const DoubtfulRows<kMaxRows>& careful,
                                   BlockSums<kMaxRows, Pass::kMoments>& sums) const {
    const Rows self = *this;
    const Vector uniform = pass_.ScaleAt(0);
    for (int64_t i = 0; i < careful.count; ++i) {
      WideSummation<Pass::kMoments>::Along(
          careful.rows[i], self.length_, sums,
          [&](auto& chain, int64_t row, int64_t position, auto extent, auto widen)
              L2NORM_INLINE_LAMBDA {
                self.pass_.Accumulate(chain, self.RowOffset(block, row) + position, extent,
                                      self.Scales(position, extent, uniform), widen);
              });
    }
  }

  template <Writing kWriting>
  HWY_INLINE void Write(const Block& block, int64_t begin, int64_t end,
                        const FactorsView<typename Pass::Work> factors, ScaleTotals totals) const {
    const Rows self = *this;
    const Pass& pass = self.pass_;
    const bool sums_dscale = Pass::kBackward && Pass::kScaled && totals.sum != nullptr;
    const Vector uniform = pass.ScaleAt(0);
    RunningSum<Work> dscale;
    WithCommonLengths<(kUnrolls && kWriting != kCareful)>(
        end - begin, [&](int64_t count) L2NORM_INLINE_LAMBDA {
          for (int64_t row = 0; row < block.count; ++row) {
            const int64_t offset = self.RowOffset(block, row) + begin;
            const Vector inverse = hn::Set(Io::kTag, factors.inverse[row]);
            const Vector projection =
                hn::Set(Io::kTag, Pass::kBackward ? factors.projection[row] : 0);
            constexpr bool kIsCareful = kWriting == kCareful;
            const double wide[] = {
                kIsCareful ? factors.wide_inverse[row] : 0,
                kIsCareful && Pass::kBackward ? factors.wide_projection[row] : 0};
            const auto write = [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
              if constexpr (kPrefetches<decltype(extent)>) {
                const int64_t next = offset + i + self.next_block_;
                count > kBlockElements ? pass.template PrefetchInputs<kL2>(next)
                                       : pass.template PrefetchInputs<kL1>(next);
              }
              const int64_t position = begin + i;
              const Vector scales = self.Scales(position, extent, uniform);
              typename Pass::template Result<Vector> result;
              if constexpr (kIsCareful) {
                const Wide inverses = hn::Set(kWide, wide[0]);
                const Wide projections = hn::Set(kWide, wide[1]);
                result = pass.ApplyCarefully(offset + i, extent, {inverses, inverses},
                                             {projections, projections}, scales);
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
        });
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
                sizeof(Element) == 2 && !Pass::kBackward ? kCoarseRunTerms : kRunTerms<Work>>;
  static constexpr bool kUnrolls = Io::kCount >= 8 && !Pass::kScaled;
  // An output this large would leave the cache before it is read.
  static constexpr int64_t kStreamedBytes = int64_t{20} << 20;
  static constexpr int64_t kShortLength = kRunTerms<Work> * Io::kCount;
  static constexpr int64_t kBlockElements = 16384 / Pass::kInputBytes;
  // Fetching the next row early pays only while both stay in L2.
  static constexpr int64_t kCachedLength = (int64_t{256} << 10) / Pass::kInputBytes;

  static int64_t BlockRows(int64_t length) {
    const int64_t rows = std::clamp<int64_t>(kBlockElements / length, 1, kMaxRows);
    return rows < kWideLanes ? rows : rows - rows % kWideLanes;
  }

  template <class Extent>
  HWY_INLINE Vector Scales(int64_t position, Extent extent, Vector uniform) const {
    if (!Pass::kScaled || pass_.scale_stride == 0) return uniform;
    return Io::Load(pass_.scale + position, extent);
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
