// Copies between a tensor and shared memory in aligned packs, wherever the tile starts and ends.
#ifndef L2NORM_CUDA_STAGING_CUH_
#define L2NORM_CUDA_STAGING_CUH_

#ifdef __CUDACC__  // The host emulation of the tests has its own.
#include <cuda_pipeline.h>
#endif

#include "cuda/team.cuh"

namespace l2norm::cuda {

// A tile, as stretches of elements that are adjacent in the tensor. pitch and stride are equal
// modulo a pack, so an element that starts a pack in the tensor can start one in shared memory.
template <class T>
struct Stretches {
  static constexpr int kSize = Pack<T>::kSize;

  int64_t first;   // the offset of the first element in the tensor
  int64_t stride;  // from one stretch to the next in the tensor
  int pitch;       // the same in shared memory, where no two stretches share a pack
  int width;
  int count;

  // Where the first element lies in a buffer of shared memory that mirrors `tensor`.
  __device__ int Lead(const T* tensor) const { return Pack<T>::Misalignment(tensor, first); }

  // Starts the copies, which also fetch the neighbours in each stretch's first and last pack.
  __device__ __forceinline__ void CopyIn(const T* tensor, int64_t tensor_size, T* tile) const {
    ForEachPack(tensor, [&](int64_t offset, int place, int /*column*/) {
      if (offset >= 0 && offset + kSize <= tensor_size) {
        return __pipeline_memcpy_async(tile + place, tensor + offset, kPackBytes);
      }
#pragma unroll 1
      for (int j = 0; j < kSize; ++j) {
        if (offset + j >= 0 && offset + j < tensor_size) tile[place + j] = tensor[offset + j];
      }
    });
  }

  __device__ __forceinline__ void CopyOut(const T* tile, int lead, T* tensor) const {
    if (lead != Lead(tensor)) return CopyElements(tile, tensor);
    ForEachPack(tensor, [&](int64_t offset, int place, int column) {
      if (column < 0 || column + kSize > width) return;
      // Not as a Pack, which nvcc would read from shared memory element by element.
      __stwb(reinterpret_cast<uint4*>(tensor + offset),
             *reinterpret_cast<const uint4*>(tile + place));
    });
    if ((lead | width | pitch) % kSize == 0) return;
    // Neighbouring lanes take the ends of a stretch, so that each end is one write.
    const int lane = Thread() % kSize;
#pragma unroll 2
    for (int stretch = Thread() / kSize; stretch < count; stretch += Threads() / kSize) {
      const int head = -(lead + stretch * pitch) & (kSize - 1);
      const int tail = head + ((width - head) & -kSize);
      const T* source = tile + stretch * pitch;
      T* target = tensor + first + stretch * stride;
      if (lane < head && lane < width) target[lane] = source[lane];
      if (head < width && tail + lane < width) target[tail + lane] = source[tail + lane];
    }
  }

 private:
  // Calls visit(offset in the tensor, place in the tile, column) for the start of each pack.
  template <class Visit>
  __device__ __forceinline__ void ForEachPack(const T* tensor, const Visit& visit) const {
    const int step = Threads() * kSize;
    const int column_step = step % pitch;
    const int64_t offset_step = step / pitch * stride + column_step;
    const int end = (count - 1) * pitch + width;
    int place = Thread() * kSize - Lead(tensor);
    const int stretch = (place + kSize - 1) / pitch;
    int column = place - stretch * pitch;
    int64_t offset = first + stretch * stride + column;
#pragma unroll 2
    for (; place < end; place += step, column += column_step, offset += offset_step) {
      if (column > pitch - kSize) {
        column -= pitch;
        offset += stride - pitch;
      }
      if (column < width) visit(offset, place, column);
    }
  }

  // For an output that is aligned otherwise than x.
  __device__ void CopyElements(const T* tile, T* tensor) const {
#pragma unroll 1
    for (int i = Thread(); i < count * width; i += Threads()) {
      tensor[first + i / width * stride + i % width] = tile[i / width * pitch + i % width];
    }
  }
};

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_STAGING_CUH_
