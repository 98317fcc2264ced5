// The CPU loop, compiled once per instruction set. Each block of rows is summed, turned into
// factors and written. It is written while the next one is summed, so that loads and stores are in
// flight together. The order of every sum follows from the shape alone, so threads do not change a
// bit.
#include <utility>

#include "cpu/simd/columns.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/segments.h"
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
        segments_(call.problem.length, Layout::kSegmentLength),
        streams_(layout_.streams()) {}

  void Run() const {
    const int64_t blocks = layout_.block_count();
    if (call_.pool != nullptr && call_.dscale == nullptr && segments_.AreShared(blocks) &&
        WorthwhileTasks(call_) > 1) {
      return RunSharingSegments();
    }
    RunSummingScale(call_, blocks, [&](auto... share) { RunBlocks(share...); });
  }

  static void RunOnThisThread(const Call& call, ScaleTotals totals) {
    const Kernel kernel(call);
    const int64_t blocks = kernel.layout_.block_count();
    kernel.RunBlocks(0, [&](int64_t index) { return index < blocks; }, totals);
  }

 private:
  using Pass = typename Layout::Pass;
  using Work = typename Pass::Work;
  using Sums = typename Layout::Sums;
  using Seam = typename Layout::Seam;
  using BlockFactors = Factors<typename Pass::OfWork, Layout::kMaxRows>;

  template <class IsOurs>
  HWY_NOINLINE void RunBlocks(int64_t first, const IsOurs& is_ours, ScaleTotals totals) const {
    Sums sums;
    BlockFactors factors;
    Seam seam;
    const auto write_and_sum = [&](Block written, Block summed) L2NORM_INLINE_LAMBDA {
      segments_.Sum<Work>(nullptr, summed.count, sums, [&](int64_t begin, int64_t end, Sums& part) {
        if (written.count == 0) return layout_.Measure(summed, begin, end, part);
        layout_.WriteAndMeasure(WritingOf(factors), written, factors.From(0), summed, begin, end,
                                part, seam, totals);
      });
    };
    Block previous{};
    for (int64_t index = first; is_ours(index); ++index) {
      const Block block = layout_.BlockAt(index);
      if (!layout_.overlaps() && index > first) write_and_sum(std::exchange(previous, {}), {});
      write_and_sum(previous, block);
      ComputeFactors(block, sums, factors);
      previous = block;
    }
    write_and_sum(previous, {});
    Finish(seam);
  }

  HWY_NOINLINE void RunSharingSegments() const {
    Sums sums;
    BlockFactors factors;
    for (int64_t index = 0; index < layout_.block_count(); ++index) {
      const Block block = layout_.BlockAt(index);
      segments_.Sum<Work>(call_.pool, block.count, sums,
                          [&](int64_t begin, int64_t end, Sums& part) {
                            layout_.Measure(block, begin, end, part);
                          });
      ComputeFactors(block, sums, factors);
      segments_.ForEach(call_.pool, [&](int64_t begin, int64_t end) {
        Seam seam;
        layout_.WriteAndMeasure(WritingOf(factors), block, factors.From(0), {}, begin, end, sums,
                                seam, {});
        Finish(seam);
      });
    }
  }

  // The formula. Rows with unusual values are summed again here, and get factors of their own kind.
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
    layout_.Repeat(factors.inverse);
    if constexpr (Pass::kBackward) layout_.Repeat(factors.projection);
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

  Writing WritingOf(const BlockFactors& factors) const {
    return factors.has_careful ? kCareful : streams_ ? kStreamed : kCached;
  }

  void Finish(Seam& seam) const {
    layout_.Close(seam);
    if (streams_) hwy::FlushStream();  // other threads see streamed stores only after a fence
  }

  const Call& call_;
  Layout layout_;
  SafeRange<Work> range_;
  Segments segments_;
  bool streams_;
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
