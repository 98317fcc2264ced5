// What nvcc gives device code, for a host compiler. Included ahead of the kernels' own source.
#ifndef L2NORM_EMULATOR_DEVICE_H_
#define L2NORM_EMULATOR_DEVICE_H_

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <map>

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
void RunGrid(const cudaLaunchConfig_t& config, const void* kernel,
             const std::function<void()>& thread);

// Wait for the whole warp, then give the value of lane ^ mask.
uint64_t Exchange(uint64_t value, int mask);

// Wait for the whole block, then tell whether any thread voted true.
bool Barrier(bool vote);

// Wait for every block of the cluster.
void ClusterBarrier();

// Where a block of this cluster has its copy of some shared memory.
void* InBlock(void* shared, int block);

// The pack arrives only when the thread waits for it.
void StartCopy(void* shared, const void* global);
void FinishCopies();

// The GPU that is emulated.
struct Gpu {
  int device = 0;
  int capability = 90;
  int driver_age = 0;
  int shared_bytes = 227 << 10;
  int cluster_blocks = 8;
};
extern Gpu gpu;

// The shared memory that each kernel has asked for.
extern std::map<const void*, size_t> allowed_shared_bytes;

// The number of threads that took the careful path.
extern int64_t careful_threads;

// The number of 128-bit stores.
extern int64_t pack_stores;

}  // namespace emulator

inline void __syncthreads() { emulator::Barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::Barrier(vote != 0) ? 1 : 0; }

template <class Value>
Value __shfl_xor_sync(unsigned /*all lanes*/, Value value, int mask) {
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
inline void __pipeline_memcpy_async(void* shared, const void* global, size_t /*a pack*/) {
  emulator::StartCopy(shared, global);
}
inline void __pipeline_commit() {}
inline void __pipeline_wait_prior(size_t /*none*/) { emulator::FinishCopies(); }
// NOLINTEND(bugprone-reserved-identifier)

#define L2NORM_ON_CAREFUL_PATH() ++emulator::careful_threads

namespace cooperative_groups {
struct this_cluster {
  static void sync() { emulator::ClusterBarrier(); }
  template <class Value>
  static Value* map_shared_rank(Value* shared, int block) {
    return static_cast<Value*>(emulator::InBlock(shared, block));
  }
};
}  // namespace cooperative_groups

template <class Call>
cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, void (*kernel)(Call), const Call& call) {
  emulator::RunGrid(config, reinterpret_cast<const void*>(kernel), [&] { kernel(call); });
  return cudaSuccess;
}

#endif  // L2NORM_EMULATOR_DEVICE_H_
