// The CPU loop, compiled once per instruction set: for each block of rows, sum, apply the formula,
// write. The order of every sum follows from the shape alone, so threads do not change a bit.
#include <memory>

#include "cpu/careful_row.h"
#include "cpu/simd/columns.h"
#include "cpu/simd/rows.h"
#include "cpu/tasks.h"

namespace l2norm::cpu::L2NORM_ISA {
namespace {

template <class Layout>
class Kernel {
 public:
  explicit Kernel(const Call& call)
      : call_(call),
        layout_(call),
        streams_(layout_.streams()),
        length_(call.problem.length),
        segment_length_(SegmentLength(length_, Layout::kSegmentLength)),
        segments_(hwy::DivCeil(length_, segment_length_)) {}

  void Run() const {
    const int64_t blocks = layout_.block_count();
    const int64_t worthwhile = ElementCount(call_.problem) / (kTaskBytes / Pass::kInputBytes);
    if (call_.pool != nullptr && call_.dscale == nullptr && worthwhile > 1 && blocks < kFewBlocks &&
        segments_ > blocks) {
      return RunSharingBlocks();
    }
    const int64_t tasks = std::clamp<int64_t>(
        worthwhile, 1, std::min({kMaxTasks, blocks, ScaleGradient::TaskLimit(call_)}));
    ScaleGradient dscale(call_, tasks);
    RunTasks(call_.pool, tasks, [&](int64_t task) {
      RunBlocks(blocks * task / tasks, blocks * (task + 1) / tasks, dscale.Of(task));
    });
    dscale.Store();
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
          MergeSegment(segment, block.count, part, sums);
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
        MergeSegment(segment, block.count, parts[segment], sums);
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

  HWY_NOINLINE void ComputeFactors(Block block, const Sums& sums, BlockFactors& factors) const {
    const l2norm_problem& problem = call_.problem;
    const Epsilons<Wide> epsilons{hn::Set(kWide, problem.sum_epsilon),
                                  hn::Set(kWide, problem.min_norm),
                                  hn::Set(kWide, problem.norm_epsilon)};
    factors.Compute(layout_.pass(), sums, block.count, epsilons, [&](auto* tensor, int64_t row) {
      return layout_.ZeroRows(tensor, block, row);
    });
  }

  // Leaves the careful rows alone: the output may lie over an input that CarefulRow has yet to
  // read.
  void Write(Block block, int64_t segment, const BlockFactors& factors, ScaleTotals totals) const {
    int64_t first = 0;
    for (int64_t i = 0; i <= factors.careful.count; ++i) {
      const int64_t end = i < factors.careful.count ? factors.careful.rows[i] : block.count;
      if (first < end) {
        WriteRows({layout_.RowOffset(block, first), end - first}, segment, factors.inverse + first,
                  factors.projection + first, totals);
      }
      first = end + 1;
    }
  }

  HWY_NOINLINE void WriteRows(Block rows, int64_t segment, const Work* inverses,
                              const Work* projections, ScaleTotals totals) const {
    const int64_t begin = segment * segment_length_;
    const int64_t end = std::min(length_, begin + segment_length_);
    streams_ ? layout_.template Write<true>(rows, begin, end, inverses, projections, totals)
             : layout_.template Write<false>(rows, begin, end, inverses, projections, totals);
  }

  void RedoCarefully(Block block, const BlockFactors& factors, ScaleTotals totals) const {
    for (int64_t i = 0; i < factors.careful.count; ++i) {
      CarefulRow(call_, layout_.RowOffset(block, factors.careful.rows[i]), totals);
    }
  }

  // Other threads see streamed stores only after a fence.
  void FinishStreaming() const {
    if (streams_) hwy::FlushStream();
  }

  const Call& call_;
  Layout layout_;
  bool streams_;
  int64_t length_;
  int64_t segment_length_;
  int64_t segments_;
};

template <class T, bool kBackward, bool kScaled>
void RunPass(const Call& call) {
  using Chosen = Pass<T, kBackward, kScaled>;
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
    call.dy == nullptr ? RunDirection<T, false>(call) : RunDirection<T, true>(call);
  });
}

}  // namespace l2norm::cpu::L2NORM_ISA
