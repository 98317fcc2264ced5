// What differs between processors: their instruction sets, caches and floating-point modes.
#ifndef L2NORM_CPU_PROCESSOR_H_
#define L2NORM_CPU_PROCESSOR_H_

#include <cfenv>
#include <cstdint>

#if (defined(__x86_64__) || defined(_M_X64)) && !defined(_M_ARM64EC)
#define L2NORM_X86
#elif defined(__aarch64__) || defined(_M_ARM64)
#define L2NORM_ARM64
#endif

namespace l2norm::cpu {

#ifdef L2NORM_X86
// Whether the processor and the system support all that cmake/Compiler.cmake enables for that set.
bool HasAvx2();
bool HasAvx512();
#endif

// Sizes in bytes. The defaults stand in where the processor does not tell.
struct Caches {
  int64_t first = int64_t{48} << 10;
  int64_t second = int64_t{1} << 20;
  int64_t last = int64_t{32} << 20;
};

const Caches& CacheSizes();

#if defined(L2NORM_X86) || defined(L2NORM_ARM64)
using FloatMode = uint64_t;
#else
using FloatMode = std::fenv_t;
#endif

// Rounds to nearest and keeps subnormals while it lives, whatever the host has set on this thread.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  ~DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  FloatMode hosts_mode_;
};

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_PROCESSOR_H_
