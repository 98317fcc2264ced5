// Launches kernels, and finds out what a launch may ask of the GPU.
#ifndef L2NORM_CUDA_STREAM_CUH_
#define L2NORM_CUDA_STREAM_CUH_

#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/plan.h"
#include "cuda/staged_plan.h"

namespace l2norm::cuda {

// What a block may have without asking.
inline constexpr int kDefaultSharedBytes = 48 << 10;

inline const char* Describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

inline int DeviceAttribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  if (cudaGetDevice(&device) == cudaSuccess) cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// Always the most that there is, since threads with other needs may launch the same kernel.
template <class Call>
cudaError_t AllowAllSharedMemory(void (*kernel)(Call)) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                              cudaFuncAttributeMaxDynamicSharedMemorySize,
                              DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
}

// The limits of the current GPU. If a query fails, so will the launch, which reports it.
template <auto kKernel>
Chip MeasureChip() {
  Chip chip{DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), 1};
  // A GPU that has clusters may be running code that was compiled for one without.
  const auto* kernel = reinterpret_cast<const void*>(kKernel);
  cudaFuncAttributes compiled{};
  if (cudaFuncGetAttributes(&compiled, kernel) != cudaSuccess) return {0, 1};
  if (compiled.ptxVersion < 90 || DeviceAttribute(cudaDevAttrClusterLaunch) == 0) return chip;
  // A small GPU, or a slice of one, has room for fewer blocks than the usual eight.
  const cudaLaunchConfig_t largest{
      dim3(1), dim3(kMaxThreads), static_cast<size_t>(chip.shared_bytes), nullptr, nullptr, 0};
  AllowAllSharedMemory(kKernel);
  cudaOccupancyMaxPotentialClusterSize(&chip.cluster_blocks, kernel, &largest);
  chip.cluster_blocks = std::max(chip.cluster_blocks, 1);
  return chip;
}

// Asks once for each thread and GPU, or again after a failure.
template <auto kKernel>
Chip ChipFor() {
  thread_local int known_device = -1;
  thread_local Chip chip{0, 1};
  int device = 0;
  if (cudaGetDevice(&device) == cudaSuccess && (device != known_device || chip.shared_bytes == 0)) {
    known_device = device;
    chip = MeasureChip<kKernel>();
  }
  return chip;
}

#ifdef __CUDACC__  // The host emulation of the tests has its own.
template <class Call>
cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, void (*kernel)(Call), const Call& call) {
  return cudaLaunchKernelEx(&config, kernel, call);
}
#endif

// Stops at the first launch that fails.
class Stream {
 public:
  explicit Stream(void* stream) : stream_(static_cast<cudaStream_t>(stream)) {}

  // A cluster's blocks lie along the grid's y.
  template <class Call>
  void Launch(void (*kernel)(Call), const Call& call, dim3 grid, unsigned threads,
              size_t shared_bytes, unsigned cluster_blocks = 1) {
    if (status_ == cudaSuccess && shared_bytes > kDefaultSharedBytes) {
      status_ = AllowAllSharedMemory(kernel);
    }
    if (status_ != cudaSuccess) return;
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {1, cluster_blocks, 1};
    const unsigned attributes = cluster_blocks > 1 ? 1 : 0;
    const cudaLaunchConfig_t config{grid,    dim3(threads), shared_bytes,
                                    stream_, &cluster,      attributes};
    status_ = LaunchKernel(config, kernel, call);
  }

  template <class Call>
  void LaunchThreads(void (*kernel)(Call), const Call& call, int64_t threads) {
    constexpr int kThreads = 256;
    Launch(kernel, call, dim3(CeilDiv(threads, kThreads)), kThreads, 0);
  }

  const char* error() const { return Describe(status_); }

 private:
  cudaStream_t stream_;
  cudaError_t status_ = cudaSuccess;
};

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_STREAM_CUH_
