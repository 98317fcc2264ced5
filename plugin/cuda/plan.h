// How a problem is spread over threads and blocks.
//
// A row belongs to a team of threads, each of which holds kPacks packs of kPackBytes in registers.
// That much of the row is a chunk. A block holds several teams, and their rows are its tile.
#ifndef L2NORM_CUDA_PLAN_H_
#define L2NORM_CUDA_PLAN_H_

#include <cstdint>

#include "core/l2norm_problem.h"

namespace l2norm::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 512;
inline constexpr int kPackBytes = 16;
inline constexpr int kPacks = 4;

enum class Layout : uint8_t {
  kContiguous,  // inner is 1: a pack runs along its row
  kAcross,      // inner is a whole number of packs: a pack holds one element of several rows
  kStrided,     // any other inner: a pack is gathered from along its row
};

// Depends on neither outer nor any address, so a row's bits do not depend on its neighbours.
struct Plan {
  int table_row;
  Layout layout;
  int team_log2;   // threads in a team
  int teams_log2;  // teams in a block
  int lanes_log2;  // threads of one team in one warp
  int tile_rows;
  int splits;  // blocks that share a tile's chunks
  int64_t chunks;

  // Distances along a row. Worked out here, they cost the kernels no registers.
  int member_step;   // from one thread of a team to the next
  int element_step;  // from one element of a pack to the next
  int pack_step;     // from one pack of a thread to the next
  // The last two as distances in memory.
  int64_t element_stride;
  int64_t pack_stride;
};

Plan ChoosePlan(const l2norm_problem& problem);

// Whether any problem whose extents are at most these has its rows split over blocks.
bool MaySplit(l2norm_problem largest);

int LaunchTableSize();

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return value / divisor + (value % divisor == 0 ? 0 : 1);
}

constexpr int CeilLog2(int64_t value) {
  int log2 = 0;
  for (; value > 1; value = CeilDiv(value, 2)) ++log2;
  return log2;
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_PLAN_H_
