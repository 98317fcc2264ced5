// Threads that walk one row element by element, and combine their sums in shared memory.
#ifndef L2NORM_CUDA_TEAM_CUH_
#define L2NORM_CUDA_TEAM_CUH_

#ifdef __CUDACC__  // The host emulation of the tests has its own.
#include <cooperative_groups.h>
#endif

#include "cuda/row.cuh"

namespace l2norm::cuda {

extern __shared__ Pack<float> shared_memory[];

__device__ inline int Thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int Threads() { return static_cast<int>(blockDim.x); }

// The elements of a row that one member of its team takes, in global or shared memory.
template <class T, class Index>
struct Strand {
  const T* x;
  const T* dy;
  const T* scale;
  Index step;
  int scale_step;
  Index count;
};

// Every thread of the block, or of the cluster, must make the same calls.
struct Team {
  int member;
  int members;    // in this block
  int spacing;    // from one member's thread to the next
  int blocks;     // of a cluster, each with as many members
  void* scratch;  // shared memory, with room for a value from each thread

  __device__ bool IsAlone() const { return members == 1 && blocks == 1; }

  // Whether this team must join in something that any team of the block votes for.
  __device__ bool Any(bool vote) const { return IsAlone() ? vote : __syncthreads_or(vote) != 0; }

  // Gives every member the total of their values, added in a fixed order.
  template <class Value>
  __device__ __forceinline__ Value Combine(Value value) const {
    if (IsAlone()) return value;
    constexpr int kFanIn = 8;
    Value* const own = static_cast<Value*>(scratch) + Thread();
    *own = value;
    for (int count = members; count > 1;) {
      const int left = (count + kFanIn - 1) / kFanIn;
      __syncthreads();
      if (member < left) {
#pragma unroll 1
        for (int other = left; member + other < count; other += left) {
          value.Add(own[other * spacing]);
        }
        *own = value;
      }
      count = left;
    }
    if (blocks > 1) CombineBlocks(own);
    __syncthreads();
    if (member < members) value = own[-member * spacing];
    __syncthreads();
    return value;
  }

 private:
  template <class Value>
  __device__ __forceinline__ void CombineBlocks([[maybe_unused]] Value* own) const {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    const auto cluster = cooperative_groups::this_cluster();
    Value total{};
    cluster.sync();
    if (member == 0) {
      total = *cluster.map_shared_rank(own, 0);
#pragma unroll 4
      for (int block = 1; block < blocks; ++block) total.Add(*cluster.map_shared_rank(own, block));
    }
    cluster.sync();
    if (member == 0) *own = total;
#endif
  }
};

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_TEAM_CUH_
