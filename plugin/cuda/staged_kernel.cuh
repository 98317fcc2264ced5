// The kernel for rows that do not suit the registers: it works on a copy in shared memory.
#ifndef L2NORM_CUDA_STAGED_KERNEL_CUH_
#define L2NORM_CUDA_STAGED_KERNEL_CUH_

#include "cuda/careful_row.cuh"
#include "cuda/staged_plan.h"
#include "cuda/staging.cuh"
#include "cuda/terms.cuh"

namespace l2norm::cuda {

template <class T>
struct StagedCall {
  Batch<T> batch;
  StagedPlan plan;
  int64_t first_tile;
};

template <class T, bool kBackward, bool kScaled>
class StagedRow {
 public:
  __device__ explicit StagedRow(const Strand<T, int>& strand) : strand_(strand) {}

  __device__ __forceinline__ Moments<T, kBackward> Measure() const {
    Moments<T, kBackward> moments{};
    ForEachRun([&](int /*first*/, int /*count*/, const Element<T>(&run)[kRun]) {
      constexpr int kChains = kTight<T, kBackward> ? kRun / 2 : 2;
      Chain<T, kBackward> chains[kChains];
#pragma unroll
      for (int j = 0; j < kRun; ++j) chains[j % kChains].template Take<kScaled>(run[j]);
#pragma unroll
      for (int j = 2; j < kChains; ++j) chains[j - 2].Add(chains[j]);
      chains[0].Add(chains[1]);
      const auto& partials = chains[0].Finish();
#pragma unroll
      for (int m = 0; m < moments.kCount; ++m) moments.of[m].Add(partials[m]);
    });
    return moments;
  }

  __device__ __forceinline__ void Apply(const Factors<T>& factors, T* out, int step) const {
    ForEachRun([&](int first, int count, const Element<T>(&run)[kRun]) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (j >= count) continue;
        out[(first + j) * step] = static_cast<T>(Result<kBackward, kScaled>(factors, run[j]));
      }
    });
  }

 private:
  static constexpr int kRun = sizeof(T) == 8 ? 4 : 8;

  // Calls visit(first, count, run) on runs of elements. The last is filled up with zeros.
  template <class Visit>
  __device__ __forceinline__ void ForEachRun(const Visit& visit) const {
    const auto load_and_visit = [&](int first, int count) {
      Element<T> run[kRun]{};
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (j >= count) continue;
        run[j].x = strand_.x[(first + j) * strand_.step];
        if constexpr (kBackward) run[j].dy = strand_.dy[(first + j) * strand_.step];
        if constexpr (kScaled) run[j].scale = strand_.scale[(first + j) * strand_.scale_step];
      }
      visit(first, count, run);
    };
    int first = 0;
#pragma unroll 1
    for (; first + kRun <= strand_.count; first += kRun) load_and_visit(first, kRun);
    if (first < strand_.count) load_and_visit(first, strand_.count - first);
  }

  const Strand<T, int>& strand_;
};

__device__ inline int Smaller(int a, int64_t b) { return a < b ? a : static_cast<int>(b); }

// blockIdx.x chooses the tile, and blockIdx.y this block's part of its rows' length.
template <class T, bool kBackward, bool kScaled>
__global__ void __launch_bounds__(kMaxThreads, 2)
    StagedKernel(const __grid_constant__ StagedCall<T> call) {
  const Batch<T>& batch = call.batch;
  const l2norm_problem& problem = batch.problem;
  const StagedPlan& plan = call.plan;
  const RowRange tile = plan.RowsOf(call.first_tile + blockIdx.x);
  const int64_t first_row = tile.first - batch.first_row;
  const int rows = Smaller(tile.count, batch.rows - first_row);
  const int start = static_cast<int>(blockIdx.y) * plan.height;
  const int height = Smaller(plan.height, problem.length - start);

  Stretches<T> stretches{batch.Offset(first_row) + start * problem.inner, problem.inner, plan.pitch,
                         rows, height};
  if (plan.strips == 1) {
    stretches = {stretches.first, 0, plan.buffer_size + Pack<T>::kSize, rows * height, 1};
  }
  T* const buffers = reinterpret_cast<T*>(shared_memory);
  const int lead = stretches.Lead(batch.x);
  T* const x = buffers + lead;
  T* const dy = kBackward ? buffers + plan.buffer_size + stretches.Lead(batch.dy) : x;
  const int64_t size = problem.outer * problem.length * problem.inner;
  stretches.CopyIn(batch.x, size, x);
  if constexpr (kBackward) stretches.CopyIn(batch.dy, size, dy);
  __pipeline_commit();

  // Threads are laid out as the tile is: maps x members x columns.
  const int map = Thread() / (plan.members * plan.columns);
  const int column = Thread() % plan.columns;
  const int first_of_thread = map * plan.columns + column;
  const bool is_spare = first_of_thread >= plan.teams;
  const Team team{is_spare ? plan.members : Thread() / plan.columns % plan.members, plan.members,
                  plan.columns, plan.blocks, buffers + (kBackward ? 2 : 1) * plan.buffer_size};
  const int count = is_spare ? 0 : (height - team.member + plan.members - 1) / plan.members;
  const int scale_step = problem.scale_count > 1 ? 1 : 0;
  const T* const scale = kScaled ? batch.scale + (start + team.member) * scale_step : nullptr;
  const bool writes_directly = plan.writes_directly && batch.out != nullptr;
  int place = (map * plan.height + team.member) * plan.pitch + column;
  __pipeline_wait_prior(0);
  __syncthreads();

#pragma unroll 1
  for (int done = 0; done < rows; done += plan.teams, place += plan.round_step) {
    const int64_t row = first_row + done + first_of_thread;
    const Strand<T, int> strand{x + place,
                                dy + place,
                                scale,
                                plan.members * plan.pitch,
                                plan.members * scale_step,
                                done + first_of_thread < rows ? count : 0};
    const StagedRow<T, kBackward, kScaled> fast(strand);
    const Moments<T, kBackward> moments = team.Combine(fast.Measure());
    const Factors<T> factors = strand.count > 0 ? Solve(batch, row, moments) : Factors<T>{};
    T* out = x + place;
    int out_step = strand.step;
    // Two calls, so that the compiler knows which memory each one writes.
    if (writes_directly) {
      out = batch.out + batch.Offset(row) + (start + team.member) * problem.inner;
      out_step = plan.members * static_cast<int>(problem.inner);
      if (!factors.needs_care()) fast.Apply(factors, out, out_step);
    } else if (!factors.needs_care()) {
      fast.Apply(factors, out, out_step);
    }
    if (team.Any(factors.needs_care())) {
      CarefulRow<T, kBackward>(batch, row, team,
                               {strand.x, strand.dy, scale, strand.step, strand.scale_step,
                                factors.needs_care() ? count : 0},
                               out, out_step);
    }
  }
  if (batch.out == nullptr || writes_directly) return;
  __syncthreads();
  stretches.CopyOut(x, lead, batch.out);
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_STAGED_KERNEL_CUH_
