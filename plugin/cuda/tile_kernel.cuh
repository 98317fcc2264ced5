// The kernels that hold rows in registers: measure each row, solve the formula, write the row.
#ifndef L2NORM_CUDA_TILE_KERNEL_CUH_
#define L2NORM_CUDA_TILE_KERNEL_CUH_

#include <algorithm>

#include "cuda/careful_row.cuh"
#include "cuda/fragment.cuh"

namespace l2norm::cuda {

// A tile that several blocks share takes three launches: kMeasure, SolveKernel, kWrite.
enum class Phase : uint8_t { kWhole, kMeasure, kWrite };

template <class T, bool kBackward>
struct TileCall {
  Batch<T> batch;
  Plan plan;
  Phase phase;
  bool vectors;
  Moments<T, kBackward>* split_moments;  // rows x splits
  Factors<T>* split_factors;             // rows
};

// The factors of each row of the tile. Then its moments from each warp that has a part of it, or
// the careful path's from each thread.
template <class T, bool kBackward>
size_t SharedBytes(const Plan& plan) {
  const int moments = std::max(plan.tile_rows << (plan.team_log2 - plan.lanes_log2),
                               1 << (plan.team_log2 + plan.teams_log2));
  return plan.tile_rows * sizeof(Factors<T>) + moments * sizeof(Moments<T, kBackward>);
}

// Rows are kept in shared memory by slot, r * teams + team, so that lanes meet distinct banks.
template <class T, bool kBackward, bool kAcross>
class Tile {
 public:
  __device__ __forceinline__ explicit Tile(const TileCall<T, kBackward>& call)
      : call_(call),
        plan_(call.plan),
        // Whichever of teams and members are adjacent in memory are adjacent in the warp.
        interleaved_(kAcross || plan_.layout == Layout::kStrided),
        team_(interleaved_ ? Low(Thread(), plan_.teams_log2) : Thread() >> plan_.team_log2),
        member_(interleaved_ ? Thread() >> plan_.teams_log2 : Low(Thread(), plan_.team_log2)) {}

  // For one chunk in whole, aligned packs.
  __device__ __forceinline__ void RunResident() {
    Share fragment = Load(0, true);
    Measure(fragment, true);
    const bool any_needs_care = FinishMeasuring(Phase::kWhole);
    Write(fragment);
    if (any_needs_care) RedoCarefully();
  }

  // One loop serves both passes, so that the unrolled loads are compiled once. The second pass
  // runs backwards: it starts on the chunk that is still in registers, then takes the warmest.
  __device__ __forceinline__ void RunGeneral() {
    bool measuring = call_.phase != Phase::kWrite;
    const int64_t first = measuring ? blockIdx.y : plan_.splits - 1 - blockIdx.y;
    bool any_needs_care = false;
    int64_t chunk = first;
    if (!measuring) {
      any_needs_care = FetchFactors() && blockIdx.y == 0;
      chunk += (plan_.chunks - 1 - first) / plan_.splits * plan_.splits;
    }
    while (chunk >= first) {
      Share fragment = Load(chunk, call_.vectors);
      if (measuring) {
        Measure(fragment, chunk == first);
        if (chunk + plan_.splits < plan_.chunks) {
          chunk += plan_.splits;
          continue;
        }
        any_needs_care = FinishMeasuring(call_.phase);
        if (call_.phase == Phase::kMeasure) return;
        measuring = false;
      }
      Write(fragment);
      chunk -= plan_.splits;
    }
    if (any_needs_care) RedoCarefully();
  }

 private:
  using RowMoments = Moments<T, kBackward>;
  using Share = Fragment<T, kBackward, kAcross>;

  __device__ __forceinline__ Share Load(int64_t chunk, bool vectors) const {
    const int position = member_ * plan_.member_step;
    return {call_.batch, plan_, vectors, RowOf(team_), chunk * kPacks * plan_.pack_step + position};
  }

  __device__ __forceinline__ void Measure(const Share& fragment, bool is_first) {
    const auto report = [&](int r, const auto&... runs) { Sum(r, is_first, runs...); };
    if (call_.batch.scale == nullptr) return fragment.template Measure<false>(report);
    fragment.template Measure<true>(report);
  }

  __device__ __forceinline__ void Write(Share& fragment) const {
    const auto factors_of = [&](int r) { return factors()[Slot(r)]; };
    if (call_.batch.scale == nullptr) {
      fragment.template Apply<false>(factors_of);
    } else {
      fragment.template Apply<true>(factors_of);
    }
    fragment.Write();
  }

  // Sums over the team's lanes in this warp, and adds that to the warp's entry for the row.
  template <class Partials, class... Others>
  __device__ __forceinline__ void Sum(int r, bool is_first, const Partials& run,
                                      const Others&... others) {
    LaneSum<T> sums[RowMoments::kCount];
#pragma unroll
    for (int m = 0; m < RowMoments::kCount; ++m) {
      sums[m] = LaneSum<T>::Of(run[m]);
      (sums[m].Add(others[m]), ...);
    }
    SumLanes(sums, 1 << plan_.lanes_log2, interleaved_ ? 1 << plan_.teams_log2 : 1);
    if (Low(member_, plan_.lanes_log2) != 0) return;
    RowMoments& entry = moments()[(member_ >> plan_.lanes_log2) * plan_.tile_rows + Slot(r)];
#pragma unroll
    for (int m = 0; m < RowMoments::kCount; ++m) {
      if (is_first) {
        entry.of[m] = sums[m].Widened();
      } else {
        entry.of[m].Add(sums[m].Widened());
      }
    }
  }

