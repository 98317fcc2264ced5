#include "tensorrt/registry.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>
#include <string>

namespace l2norm::trt {
namespace {

// The handle stays open, so that the registry outlives this library.
nvinfer1::IPluginRegistry* RegistryOf(const std::string& library, int flags) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | flags);
  if (handle == nullptr) return nullptr;
  auto* version = reinterpret_cast<int32_t (*)()>(dlsym(handle, "getInferLibVersion"));
  auto* registry =
      reinterpret_cast<nvinfer1::IPluginRegistry* (*)()>(dlsym(handle, "getPluginRegistry"));
  if (version == nullptr || registry == nullptr) return nullptr;
  return Fits(version() / 10000, version() / 100 % 100) ? registry() : nullptr;
}

bool IsInTensorRt(void* address) {
  Dl_info caller{};
  if (dladdr(address, &caller) == 0) return false;
  void* handle = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  // dlsym also searches the libraries that the caller depends on.
  Dl_info owner{};
  const bool found = dladdr(dlsym(handle, "getInferLibVersion"), &owner) != 0;
  dlclose(handle);
  return found && owner.dli_fbase == caller.dli_fbase;
}

}  // namespace

bool IsCalledByTensorRt() {
  std::array<void*, 32> callers{};
  const int count = backtrace(callers.data(), callers.size());
  return std::any_of(callers.begin(), callers.begin() + count, IsInTensorRt);
}

bool Fits(int32_t major, int32_t minor) {
  // TensorRT-RTX has version numbers of its own.
  return major == NV_TENSORRT_MAJOR || (NV_TENSORRT_MAJOR == 11 && major == 1 && minor == 7);
}

std::vector<nvinfer1::IPluginRegistry*> FindRegistries() {
  const std::string suffix = ".so." + std::to_string(NV_TENSORRT_MAJOR);
  const std::string full = "libnvinfer" + suffix;
  std::vector<nvinfer1::IPluginRegistry*> registries;
  const auto add = [&](const std::string& library, int flags) {
    if (auto* registry = RegistryOf(library, flags)) registries.push_back(registry);
  };
  add(full, RTLD_NOLOAD);
  add("libnvinfer_lean" + suffix, RTLD_NOLOAD);
  add("libtensorrt_rtx.so.1", RTLD_NOLOAD);
  // Under LD_PRELOAD, the host may load TensorRT later.
  if (registries.empty()) add(full, 0);
  return registries;
}

}  // namespace l2norm::trt
