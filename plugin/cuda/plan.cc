#include "cuda/plan.h"

#include <algorithm>
#include <iterator>
#include <limits>

#include "core/problem.h"

namespace l2norm::cuda {
namespace {

struct Choice {
  Layout layout;
  int64_t max_packs;  // along one row
  int team;
  int threads;
};

constexpr int64_t kSplit = std::numeric_limits<int64_t>::max();
constexpr int kChunksPerSplit = 4;
constexpr int kMaxSplits = 1024;

// The first row that fits is taken. Up to team * kPacks packs, a row is read once. Past that its
// block reads it twice, the second time from the L2 cache. Longer still, several blocks share it.
// clang-format off
constexpr Choice kLaunchTable[] = {
    {Layout::kContiguous,      2,   1, 128},
    {Layout::kContiguous,      8,   2, 128},
    {Layout::kContiguous,     16,   4, 128},
    {Layout::kContiguous,     32,   8, 128},
    {Layout::kContiguous,     64,  16, 128},
    {Layout::kContiguous,    128,  32, 128},
    {Layout::kContiguous,    256,  64, 128},
    {Layout::kContiguous,    512, 128, 128},
    {Layout::kContiguous,   1024, 256, 256},
    {Layout::kContiguous,   2048, 512, 512},
    {Layout::kContiguous,   8192, 512, 512},
    {Layout::kContiguous, kSplit, 256, 256},

    {Layout::kAcross,          4,   1, 128},
    {Layout::kAcross,          8,   2, 128},
    {Layout::kAcross,         16,   4, 128},
    {Layout::kAcross,         32,   8, 128},
    {Layout::kAcross,         64,  16, 128},
    {Layout::kAcross,        128,  32, 256},
    {Layout::kAcross,        256,  64, 256},
    {Layout::kAcross,        512, 128, 512},
    {Layout::kAcross,       2048, 128, 512},
    {Layout::kAcross,     kSplit,  32, 256},

    {Layout::kStrided,         4,   1, 128},
    {Layout::kStrided,         8,   2, 128},
    {Layout::kStrided,        16,   4, 128},
    {Layout::kStrided,        32,   8, 256},
    {Layout::kStrided,        64,  16, 512},
    {Layout::kStrided,       512,  16, 512},
    {Layout::kStrided,    kSplit,   8, 256},
};
// clang-format on

int Exp2(unsigned exponent) { return static_cast<int>(1U << exponent); }

}  // namespace

Plan ChoosePlan(const l2norm_problem& problem) {
  const auto pack_size = static_cast<int>(kPackBytes / ElementSize(problem.type));
  const Layout layout = problem.inner == 1               ? Layout::kContiguous
                        : problem.inner % pack_size == 0 ? Layout::kAcross
                                                         : Layout::kStrided;
  const int rows_per_team = layout == Layout::kAcross ? pack_size : 1;
  const int64_t packs = CeilDiv(problem.length, pack_size / rows_per_team);
  const Choice* choice = std::find_if(
      std::begin(kLaunchTable), std::end(kLaunchTable),
      [&](const Choice& row) { return row.layout == layout && packs <= row.max_packs; });

  Plan plan{};
  plan.table_row = static_cast<int>(choice - kLaunchTable);
  plan.layout = layout;
  plan.teams_log2 = CeilLog2(choice->threads / choice->team);
  if (packs > int64_t{choice->team} * kPacks) {
    // Long rows with few neighbours in memory: larger teams keep the loads coalesced.
    plan.teams_log2 = std::min(plan.teams_log2, CeilLog2(problem.inner / rows_per_team));
  }
  plan.team_log2 = CeilLog2(choice->threads) - plan.teams_log2;
  const int interleaved = layout == Layout::kContiguous ? 0 : plan.teams_log2;
  plan.lanes_log2 = std::clamp(CeilLog2(kWarp) - interleaved, 0, plan.team_log2);
  const int team = Exp2(plan.team_log2);
  plan.tile_rows = rows_per_team * Exp2(plan.teams_log2);
  plan.chunks = CeilDiv(packs, kPacks * team);
  const int64_t splits = choice->max_packs == kSplit ? CeilDiv(plan.chunks, kChunksPerSplit) : 1;
  plan.splits = static_cast<int>(std::min<int64_t>(splits, kMaxSplits));

  // Rows that cannot be read in whole packs are dealt out element by element, which coalesces.
  const bool whole_packs = layout == Layout::kContiguous && problem.length % pack_size == 0;
  const bool across = layout == Layout::kAcross;
  plan.member_step = whole_packs ? pack_size : 1;
  plan.element_step = across ? 0 : whole_packs ? 1 : team;
  plan.pack_step = pack_size / rows_per_team * team;
  plan.element_stride = across ? 1 : plan.element_step * problem.inner;
  plan.pack_stride = plan.pack_step * problem.inner;
  return plan;
}

bool MaySplit(l2norm_problem largest) {
  // Every layout occurs among the first few values of inner.
  for (largest.inner = std::min<int64_t>(largest.inner, kPackBytes); largest.inner > 0;
       --largest.inner) {
    if (ChoosePlan(largest).splits > 1) return true;
  }
  return false;
}

int LaunchTableSize() { return static_cast<int>(std::size(kLaunchTable)); }

}  // namespace l2norm::cuda
