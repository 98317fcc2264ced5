// The calls of CUDA's runtime and driver that must answer, for other programs than our kernels.
// There are two GPUs, their memory is the host's, and all work is done when a call returns.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kDevices = 2;
constexpr int kMajor = 9;
constexpr size_t kMemory = size_t{8} << 30;
constexpr size_t kAlignment = 256;

thread_local int current_device = 0;
std::atomic<int> allocations = 0;

template <class Value>
cudaError_t Answer(Value* target, Value value) {
  *target = value;
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int stand_in_allocations() { return allocations; }

cudaError_t cudaGetDeviceCount(int* count) { return Answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return Answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return Answer(&current_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return Answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return Answer(version, CUDART_VERSION); }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "no stand-in fails"; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  properties->major = kMajor;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->totalGlobalMem = kMemory;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = kMemory;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  ++allocations;
  return posix_memalign(memory, kAlignment, size) == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* memory) {
  if (memory != nullptr) --allocations;
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** memory, size_t size) { return cudaMalloc(memory, size); }
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind /*kind*/) {
  if (size > 0) std::memmove(target, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t /*stream*/) {
  return cudaMemcpy(target, source, size, kind);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return Answer(stream, cudaStreamPerThread); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  return Answer(status, cudaStreamCaptureStatusNone);
}

CUresult cuDeviceGetCount(int* count) {
  *count = kDevices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, size, "Stand-in");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? kMajor : 0;
  return CUDA_SUCCESS;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
