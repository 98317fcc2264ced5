// The CPU loop, compiled once per instruction set: for each block of rows, sum, apply the formula,
// write. The order of every sum follows from the shape alone, so threads do not change a bit.
#include <memory>

#include "cpu/careful_row.h"
#include "cpu/simd/columns.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/single_values.h"
#include "cpu/small_slabs.h"

namespace l2norm::cpu::L2NORM_ISA {
namespace {

template <class Layout>
class Kernel {
 public:
  explicit Kernel(const Call& call)
      : call_(call),
        layout_(call),
        range_(call.problem, Pass::kBackward),
        streams_(layout_.streams()),
        length_(call.problem.length),
        segment_length_(SegmentLength(length_, Layout::kSegmentLength)),
        segments_(hwy::DivCeil(length_, segment_length_)) {}

  void Run() const {
    const int64_t blocks = layout_.block_count();
    if (call_.pool != nullptr && call_.dscale == nullptr && blocks < kFewBlocks &&
        segments_ > blocks && WorthwhileTasks(call_) > 1) {
      return RunSharingBlocks();
    }
    RunSummingScale(call_, blocks, [&](int64_t first, int64_t end, ScaleTotals totals) {
      RunBlocks(first, end, totals);
    });
  }

  static void RunOnThisThread(const Call& call, ScaleTotals totals) {
    const Kernel kernel(call);
    kernel.RunBlocks(0, kernel.layout_.block_count(), totals);
  }

 private:
  using Pass = typename Layout::Pass;
  using Work = typename Pass::Work;
  using Sums = BlockSums<Layout::kMaxRows, Pass::kMoments>;
  using BlockFactors = Factors<Pass, Layout::kMaxRows>;

  HWY_NOINLINE void RunBlocks(int64_t first, int64_t end, ScaleTotals totals) const {
    Sums sums;
    Sums part;
    BlockFactors factors;
    for (int64_t index = first; index < end; ++index) {
      const Block block = layout_.BlockAt(index);
      if (segments_ == 1) {
        Measure(block, 0, sums);
      } else {
        for (int64_t segment = 0; segment < segments_; ++segment) {
          Measure(block, segment, part);
          MergeSegment<Work>(segment, block.count, part, sums);
        }
      }
      ComputeFactors(block, sums, factors);
      // Last segment first: it is the one most likely to be still in the cache.
      for (int64_t segment = segments_; segment-- > 0;) Write(block, segment, factors, totals);
      RedoCarefully(block, factors, totals);
    }
    FinishStreaming();
  }

  HWY_NOINLINE void RunSharingBlocks() const {
    const std::unique_ptr<Sums[]> parts(new Sums[segments_]);
    Sums sums;
    BlockFactors factors;
    for (int64_t index = 0; index < layout_.block_count(); ++index) {
      const Block block = layout_.BlockAt(index);
      RunTasks(call_.pool, segments_,
               [&](int64_t segment) { Measure(block, segment, parts[segment]); });
      for (int64_t segment = 0; segment < segments_; ++segment) {
        MergeSegment<Work>(segment, block.count, parts[segment], sums);
      }
      ComputeFactors(block, sums, factors);
      RunTasks(call_.pool, segments_, [&](int64_t segment) {
        Write(block, segment, factors, {});
        FinishStreaming();
      });
      RedoCarefully(block, factors, {});
    }
  }

  HWY_NOINLINE void Measure(Block block, int64_t segment, Sums& sums) const {
    const int64_t begin = segment * segment_length_;
    layout_.Measure(block, begin, std::min(length_, begin + segment_length_), sums);
  }

  HWY_INLINE Epsilons<Wide> WideEpsilons() const {
    const l2norm_problem& problem = call_.problem;
    return {hn::Set(kWide, problem.sum_epsilon), hn::Set(kWide, problem.min_norm),
            hn::Set(kWide, problem.norm_epsilon)};
  }

