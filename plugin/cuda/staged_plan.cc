#include "cuda/staged_plan.h"

#include <algorithm>

#include "core/problem.h"
#include "cuda/plan.h"

namespace l2norm::cuda {
namespace {

// Several such blocks fit on a multiprocessor, so that some load while others sum. With less for
// each thread, finding its place and solving the formula would be much of its work.
constexpr int64_t kThreads = 128;
constexpr int64_t kBytesPerThread = 256;
constexpr int64_t kSectorBytes = 32;
constexpr int64_t kMaxClusterBlocks = 8;

int64_t RoundUp(int64_t value, int64_t multiple) { return CeilDiv(value, multiple) * multiple; }

bool SuitsRegisters(const l2norm_problem& problem) {
  const auto size = static_cast<int64_t>(ElementSize(problem.type));
  const int64_t adjacent = problem.inner == 1 ? problem.length : problem.inner;
  if (adjacent * size % kPackBytes == 0) return true;
  // Single elements keep up with memory if they have 32 bits or more, and warps find them together.
  return size >= 4 && adjacent >= int64_t{2} * kWarp && ChoosePlan(problem).chunks == 1;
}

// With strips of at least `strip_bytes`, where a tile is not made of whole maps.
StagedPlan Cut(const l2norm_problem& problem, const Needs& needs, int64_t max_blocks,
               int64_t strip_bytes) {
  const int64_t length = problem.length;
  const int64_t inner = problem.inner;
  const auto size = static_cast<int64_t>(ElementSize(problem.type));
  const int64_t pack = kPackBytes / size;
  const int64_t per_thread = kBytesPerThread / (size * needs.inputs);
  const int64_t per_block = per_thread * kThreads;

  int64_t width = std::max(strip_bytes / size, per_block / length);
  if (width > kThreads) width -= width % kThreads;  // Whole rounds.
  const bool whole_maps = inner <= std::min(kThreads, width * 3 / 2);
  const int64_t strips = whole_maps ? 1 : std::max<int64_t>(2, CeilDiv(inner, width));
  width = whole_maps ? inner : RoundUp(CeilDiv(inner, strips), kSectorBytes / size);
  const int64_t height = CeilDiv(length, std::min(CeilDiv(length * width, per_block), max_blocks));

  const int64_t threads =
      std::min<int64_t>(CeilDiv(height * width, per_block) * kThreads, kMaxThreads);
  const int64_t columns = std::min(width, threads);
  const int64_t members =
      std::min(whole_maps ? CeilDiv(height, per_thread) : height, threads / columns);
  const bool several_maps = whole_maps && height == length;
  const int64_t maps = several_maps ? threads / (members * columns) : 1;
  const int64_t rounds =
      several_maps && members == 1 ? std::max<int64_t>(1, per_thread / height) : 1;
  // The least that leaves a pack between stretches, and equals inner modulo a pack.
  const int64_t pitch = whole_maps ? inner : width + pack - 1 + (inner - width + 1) % pack;
  const int64_t buffer_size = RoundUp(maps * rounds * height * pitch + pack, pack);

  StagedPlan plan{};
  plan.inner = inner;
  plan.strips = CeilDiv(inner, width);
  plan.tile_rows = static_cast<int>(maps * rounds * width);
  plan.blocks = static_cast<int>(CeilDiv(length, height));
  plan.height = static_cast<int>(height);
  plan.threads = static_cast<int>(RoundUp(maps * members * columns, kWarp));
  plan.teams = static_cast<int>(maps * columns);
  plan.columns = static_cast<int>(columns);
  plan.members = static_cast<int>(members);
  plan.pitch = static_cast<int>(pitch);
  plan.round_step = static_cast<int>(whole_maps ? maps * height * pitch : columns);
  plan.buffer_size = static_cast<int>(buffer_size);
  plan.shared_bytes = buffer_size * size * needs.inputs + plan.threads * needs.moments_bytes;
  return plan;
}

}  // namespace

std::optional<StagedPlan> ChooseStagedPlan(const l2norm_problem& problem, const Needs& needs,
                                           const Chip& chip) {
  if (SuitsRegisters(problem)) return std::nullopt;
  const int64_t max_blocks = std::min<int64_t>(chip.cluster_blocks, kMaxClusterBlocks);
  for (const int64_t strip_bytes : {4 * kSectorBytes, 2 * kSectorBytes}) {
    const StagedPlan plan = Cut(problem, needs, max_blocks, strip_bytes);
    // With room for only one block, a multiprocessor would not load while it sums.
    if (plan.shared_bytes <= static_cast<size_t>(chip.shared_bytes) / 2) return plan;
  }
  return std::nullopt;
}

}  // namespace l2norm::cuda
