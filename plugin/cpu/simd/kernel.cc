// The CPU loop, compiled once per instruction set: for each block of rows, sum, apply the formula,
// write. The order of every sum follows from the shape alone, so threads do not change a bit.
#include <memory>

#include "cpu/simd/columns.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/single_values.h"
#include "cpu/simd/small_slabs.h"

namespace l2norm::cpu::L2NORM_ISA {
namespace {

template <class Layout>
class Kernel {
 public:
  HWY_NOINLINE explicit Kernel(const Call& call)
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
  using Sums = typename Layout::Sums;
  using BlockFactors = Factors<typename Pass::OfWork, Layout::kMaxRows>;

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
    }
  }

  HWY_NOINLINE void Measure(Block block, int64_t segment, Sums& sums) const {
    const int64_t begin = segment * segment_length_;
    layout_.Measure(block, begin, std::min(length_, begin + segment_length_), sums);
  }

  HWY_NOINLINE void ComputeFactors(Block block, Sums& sums, BlockFactors& factors) const {
    Searched searched[2][2];  // for each tensor and test
    factors.Compute(layout_.pass(), sums, block.count, call_.problem, range_,
                    [&](auto* tensor, int64_t row, WideMask asked, auto test) {
                      constexpr bool kSeeksNan =
                          std::is_same_v<const decltype(test), decltype(kIsNan)>;
                      return layout_.RowsWith(tensor, block, row, asked, test,
                                              searched[tensor == call_.x][kSeeksNan]);
                    });
    if (factors.has_careful) ComputeCarefulFactors(block, sums, factors);
    if constexpr (Layout::kSharesVectors) {
      layout_.Repeat(factors.inverse);
      if constexpr (Pass::kBackward) layout_.Repeat(factors.projection);
    }
  }

  HWY_NOINLINE void ComputeCarefulFactors(Block block, Sums& sums, BlockFactors& factors) const {
    layout_.MeasureCarefully(block, factors.From(0), sums);
    if constexpr (Pass::kWidens) {
      factors.ComputeWidened(sums, block.count, call_.problem);
    } else {
      factors.ComputeLevels(sums, block.count, call_.problem);
      layout_.MeasureLevelled(block, factors.From(0), sums);
      factors.ComputeLevelled(sums, block.count, call_.problem);
    }
  }

  HWY_NOINLINE void Write(Block block, int64_t segment, const BlockFactors& factors,
                          ScaleTotals totals) const {
    const auto write = [&](int64_t first, int64_t end, bool is_careful) {
      const Block rows{layout_.RowOffset(block, first), end - first};
      if (is_careful) return WriteRows<kCareful>(rows, segment, factors, first, totals);
      if constexpr (HWY_ARCH_X86) {
        if (streams_) return WriteRows<kStreamed>(rows, segment, factors, first, totals);
      }
      WriteRows<kCached>(rows, segment, factors, first, totals);
    };
    if (Layout::kSharesVectors || !factors.has_careful) {
      return write(0, block.count, factors.has_careful);
    }
    for (int64_t first = 0, end = 0; first < block.count; first = end) {
      const bool is_careful = factors.inverse[first] < 0;
      while (end < block.count && (factors.inverse[end] < 0) == is_careful) ++end;
      write(first, end, is_careful);
    }
  }

  template <Writing kWriting>
  HWY_NOINLINE void WriteRows(Block rows, int64_t segment, const BlockFactors& factors,
                              int64_t first, ScaleTotals totals) const {
    const int64_t begin = segment * segment_length_;
    const int64_t end = std::min(length_, begin + segment_length_);
    layout_.template Write<kWriting>(rows, begin, end, factors.From(first), totals);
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
  if constexpr (!kScaled) {
    if (HasSingleValues(call.problem)) return RunSingleValues<T, kBackward>(call);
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
