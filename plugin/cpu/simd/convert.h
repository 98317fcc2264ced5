// Copies rows between a tensor of any type and a buffer of the working type, so that the rarer
// mixtures of types need no loops of their own.
#ifndef L2NORM_CPU_SIMD_CONVERT_H_
#define L2NORM_CPU_SIMD_CONVERT_H_

#include <new>

#include "cpu/simd/lanes.h"

namespace l2norm::cpu::L2NORM_ISA {

// Uninitialised, and aligned to a cache line. Null if it is empty.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : memory_(count == 0 ? nullptr : new char[count * sizeof(T) + kCacheLine]),
        start_(memory_ + (-reinterpret_cast<uintptr_t>(memory_) & (kCacheLine - 1))) {}
  ~Buffer() { delete[] memory_; }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  T* get() const { return reinterpret_cast<T*>(start_); }

 private:
  char* memory_;
  char* start_;
};

// A pitch is the distance between two rows, in elements.
struct Copy {
  int64_t rows;
  int64_t length;
  int64_t from_pitch;
  int64_t to_pitch;
};

// The type must be no wider than Work.
template <class Work>
void WidenRows(const Copy& copy, int32_t type, const void* from, Work* to);

// Work must be the working type of `type`.
template <class Work>
void NarrowRows(const Copy& copy, const Work* from, int32_t type, void* to);

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_CONVERT_H_
