// The CPU loop, compiled once per instruction set: for each block of rows, sum, apply the formula,
// write. The order of every sum follows from the shape alone, so threads do not change a bit.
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
        segments_(call.problem.length, Layout::kSegmentLength) {}

  void Run() const {
    const int64_t blocks = layout_.block_count();
    if (call_.pool != nullptr && call_.dscale == nullptr && segments_.AreShared(blocks) &&
        WorthwhileTasks(call_) > 1) {
      return RunSharingSegments();
    }
    RunSummingScale(call_, blocks, [&](auto&... share) { RunBlocks(share...); });
  }

  static void RunOnThisThread(const Call& call, ScaleTotals totals) {
    const Kernel kernel(call);
    Share everything(kernel.layout_.block_count());
    kernel.RunBlocks(everything, totals);
  }

 private:
  using Pass = typename Layout::Pass;
  using Work = typename Pass::Work;
  using Sums = typename Layout::Sums;
  using Rest = typename Layout::Rest;
  using BlockFactors = Factors<typename Pass::OfWork, Layout::kMaxRows>;

  // Where the layout gains by it, a block is written only while the next one is summed, so that
  // loads and stores are in flight together. One with careful rows is written at once.
  HWY_NOINLINE void RunBlocks(Share& share, ScaleTotals totals) const {
    Sums sums;
    BlockFactors factors;
    Rest rest;
    Block unwritten{};
    for (int64_t index = share.first(); share.Claim(index); ++index) {
      const Block block = layout_.BlockAt(index);
      segments_.Sum<Work>(nullptr, block.count, sums, [&](int64_t begin, int64_t end, Sums& part) {
        if (unwritten.count == 0) return layout_.Measure(block, begin, end, part);
        layout_.WriteWhileMeasuring(unwritten, factors.From(0), block, begin, end, part, rest);
      });
      ComputeFactors(block, sums, factors);
      unwritten = Overlaps(factors) ? block : Block{};
      // Last segment first: it is the one most likely to be still in the cache.
      for (int64_t i = segments_.count(); unwritten.count == 0 && i-- > 0;)
        Write(block, i, factors, sums, rest, totals);
    }
    for (int64_t i = 0; unwritten.count != 0 && i < segments_.count(); ++i) {
      Write(unwritten, i, factors, sums, rest, totals);
    }
    Finish(rest);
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
      RunTasks(call_.pool, segments_.count(), [&](int64_t i) {
        Rest rest;
        Write(block, i, factors, sums, rest, {});
        Finish(rest);
      });
    }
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

  bool Overlaps(const BlockFactors& factors) const {
    return layout_.overlaps() && !factors.has_careful;
  }

  // Writes one segment, with nothing to sum meanwhile.
  HWY_NOINLINE void Write(Block block, int64_t segment, const BlockFactors& factors, Sums& unused,
                          Rest& rest, ScaleTotals totals) const {
    const int64_t begin = segments_.Begin(segment);
    const int64_t end = segments_.End(segment);
    if (Overlaps(factors))
      return layout_.WriteWhileMeasuring(block, factors.From(0), {}, begin, end, unused, rest);
    // Careful rows are written apart from the others, unless they share vectors.
    const bool splits = factors.has_careful && !Layout::kSharesVectors;
    for (int64_t first = 0, last = splits ? 0 : block.count; first < block.count; first = last) {
      const bool is_careful = splits ? factors.inverse[first] < 0 : factors.has_careful;
      while (last < block.count && (factors.inverse[last] < 0) == is_careful) ++last;
      const Block rows{layout_.RowOffset(block, first), last - first};
      is_careful ? WriteRows<true>(rows, begin, end, factors, first, totals)
                 : WriteRows<false>(rows, begin, end, factors, first, totals);
    }
  }

  template <bool kIsCareful>
  HWY_NOINLINE void WriteRows(Block rows, int64_t begin, int64_t end, const BlockFactors& factors,
                              int64_t first, ScaleTotals totals) const {
    layout_.template Write<kIsCareful>(rows, begin, end, factors.From(first), totals);
  }

  void Finish(Rest& rest) const {
    layout_.Finish(rest);
    // Other threads see streamed stores only after a fence.
    if (layout_.pass().may_stream) hwy::FlushStream();
  }

  const Call& call_;
  Layout layout_;
  SafeRange<Work> range_;
  Segments segments_;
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