  // One thread for each row. Returns whether any row of the tile needs care.
  __device__ __forceinline__ bool FinishMeasuring(Phase phase) {
    __syncthreads();
    bool needs_care = false;
#pragma unroll 1
    for (int slot = Thread(); slot < plan_.tile_rows; slot += Threads()) {
      const int64_t row = RowOf(slot);
      Factors<T> solved{};
      if (row < call_.batch.rows) {
        RowMoments total = moments()[slot];
#pragma unroll 2
        for (int part = 1; part < 1 << (plan_.team_log2 - plan_.lanes_log2); ++part) {
          total.Add(moments()[part * plan_.tile_rows + slot]);
        }
        if (phase == Phase::kMeasure) {
          call_.split_moments[row * plan_.splits + blockIdx.y] = total;
        } else {
          solved = Solve(call_.batch, row, total);
        }
      }
      factors()[slot] = solved;
      needs_care |= solved.needs_care();
    }
    return __syncthreads_or(needs_care) != 0;
  }

  // Returns whether any row of the tile needs care.
  __device__ __forceinline__ bool FetchFactors() {
    bool needs_care = false;
#pragma unroll 1
    for (int slot = Thread(); slot < plan_.tile_rows; slot += Threads()) {
      const int64_t row = RowOf(slot);
      factors()[slot] = row < call_.batch.rows ? call_.split_factors[row] : Factors<T>{};
      needs_care |= factors()[slot].needs_care();
    }
    return __syncthreads_or(needs_care) != 0;
  }

  // Here a thread has one row at a time, so a tile of packs across rows has smaller teams.
  __device__ __forceinline__ void RedoCarefully() const {
    const Batch<T>& batch = call_.batch;
    const int teams = plan_.tile_rows < Threads() ? plan_.tile_rows : Threads();
    const int members = Threads() / teams;
    const Team team{interleaved_ ? Thread() / teams : member_, members, interleaved_ ? teams : 1, 1,
                    moments()};
    const int64_t count = (batch.problem.length - team.member + members - 1) / members;
    const int scale_step = batch.problem.scale_count > 1 ? 1 : 0;
#pragma unroll 1
    for (int r = interleaved_ ? Thread() % teams : team_; r < plan_.tile_rows; r += teams) {
      const int slot = (r % Share::kRows << plan_.teams_log2) + r / Share::kRows;
      const int64_t offset = batch.Offset(RowOf(slot)) + team.member * batch.problem.inner;
      const int64_t step = members * batch.problem.inner;
      CarefulRow<T, kBackward>(
          batch, RowOf(slot), team,
          {batch.x + offset, batch.dy + offset, batch.scale + team.member * scale_step, step,
           members * scale_step, factors()[slot].needs_care() ? count : 0},
          batch.out + offset, step);
    }
  }

  __device__ static int Low(int value, int bits) { return value & ((1 << bits) - 1); }
  __device__ int Slot(int r) const { return (r << plan_.teams_log2) + team_; }
  __device__ int64_t RowOf(int slot) const {
    const int in_tile = Low(slot, plan_.teams_log2) * Share::kRows + (slot >> plan_.teams_log2);
    return static_cast<int64_t>(blockIdx.x) * plan_.tile_rows + in_tile;
  }
  __device__ static Factors<T>* factors() { return reinterpret_cast<Factors<T>*>(shared_memory); }
  __device__ RowMoments* moments() const {
    return reinterpret_cast<RowMoments*>(factors() + plan_.tile_rows);
  }

  const TileCall<T, kBackward>& call_;
  const Plan& plan_;
  const bool interleaved_;
  const int team_;
  const int member_;
};

// The bound is the number of threads that must fit on a multiprocessor, so that some blocks load
// while others sum. It leaves the forward kernel 64 registers and the gradient 80.
template <class T, bool kBackward, bool kAcross>
__global__ void __launch_bounds__(kBackward ? 768 : 1024, 1)
    ResidentKernel(const __grid_constant__ TileCall<T, kBackward> call) {
  Tile<T, kBackward, kAcross>(call).RunResident();
}

// Loops and gathers need more registers, and would spill under the same bound.
template <class T, bool kBackward, bool kAcross>
__global__ void __launch_bounds__(kMaxThreads, 1)
    GeneralKernel(const __grid_constant__ TileCall<T, kBackward> call) {
  Tile<T, kBackward, kAcross>(call).RunGeneral();
}

// One warp for each row of a split tile.
template <class T, bool kBackward>
__global__ void SolveKernel(const __grid_constant__ TileCall<T, kBackward> call) {
  const int64_t row = GridThread() / kWarp;
  if (row >= call.batch.rows) return;
  Moments<T, kBackward> total{};
  for (int split = Lane(); split < call.plan.splits; split += kWarp) {
    total.Add(call.split_moments[row * call.plan.splits + split]);
  }
  SumLanes(total.of, kWarp, 1);
  if (Lane() == 0) call.split_factors[row] = Solve(call.batch, row, total);
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_TILE_KERNEL_CUH_
