// Elements, and the 128-bit packs in which they travel between global memory and registers.
#ifndef L2NORM_CUDA_PACK_CUH_
#define L2NORM_CUDA_PACK_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/plan.h"

namespace l2norm::cuda {

// The type that elements of type T are computed in.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
__device__ __forceinline__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  // The casts silence a warning: CUDA's 16-bit types have constructors, but are plain bits.
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

// Holds 16-bit elements in pairs, since an array of them would take a register for each.
template <class T>
class alignas(kPackBytes) Pack {
 public:
  static constexpr int kSize = kPackBytes / sizeof(T);

  // How many elements lie between the last 16-byte boundary and tensor[offset].
  __device__ __forceinline__ static int Misalignment(const T* tensor, int64_t offset) {
    return static_cast<int>((reinterpret_cast<uintptr_t>(tensor) / sizeof(T) + offset) % kSize);
  }

  // The intrinsics keep the compiler from splitting a 128-bit access. __ldg would not do: it is
  // for memory that no thread writes, and the output may lie over an input.
  __device__ __forceinline__ static Pack Load(const T* source) {
    return BitCast<Pack>(__ldca(reinterpret_cast<const uint4*>(source)));
  }
  __device__ __forceinline__ void Store(T* target) const {
    __stwb(reinterpret_cast<uint4*>(target), BitCast<uint4>(*this));
  }

  // Element j is source[j * step] if j * position_step < limit, else zero.
  __device__ __forceinline__ static Pack Gather(const T* source, int64_t step, int position_step,
                                                int limit) {
    Pack pack{};
#pragma unroll
    for (int j = 0; j < kSize; ++j, source += step) {
      if constexpr (kPaired) {
        const uint32_t bits =
            j * position_step < limit ? *reinterpret_cast<const uint16_t*>(source) : 0;
        pack.words_[j / 2] |= bits << (j % 2 * 16);
      } else if (j * position_step < limit) {
        pack.words_[j] = *source;
      }
    }
    return pack;
  }

  __device__ __forceinline__ static Pack Filled(T element) {
    Pack pack;
#pragma unroll
    for (Word& word : pack.words_) {
      if constexpr (kPaired) {
        word = BitCast<uint16_t>(element) * 0x10001U;
      } else {
        word = element;
      }
    }
    return pack;
  }

  // Rounds two values into elements j and j + 1, for an even j.
  __device__ __forceinline__ void SetPair(int j, Real<T> even, Real<T> odd) {
    if constexpr (std::is_same_v<T, __half>) {
      words_[j / 2] = BitCast<Word>(::__floats2half2_rn(even, odd));
    } else if constexpr (kPaired) {
      words_[j / 2] = BitCast<Word>(::__floats2bfloat162_rn(even, odd));
    } else {
      words_[j] = even;
      words_[j + 1] = odd;
    }
  }

  __device__ __forceinline__ T Element(int j) const {
    if constexpr (kPaired) {
      return BitCast<T>(static_cast<uint16_t>(words_[j / 2] >> (j % 2 * 16)));
    } else {
      return words_[j];
    }
  }

  __device__ __forceinline__ Real<T> operator[](int j) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return BitCast<float>(j % 2 == 0 ? words_[j / 2] << 16 : words_[j / 2] & 0xffff0000U);
    } else {
      return static_cast<Real<T>>(Element(j));
    }
  }

 private:
  static constexpr bool kPaired = sizeof(T) == 2;
  using Word = std::conditional_t<kPaired, uint32_t, T>;
  static constexpr int kWords = kPackBytes / sizeof(Word);

  Word words_[kWords];
};

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_PACK_CUH_
