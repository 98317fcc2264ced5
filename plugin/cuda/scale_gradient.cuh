// dscale = sum(dy * x / d), in a pass of its own, from the factors that the gradient left for it.
//
// Each thread sums one slice of the rows at one slot of the positions. FoldKernel adds those up.
#ifndef L2NORM_CUDA_SCALE_GRADIENT_CUH_
#define L2NORM_CUDA_SCALE_GRADIENT_CUH_

#include "cuda/row.cuh"

namespace l2norm::cuda {

template <class T>
struct ScaleSum {
  // float64 terms near the top of the range are summed apart, scaled down, so that no partial sum
  // overflows on the way to a total that does not.
  static constexpr int kTiers = sizeof(T) == 8 ? 2 : 1;
  static constexpr double kHuge = 0x1p900;
  Accumulator<T> tiers[kTiers];

  __device__ void Add(double term) {
    if (kTiers > 1 && std::fabs(term) > kHuge) {
      tiers[kTiers - 1].Add(term * (1 / kHuge));
    } else {
      tiers[0].Add(term);
    }
  }
  __device__ double Total() const {
    return tiers[0].Total() + (kTiers > 1 ? tiers[kTiers - 1].Total() * kHuge : 0);
  }
};

template <class T>
struct ScaleCall {
  Batch<T> batch;
  int64_t slots;
  int64_t slices;
  ScaleSum<T>* sums;  // slots x slices, carried from one batch to the next
};

template <class T>
__global__ void ScaleTermsKernel(const __grid_constant__ ScaleCall<T> call) {
  const Batch<T>& batch = call.batch;
  const int64_t length = batch.problem.length;
  const int64_t inner = batch.problem.inner;
  const int64_t thread = GridThread();
  if (thread >= call.slots * call.slices) return;
  const int64_t slot = inner == 1 ? thread % call.slots : thread / call.slices;
  const int64_t slice = inner == 1 ? thread / call.slots : thread % call.slices;
  ScaleSum<T>& kept = call.sums[slot * call.slices + slice];
  ScaleSum<T> sum = batch.first_row == 0 ? ScaleSum<T>{} : kept;

  // Walks from row to row without a division for each.
  const int64_t column_step = call.slices % inner;
  const int64_t offset_step = call.slices / inner * inner * length + column_step;
  for (int64_t position = slot; position < length; position += call.slots) {
    int64_t column = (batch.first_row + slice) % inner;
    int64_t offset = batch.Offset(slice) + position * inner;
#pragma unroll 4
    for (int64_t row = slice; row < batch.rows; row += call.slices) {
      const UnitFactors<T> factors = batch.unit_factors[row];
      const Real<T> y = static_cast<Real<T>>(batch.x[offset]) * factors.power * factors.inverse;
      sum.Add(static_cast<Real<T>>(batch.dy[offset]) * y);
      const bool wraps = column + column_step >= inner;
      column += column_step - (wraps ? inner : 0);
      offset += offset_step + (wraps ? inner * (length - 1) : 0);
    }
  }
  kept = sum;
}

template <class T>
struct FoldCall {
  const ScaleSum<T>* sums;  // groups x group_size
  int64_t groups;
  int group_size;
  int lanes;            // that share a group
  ScaleSum<T>* folded;  // one for each group, or null to round them into dscale
  T* dscale;
};

template <class T>
__global__ void FoldKernel(const __grid_constant__ FoldCall<T> call) {
  const int64_t group = GridThread() / call.lanes;
  const int lane = Lane() % call.lanes;
  const int count = group < call.groups ? call.group_size : 0;
  ScaleSum<T> total{};
#pragma unroll
  for (int tier = 0; tier < ScaleSum<T>::kTiers; ++tier) {
    for (int i = lane; i < count; i += call.lanes) {
      total.tiers[tier].Add(call.sums[group * call.group_size + i].tiers[tier].Total());
    }
  }
  SumLanes(total.tiers, call.lanes, 1);
  if (count == 0 || lane != 0) return;
  if (call.folded != nullptr) {
    call.folded[group] = total;
  } else {
    call.dscale[group] = static_cast<T>(static_cast<Real<T>>(total.Total()));
  }
}

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_SCALE_GRADIENT_CUH_