  HWY_NOINLINE void ComputeFactors(Block block, Sums& sums, BlockFactors& factors) const {
    Searched searched[2][2];  // for each tensor and test
    factors.Compute(layout_.pass(), sums, block.count, WideEpsilons(), range_,
                    [&](auto* tensor, int64_t row, WideMask asked, auto test) {
                      constexpr bool kSeeksNan =
                          std::is_same_v<const decltype(test), decltype(kIsNan)>;
                      return layout_.RowsWith(tensor, block, row, asked, test,
                                              searched[tensor == call_.x][kSeeksNan]);
                    });
    if constexpr (Pass::kWidens) {
      if (factors.careful.count > 0) ComputeWideFactors(block, sums, factors);
    }
  }

  HWY_NOINLINE void ComputeWideFactors(Block block, Sums& sums, BlockFactors& factors) const {
    layout_.MeasureCarefully(block, factors.careful, sums);
    const int64_t lanes = Layout::kSharesVectors ? Pass::Io::kCount : 1;
    factors.ComputeWide(sums, hwy::RoundUpTo(block.count, lanes), WideEpsilons());
  }

  // Leaves float64's careful rows alone: the output may lie over an input that CarefulRow has yet
  // to read.
  void Write(Block block, int64_t segment, const BlockFactors& factors, ScaleTotals totals) const {
    const auto write = [&](int64_t first, int64_t end, bool is_careful) {
      if (first == end) return;
      const Block rows{layout_.RowOffset(block, first), end - first};
      if (!is_careful) {
        streams_ ? WriteRows<kStreamed>(rows, segment, factors, first, totals)
                 : WriteRows<kCached>(rows, segment, factors, first, totals);
      } else if constexpr (Pass::kWidens) {
        WriteRows<kCareful>(rows, segment, factors, first, totals);
      }
    };
    const auto& [careful, count] = factors.careful;
    if (Pass::kWidens && Layout::kSharesVectors) return write(0, block.count, count > 0);
    int64_t done = 0;
    for (int64_t i = 0; i < count;) {
      const int64_t first = careful[i];
      write(done, first, false);
      for (done = first; i < count && careful[i] == done; ++i) ++done;
      write(first, done, true);
    }
    write(done, block.count, false);
  }

  template <Writing kWriting>
  HWY_NOINLINE void WriteRows(Block rows, int64_t segment, const BlockFactors& factors,
                              int64_t first, ScaleTotals totals) const {
    const int64_t begin = segment * segment_length_;
    const int64_t end = std::min(length_, begin + segment_length_);
    layout_.template Write<kWriting>(rows, begin, end, factors.From(first), totals);
  }

  void RedoCarefully(Block block, const BlockFactors& factors, ScaleTotals totals) const {
    for (int64_t i = 0; !Pass::kWidens && i < factors.careful.count; ++i) {
      CarefulRow(call_, layout_.RowOffset(block, factors.careful.rows[i]), totals);
    }
  }

  // Other threads see streamed stores only after a fence.
  void FinishStreaming() const {
    if (streams_) hwy::FlushStream();
  }

  const Call& call_;
  Layout layout_;
  SafeRange<Work> range_;
  bool streams_;
  int64_t length_;
  int64_t segment_length_;
  int64_t segments_;
};

template <class T, bool kBackward, bool kScaled>
void RunPass(const Call& call) {
  using Chosen = Pass<T, kBackward, kScaled>;
  if constexpr (!kBackward && !kScaled) {
    if (HasSingleValues(call.problem)) return RunSingleValues<T>(call);
  }
  if (HasSmallSlabs(call.problem))
    return RunSmallSlabs(call, Kernel<Columns<Chosen>>::RunOnThisThread);
  call.problem.inner == 1 ? Kernel<Rows<Chosen>>(call).Run() : Kernel<Columns<Chosen>>(call).Run();
}

template <class T, bool kBackward>
void RunDirection(const Call& call) {
  call.scale == nullptr ? RunPass<T, kBackward, false>(call) : RunPass<T, kBackward, true>(call);
}

}  // namespace

void Run(const Call& call) {
  WithElementType(call.problem.type, [&](auto element) {
    using T = decltype(element);
    if (call.dy == nullptr) return RunDirection<T, false>(call);
    if constexpr (kBuildsGradient) RunDirection<T, true>(call);
  });
}

}  // namespace l2norm::cpu::L2NORM_ISA
