// What nvcc gives device code, for a host compiler. Included ahead of the kernels' own source.
#ifndef L2NORM_EMULATOR_DEVICE_H_
#define L2NORM_EMULATOR_DEVICE_H_

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

// Has machine code for one Jetson (110), and none for another (87).
#define L2NORM_MACHINE_CODE_FOR 75, 80, 90, 110
#define L2NORM_PTX_FOR 90

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
#undef __forceinline__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

extern uint3 threadIdx;
extern uint3 blockIdx;
extern uint3 blockDim;

namespace emulator {

// Runs `thread` once for each thread of the grid. Ends the process if it breaks a rule of CUDA's.
void RunGrid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread);

// Wait for the whole warp, then give the value of lane ^ mask.
uint64_t Exchange(uint64_t value, int mask);

// Wait for the whole block, then tell whether any thread voted true.
bool Barrier(bool vote);

// Only the careful path shuffles integers, so this shows whether it ran.
extern int64_t integer_shuffles;

// The number of 128-bit stores.
extern int64_t pack_stores;

}  // namespace emulator

inline void __syncthreads() { emulator::Barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::Barrier(vote != 0) ? 1 : 0; }
inline void __syncwarp() { emulator::Exchange(0, 0); }

template <class Value>
Value __shfl_xor_sync(unsigned /*all lanes*/, Value value, int mask) {
  if constexpr (std::is_integral_v<Value>) ++emulator::integer_shuffles;
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::Exchange(bits, mask);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// uint4 is aligned to 16 bytes, so the alignment sanitizer faults where a GPU would.
inline uint4 __ldca(const uint4* source) { return *source; }
inline void __stwb(uint4* target, uint4 value) {
  ++emulator::pack_stores;
  *target = value;
}
// NOLINTEND(bugprone-reserved-identifier)

template <class Call>
cudaError_t LaunchKernel(void (*kernel)(Call), Call call, dim3 grid, dim3 block,
                         size_t shared_bytes, cudaStream_t /*stream*/) {
  emulator::RunGrid(grid, block, shared_bytes, [&] { kernel(call); });
  return cudaSuccess;
}

#endif  // L2NORM_EMULATOR_DEVICE_H_
