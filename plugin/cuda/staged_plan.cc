#include "cuda/staged_plan.h"

#include <algorithm>
#include <limits>

#include "core/problem.h"
#include "cuda/plan.h"

namespace l2norm::cuda {
namespace {

// The choices in this file were the fastest on an H100.
// With less for each thread, finding its place and solving the formula would be much of its work.
constexpr int64_t kBytesPerThread = 256;
// Strips of a narrower map would each touch most of its cache lines.
constexpr int64_t kWidestUncutMap = 128;
constexpr int64_t kSectorBytes = 32;
constexpr int64_t kMaxClusterBlocks = 8;

int64_t RoundUp(int64_t value, int64_t multiple) { return CeilDiv(value, multiple) * multiple; }

bool SuitsRegisters(const l2norm_problem& problem, bool is_gradient) {
  const auto size = static_cast<int64_t>(ElementSize(problem.type));
  const bool is_last_axis = problem.inner == 1;
  const int64_t adjacent = is_last_axis ? problem.length : problem.inner;
  const Plan plan = ChoosePlan(problem);
  const bool is_read_once = plan.chunks == 1;
  if (adjacent * size % kPackBytes != 0) {
    // Single elements keep up with memory if they have 32 bits or more, and warps find them
    // together.
    return size >= 4 && adjacent >= int64_t{2} * kWarp && is_read_once &&
           (is_gradient || is_last_axis || problem.length <= 64);
  }
  // Staging costs the gradient more than a second read from the L2 cache does.
  if (is_gradient) return size < 4 || !is_last_axis || plan.splits == 1;
  // Long rows make narrow tiles, which waste much of a sector that they share with a neighbour.
  return is_read_once &&
         (is_last_axis || problem.length <= 128 || adjacent * size % kSectorBytes == 0);
}

// With strips of at least `strip_bytes`, where a tile is not made of whole maps.
StagedPlan Cut(const l2norm_problem& problem, const Needs& needs, int64_t max_blocks,
               int64_t strip_bytes) {
  const int64_t length = problem.length;
  const int64_t inner = problem.inner;
  const auto size = static_cast<int64_t>(ElementSize(problem.type));
  const int64_t pack = kPackBytes / size;
  const int64_t fewest_threads = 256 / needs.inputs;
  const int64_t per_thread = kBytesPerThread / (size * needs.inputs);
  const int64_t per_block = per_thread * fewest_threads;

  int64_t width = std::max(strip_bytes / size, per_block / length);
  if (width > fewest_threads) width -= width % fewest_threads;  // Whole rounds.
  const bool whole_maps =
      inner <= kWidestUncutMap || inner <= std::min(fewest_threads, width * 3 / 2);
  const int64_t strips = whole_maps ? 1 : std::max<int64_t>(2, CeilDiv(inner, width));
  width = whole_maps ? inner : RoundUp(CeilDiv(inner, strips), kSectorBytes / size);
  const int64_t height = CeilDiv(length, std::min(CeilDiv(length * width, per_block), max_blocks));

  const int64_t threads =
      std::min<int64_t>(CeilDiv(height * width, per_block) * fewest_threads, kMaxThreads);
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
  // That saves a pass, if a warp's elements are adjacent and their offsets fit in an int.
  plan.writes_directly = size * needs.inputs >= 4 &&
                         columns * (whole_maps ? members : 1) >= kWarp &&
                         length * inner <= std::numeric_limits<int>::max();
  plan.pitch = static_cast<int>(pitch);
  plan.round_step = static_cast<int>(whole_maps ? maps * height * pitch : columns);
  plan.buffer_size = static_cast<int>(buffer_size);
  plan.shared_bytes = buffer_size * size * needs.inputs + plan.threads * needs.moments_bytes;
  return plan;
}

}  // namespace

std::optional<StagedPlan> ChooseStagedPlan(const l2norm_problem& problem, const Needs& needs,
                                           const Chip& chip) {
  const bool is_gradient = needs.inputs == 2;
  if (SuitsRegisters(problem, is_gradient)) return std::nullopt;
  // Forward, a wide strip matters most. The gradient's three sums are dear to add across a cluster.
  for (const int64_t blocks : {int64_t{1}, int64_t{2}, kMaxClusterBlocks}) {
    if (!is_gradient && blocks < kMaxClusterBlocks) continue;
    for (const int64_t sectors : {16, 8, 4, 2}) {
      const StagedPlan plan = Cut(problem, needs, std::min<int64_t>(blocks, chip.cluster_blocks),
                                  sectors * kSectorBytes);
      // With room for only one block, a multiprocessor would not load while it sums.
      if (plan.shared_bytes <= static_cast<size_t>(chip.shared_bytes) / 2) return plan;
    }
  }
  return std::nullopt;
}

}  // namespace l2norm::cuda
