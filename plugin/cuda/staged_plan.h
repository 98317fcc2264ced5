// How a problem is cut into tiles that fit in shared memory.
//
// A map is the length x inner elements that share an outer index. A tile is one or more whole maps,
// or a strip of one map's columns. The blocks of a cluster can share a tile along its length.
#ifndef L2NORM_CUDA_STAGED_PLAN_H_
#define L2NORM_CUDA_STAGED_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/formula.h"
#include "core/l2norm_problem.h"

namespace l2norm::cuda {

// What the GPU at hand allows.
struct Chip {
  int shared_bytes;    // for one block
  int cluster_blocks;  // 1 without clusters
};

// What a kernel keeps in shared memory.
struct Needs {
  int inputs;            // x, or x and dy
  size_t moments_bytes;  // for each thread
};

struct RowRange {
  int64_t first;
  int count;
};

// Like Plan, it depends on neither outer nor any address.
struct StagedPlan {
  int64_t inner;
  int64_t strips;  // in a map
  int tile_rows;
  int blocks;  // in a cluster
  int height;  // one block's part of the length
  int threads;
  int teams;             // rows that a block works on in one round
  int columns;           // of those, the ones that are adjacent in memory
  int members;           // threads in a team
  bool writes_directly;  // from registers to the output, not through shared memory

  // In shared memory, counted in elements.
  int pitch;        // from one element of a row to the next
  int round_step;   // from a thread's row to its next one
  int buffer_size;  // for x, and again for dy
  size_t shared_bytes;

  L2NORM_HOST_DEVICE RowRange RowsOf(int64_t tile) const {
    if (strips == 1) return {tile * tile_rows, tile_rows};
    const int64_t map = tile / strips;
    const int64_t column = (tile - map * strips) * tile_rows;
    const int64_t left = inner - column;
    return {map * inner + column, left < tile_rows ? static_cast<int>(left) : tile_rows};
  }

  int64_t TileOf(int64_t row) const {
    return strips == 1 ? row / tile_rows : row / inner * strips + row % inner / tile_rows;
  }
};

// Nothing if the rows are better off in registers, or do not fit on the chip.
std::optional<StagedPlan> ChooseStagedPlan(const l2norm_problem& problem, const Needs& needs,
                                           const Chip& chip);

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_STAGED_PLAN_H_
