// The forward and gradient kernels: measure each row, solve the formula, write the row.
#ifndef L2NORM_CUDA_TILE_KERNEL_CUH_
#define L2NORM_CUDA_TILE_KERNEL_CUH_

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

// The factors of each row of the tile, then its moments from each warp that has a part of it.
extern __shared__ Pack<float> shared_memory[];

template <class T, bool kBackward>
size_t SharedBytes(const Plan& plan) {
  return plan.tile_rows * (sizeof(Factors<T>) +
                           (sizeof(Moments<T, kBackward>) << (plan.team_log2 - plan.lanes_log2)));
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

  // Packs are counted from the row's start for the sums, so that their order does not depend on an
  // address. They are then fetched again from the cache, counted from the output's first boundary.
  __device__ __forceinline__ void RunRagged() {
    const Batch<T>& batch = call_.batch;
    const int64_t row = RowOf(team_);
    const auto length = static_cast<int>(batch.problem.length);
    const int position = member_ * Share::kSize;
    Measure(Share(batch, plan_, row, position, length), true);

    const int misalignment = Pack<T>::Misalignment(batch.out, batch.ContiguousOffset(row));
    const int begin = (Share::kSize - misalignment) % Share::kSize;
    const int end = length - (length - begin) % Share::kSize;
    Share aligned(batch, plan_, row, begin + position, end);
    const bool any_needs_care = FinishMeasuring(Phase::kWhole);
    Write(aligned);
    WriteEnds(row, begin, end);
    if (any_needs_care) RedoCarefully();
  }

  // One loop serves both passes, so that the unrolled loads are compiled once. The second pass
  // runs backwards: it starts on the chunk that is still in registers, then takes the warmest.
  __device__ __forceinline__ void RunGeneral() {
    const int64_t first = blockIdx.y;
    bool measuring = call_.phase != Phase::kWrite;
    bool any_needs_care = false;
    int64_t chunk = first;
    if (!measuring) {
      FetchFactors();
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
    const auto report = [&](int r, const auto& partials) { Sum(r, partials, is_first); };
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

  // The elements of a ragged row that lie before `begin` or from `end` on.
  __device__ __forceinline__ void WriteEnds(int64_t row, int begin, int end) const {
    const Batch<T>& batch = call_.batch;
    const Factors<T> solved = factors()[Slot(0)];
    if (row >= batch.rows || batch.out == nullptr || solved.needs_care()) return;
    const Real<T> scale = batch.scale == nullptr ? 1 : static_cast<Real<T>>(*batch.scale);
    const int count = static_cast<int>(batch.problem.length) - (end - begin);
#pragma unroll 1
    for (int i = member_; i < count; i += 1 << plan_.team_log2) {
      const int64_t offset = batch.ContiguousOffset(row) + (i < begin ? i : i + end - begin);
      const auto x = static_cast<Real<T>>(batch.x[offset]);
      // These must round as Fragment::Result does.
      if constexpr (kBackward) {
        const Real<T> upstream = static_cast<Real<T>>(batch.dy[offset]) * scale;
        batch.out[offset] =
            static_cast<T>(std::fma(-x, solved.projection, upstream) * solved.inverse);
      } else {
        batch.out[offset] = static_cast<T>(x * (solved.inverse * scale));
      }
    }
  }

  // Sums over the team's lanes in this warp, and adds that to the warp's entry for the row.
  __device__ __forceinline__ void Sum(int r, const typename Share::Partials& partials,
                                      bool is_first) {
    // Five more additions in float32 would break float32's error bound.
    std::conditional_t<sizeof(T) == 2, float, double> sums[RowMoments::kCount];
#pragma unroll
    for (int m = 0; m < RowMoments::kCount; ++m) sums[m] = partials[m];
    SumLanes(sums, 1 << plan_.lanes_log2, interleaved_ ? 1 << plan_.teams_log2 : 1);
    if (Low(member_, plan_.lanes_log2) != 0) return;
    RowMoments& entry = moments()[(member_ >> plan_.lanes_log2) * plan_.tile_rows + Slot(r)];
#pragma unroll
    for (int m = 0; m < RowMoments::kCount; ++m) {
      if (is_first) {
        entry.of[m] = Accumulator<T>::Of(sums[m]);
      } else {
        entry.of[m].Add(sums[m]);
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

  __device__ __forceinline__ void FetchFactors() {
#pragma unroll 1
    for (int slot = Thread(); slot < plan_.tile_rows; slot += Threads()) {
      const int64_t row = RowOf(slot);
      factors()[slot] = row < call_.batch.rows ? call_.split_factors[row] : Factors<T>{};
    }
    __syncthreads();
  }

  __device__ __forceinline__ void RedoCarefully() const {
#pragma unroll 1
    for (int slot = Thread() / kWarp; slot < plan_.tile_rows; slot += Threads() / kWarp) {
      if (factors()[slot].needs_care()) CarefulRow<T, kBackward>(call_.batch, RowOf(slot));
    }
  }

  __device__ static int Thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int Threads() { return static_cast<int>(blockDim.x); }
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

// The gradient has twice as many loads in flight here, and would spill with 80 registers.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kBackward ? 640 : 1024, 1)
    RaggedKernel(const __grid_constant__ TileCall<T, kBackward> call) {
  Tile<T, kBackward, false>(call).RunRagged();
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
#pragma unroll
  for (Accumulator<T>& moment : total.of) moment = Accumulator<T>::Of(SumWarp(moment.Total()));
  if (Lane() == 0) call.split_factors[row] = Solve(call.batch, row, total);
  __syncwarp();
  if (call.split_factors[row].needs_care()) CarefulRow<T, kBackward>(call.batch, row);
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_TILE_KERNEL_CUH_
