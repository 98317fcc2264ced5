// One thread's share of a chunk, in registers.
#ifndef L2NORM_CUDA_FRAGMENT_CUH_
#define L2NORM_CUDA_FRAGMENT_CUH_

#include "cuda/terms.cuh"

namespace l2norm::cuda {

// kAcross: each pack holds one element of kRows rows. Otherwise all packs belong to one row.
template <class T, bool kBackward, bool kAcross>
class Fragment {
 public:
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kRows = kAcross ? kSize : 1;

  // Loads the share that starts at `position` along the row. Elements past its end are zero.
  // `vectors` allows 128-bit accesses. It changes no thread's share, so it changes no bit.
  __device__ __forceinline__ Fragment(const Batch<T>& batch, const Plan& plan, bool vectors,
                                      int64_t row, int64_t position)
      : batch_(batch), plan_(plan), vectors_(vectors), position_(position) {
    const int span = kPacks * plan.pack_step;
    const int64_t remaining = row < batch.rows ? batch.problem.length - position : 0;
    limit_ = remaining < span ? static_cast<int>(remaining) : span;
    offset_ = batch.Offset(row) + position * batch.problem.inner;
    Load(batch.x, x_);
    if constexpr (kBackward) Load(batch.dy, dy_);
  }

  // Calls report(r, runs...) with this thread's part of the moments of each of its rows.
  template <bool kScaled, class Report>
  __device__ __forceinline__ void Measure(const Report& report) const {
    if constexpr (kAcross) {
      Real<T> scales[kPacks];
#pragma unroll
      for (int k = 0; k < kPacks; ++k) scales[k] = kScaled ? ScaleOfPack(k) : 1;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        constexpr int kChains = kTight<T, kBackward> && sizeof(T) == 8 ? 2 : 1;
        Chain<T, kBackward> chains[kChains];
#pragma unroll
        for (int k = 0; k < kPacks; ++k)
          chains[k % kChains].template Take<kScaled>(At(k, j, scales[k]));
        if constexpr (kChains == 2) chains[0].Add(chains[1]);
        report(j, chains[0].Finish());
      }
    } else {
      // A tree, to keep the roundings few.
      Chain<T, kBackward> halves[2];
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const Pack<T> scales = kScaled ? ScalesAlong(k) : Pack<T>{};
        Chain<T, kBackward> chains[2];
#pragma unroll
        for (int j = 0; j < kSize; ++j) chains[j % 2].template Take<kScaled>(At(k, j, scales[j]));
        chains[0].Add(chains[1]);
        halves[k / 2].Add(chains[0]);
      }
      if constexpr (kTight<T, kBackward>) {
        report(0, halves[0].Finish(), halves[1].Finish());
      } else {
        halves[0].Add(halves[1]);
        report(0, halves[0].Finish());
      }
    }
  }

  // Replaces x by the output. factors_of(r) gives those of the r-th row.
  template <bool kScaled, class FactorsOf>
  __device__ __forceinline__ void Apply(const FactorsOf& factors_of) {
    skipped_ = 0;
    if constexpr (kAcross) {
      Real<T> scales[kPacks];
#pragma unroll
      for (int k = 0; k < kPacks; ++k) scales[k] = kScaled ? ScaleOfPack(k) : 1;
#pragma unroll
      for (int j = 0; j < kSize; j += 2) {
        const Factors<T> even = factors_of(j);
        const Factors<T> odd = factors_of(j + 1);
        skipped_ |= (even.needs_care() ? 1U << j : 0) | (odd.needs_care() ? 2U << j : 0);
#pragma unroll
        for (int k = 0; k < kPacks; ++k) {
          x_[k].SetPair(j, Result<kBackward, kScaled>(even, At(k, j, scales[k])),
                        Result<kBackward, kScaled>(odd, At(k, j + 1, scales[k])));
        }
      }
    } else {
      const Factors<T> factors = factors_of(0);
      if (factors.needs_care()) limit_ = 0;
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const Pack<T> scales = kScaled ? ScalesAlong(k) : Pack<T>{};
#pragma unroll
        for (int j = 0; j < kSize; j += 2) {
          x_[k].SetPair(j, Result<kBackward, kScaled>(factors, At(k, j, scales[j])),
                        Result<kBackward, kScaled>(factors, At(k, j + 1, scales[j + 1])));
        }
      }
    }
  }

  // Writes what Apply left, but for the rows that need care.
  __device__ __forceinline__ void Write() const {
    if (kBackward && batch_.out == nullptr) return;
    T* target = batch_.out + offset_;
    if (vectors_ && skipped_ == 0) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k, target += plan_.pack_stride) {
        if (Limit(k) > 0) x_[k].Store(target);
      }
      return;
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k, target += plan_.pack_stride) {
      T* element = target;
#pragma unroll
      for (int j = 0; j < kSize; ++j, element += plan_.element_stride) {
        if (j * element_step() < Limit(k) && (skipped_ >> j & 1) == 0) *element = x_[k].Element(j);
      }
    }
  }

 private:
  __device__ __forceinline__ Element<T> At(int k, int j, Real<T> scale) const {
    if constexpr (kBackward) return {x_[k][j], dy_[k][j], scale};
    return {x_[k][j], 0, scale};
  }

  __device__ __forceinline__ void Load(const T* tensor, Pack<T> (&packs)[kPacks]) const {
    const T* source = tensor + offset_;
    if (vectors_) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k, source += plan_.pack_stride) packs[k] = Vector(source, k);
      return;
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k, source += plan_.pack_stride) {
      packs[k] = Gather(source, plan_.element_stride, k);
    }
  }

  __device__ __forceinline__ Pack<T> Vector(const T* source, int k) const {
    return Limit(k) > 0 ? Pack<T>::Load(source) : Pack<T>{};
  }

  __device__ __forceinline__ Pack<T> Gather(const T* source, int64_t step, int k) const {
    return Pack<T>::Gather(source, step, element_step(), Limit(k));
  }

  __device__ __forceinline__ Real<T> ScaleOfPack(int k) const {
    const int64_t index = batch_.problem.scale_count == 1 ? 0 : position_ + k * plan_.pack_step;
    return Limit(k) > 0 ? static_cast<Real<T>>(batch_.scale[index]) : 0;
  }

  __device__ __forceinline__ Pack<T> ScalesAlong(int k) const {
    if (batch_.problem.scale_count == 1) return Pack<T>::Filled(*batch_.scale);
    const T* source = batch_.scale + position_ + k * plan_.pack_step;
    return vectors_ ? Vector(source, k) : Gather(source, element_step(), k);
  }

  __device__ __forceinline__ int element_step() const { return kAcross ? 0 : plan_.element_step; }
  __device__ __forceinline__ int Limit(int k) const { return limit_ - k * plan_.pack_step; }

  const Batch<T>& batch_;
  const Plan& plan_;
  const bool vectors_;
  const int64_t position_;
  int64_t offset_;
  int limit_;             // how far the row reaches from position_
  unsigned skipped_ = 0;  // a bit for each element of a pack that is not to be written
  Pack<T> x_[kPacks];
  Pack<T> dy_[kBackward ? kPacks : 1];
};

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_FRAGMENT_CUH_
