// The calls of CUDA's runtime that the launcher makes, answered for the emulated GPU.
#include "device.h"

using emulator::gpu;

cudaError_t cudaMemsetAsync(void* target, int value, size_t count, cudaStream_t /*stream*/) {
  std::memset(target, value, count);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = gpu.device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const std::map<cudaDeviceAttr, int> values{
      {cudaDevAttrComputeCapabilityMajor, gpu.capability / 10},
      {cudaDevAttrComputeCapabilityMinor, gpu.capability % 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.shared_bytes},
      {cudaDevAttrClusterLaunch, gpu.cluster_blocks > 1 ? 1 : 0}};
  *value = values.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION - 10 * gpu.driver_age;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  attributes->ptxVersion = gpu.capability;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*shared memory*/,
                                 int bytes) {
  emulator::allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, const void* /*kernel*/,
                                                 const cudaLaunchConfig_t* /*config*/) {
  *blocks = gpu.cluster_blocks;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return "no emulated call fails"; }

// Changes to another GPU, such as 86, with a driver that many minor versions behind the toolkit.
extern "C" void emulator_pretend(int capability, int driver_age, int shared_kilobytes,
                                 int cluster_blocks) {
  gpu = {gpu.device + 1, capability, driver_age, shared_kilobytes << 10, cluster_blocks};
  emulator::allowed_shared_bytes.clear();
}
