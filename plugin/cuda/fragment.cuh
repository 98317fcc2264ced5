// One thread's share of a chunk, in registers: the only code that touches every element.
#ifndef L2NORM_CUDA_FRAGMENT_CUH_
#define L2NORM_CUDA_FRAGMENT_CUH_

#include "cuda/row.cuh"

namespace l2norm::cuda {

// kAcross: each pack holds one element of kRows rows. Otherwise all packs belong to one row.
template <class T, bool kBackward, bool kAcross>
class Fragment {
 public:
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kRows = kAcross ? kSize : 1;
  using Partials = Real<T>[Moments<T, kBackward>::kCount];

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

  // The share of a ragged row that starts at `position`, which may lie anywhere in a pack.
  // Elements from `end` on are zero. Write needs whole packs that are aligned in the output.
  __device__ __forceinline__ Fragment(const Batch<T>& batch, const Plan& plan, int64_t row,
                                      int position, int end)
      : batch_(batch),
        plan_(plan),
        vectors_(true),
        position_(position),
        offset_(batch.ContiguousOffset(row) + position),
        limit_(row < batch.rows ? end - position : 0) {
    const bool is_aligned = limit_ % kSize == 0 && Pack<T>::Misalignment(batch.x, offset_) == 0 &&
                            (!kBackward || Pack<T>::Misalignment(batch.dy, offset_) == 0);
    if (is_aligned) {
      Load(batch.x, x_);
      if constexpr (kBackward) Load(batch.dy, dy_);
      return;
    }
    const bool has_neighbours =
        batch.first_row + row > 0 && batch.first_row + row + 1 < batch.problem.outer;
    if (has_neighbours) {
      LoadStraddling(batch.x, x_);
      if constexpr (kBackward) LoadStraddling(batch.dy, dy_);
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (Limit(k) <= 0 || Limit(k) >= kSize) continue;
        x_[k].Truncate(Limit(k));
        if constexpr (kBackward) dy_[k].Truncate(Limit(k));
      }
      return;
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int64_t offset = offset_ + k * plan.pack_stride;
      x_[k] = Pack<T>::Gather(batch.x + offset, 1, 1, Limit(k));
      if constexpr (kBackward) dy_[k] = Pack<T>::Gather(batch.dy + offset, 1, 1, Limit(k));
    }
  }

  // Calls report(r, partials) with this thread's part of the moments of each of its rows.
  template <bool kScaled, class Report>
  __device__ __forceinline__ void Measure(const Report& report) const {
    if constexpr (kAcross) {
      Real<T> scales[kPacks];
#pragma unroll
      for (int k = 0; k < kPacks; ++k) scales[k] = kScaled ? ScaleOfPack(k) : 1;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        Chain chain{};
#pragma unroll
        for (int k = 0; k < kPacks; ++k) Take<kScaled>(chain, k, j, scales[k]);
        report(j, chain.Finish());
      }
    } else {
      // A tree: a float32 square meets five roundings at most, which keeps y within 4 ULP.
      Chain halves[2]{};
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const Pack<T> scales = kScaled ? ScalesAlong(k) : Pack<T>{};
        Chain chains[2]{};
#pragma unroll
        for (int j = 0; j < kSize; ++j) Take<kScaled>(chains[j % 2], k, j, scales[j]);
        chains[0].Add(chains[1]);
        halves[k / 2].Add(chains[0]);
      }
      halves[0].Add(halves[1]);
      report(0, halves[0].Finish());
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
          x_[k].SetPair(j, Result<kScaled>(even, k, j, scales[k]),
                        Result<kScaled>(odd, k, j + 1, scales[k]));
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
          x_[k].SetPair(j, Result<kScaled>(factors, k, j, scales[j]),
                        Result<kScaled>(factors, k, j + 1, scales[j + 1]));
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
  // A short run of terms, summed in the elements' own precision.
  struct Chain {
    Partials sums;
    bool any_x;
    bool any_dy;
    bool wild_scale;

    __device__ __forceinline__ void Add(const Chain& other) {
#pragma unroll
      for (int m = 0; m < Moments<T, kBackward>::kCount; ++m) sums[m] += other.sums[m];
      any_x |= other.any_x;
      any_dy |= other.any_dy;
      wild_scale |= other.wild_scale;
    }

    __device__ __forceinline__ const Partials& Finish() {
      if (any_x && sums[kSquares] == 0) sums[kSquares] = kUnderflow<T>;
      if (wild_scale) sums[kSquares] = INFINITY;
      if constexpr (kBackward) {
        if (any_dy && sums[kMagnitude] == 0) sums[kMagnitude] = kUnderflow<T>;
      }
      return sums;
    }
  };

  template <bool kScaled>
  __device__ __forceinline__ void Take(Chain& chain, int k, int j, Real<T> scale) const {
    const Real<T> x = x_[k][j];
    chain.sums[kSquares] = std::fma(x, x, chain.sums[kSquares]);
    // float16 has no value whose square underflows in float32.
    if constexpr (!std::is_same_v<T, __half>) chain.any_x |= x != 0;
    if constexpr (kBackward) {
      const Real<T> upstream = kScaled ? dy_[k][j] * scale : dy_[k][j];
      chain.sums[kDot] = std::fma(upstream, x, chain.sums[kDot]);
      chain.sums[kMagnitude] += std::fabs(upstream);
      if constexpr (kScaled) chain.any_dy |= (dy_[k][j] != 0) & (scale != 0);
    } else if constexpr (kScaled) {
      chain.wild_scale |= !ZeroOrWithin(std::fabs(scale), 1 / kRange<T>, kRange<T>);
    }
  }

  template <bool kScaled>
  __device__ __forceinline__ Real<T> Result(const Factors<T>& factors, int k, int j,
                                            Real<T> scale) const {
    if constexpr (kBackward) {
      const Real<T> upstream = kScaled ? dy_[k][j] * scale : dy_[k][j];
      return std::fma(-x_[k][j], factors.projection, upstream) * factors.inverse;
    } else {
      return x_[k][j] * (kScaled ? factors.inverse * scale : factors.inverse);
    }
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

  // Cuts each pack out of the two aligned ones that it straddles. Those reach into the rows before
  // and after, which another block may be overwriting, but their elements are dropped.
  __device__ __forceinline__ void LoadStraddling(const T* tensor, Pack<T> (&packs)[kPacks]) const {
    const int first = Pack<T>::Misalignment(tensor, offset_);
    const T* source = tensor + offset_ - first;
    Pack<T> next[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; ++k, source += plan_.pack_stride) {
      packs[k] = Vector(source, k);
      next[k] = Vector(source + kSize, k);
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) packs[k] = Pack<T>::Straddling(packs[k], next[k], first);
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
