#include "cpu/processor.h"

#include <algorithm>

#if defined(_MSC_VER) && !defined(__clang__)
#define L2NORM_MSVC
#include <intrin.h>
#endif
#ifdef L2NORM_X86
#include <xmmintrin.h>
#endif

namespace l2norm::cpu {

#ifdef L2NORM_X86
namespace {

struct Registers {
  uint32_t eax, ebx, ecx, edx;
};

#ifdef L2NORM_MSVC
Registers Cpuid(uint32_t leaf, uint32_t index = 0) {
  int values[4];
  __cpuidex(values, int(leaf), int(index));
  return {uint32_t(values[0]), uint32_t(values[1]), uint32_t(values[2]), uint32_t(values[3])};
}

uint32_t SavedState() { return static_cast<uint32_t>(_xgetbv(0)); }
#else
Registers Cpuid(uint32_t leaf, uint32_t index = 0) {
  Registers out{};
  asm("cpuid" : "=a"(out.eax), "=b"(out.ebx), "=c"(out.ecx), "=d"(out.edx) : "a"(leaf), "c"(index));
  return out;
}

uint32_t SavedState() {
  uint32_t low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}
#endif

template <class... Bit>
bool HasBits(uint32_t word, Bit... bits) {
  return (((word >> bits) & 1) && ...);
}

enum : uint8_t { kFma = 12, kOsXsave = 27, kAvx = 28, kF16c = 29 };  // of leaf 1, in ECX
enum : uint8_t { kBmi = 3, kAvx2 = 5, kBmi2 = 8 };                   // of leaf 7, in EBX
enum : uint8_t { kAvx512F = 16, kAvx512Dq = 17, kAvx512Cd = 28, kAvx512Bw = 30, kAvx512Vl = 31 };
// The registers that the system saves when it switches threads.
enum : uint8_t { kXmm = 1, kYmm = 2, kMasks = 5, kLowZmm = 6, kHighZmm = 7 };

// Intel and AMD list their caches in the same form, each under its own leaf.
Caches ReadCaches() {
  Caches caches;
  for (const uint32_t leaf : {4U, 0x8000001dU}) {
    if (Cpuid(leaf & 0x80000000U).eax < leaf) continue;
    for (uint32_t index = 0; index < 8; ++index) {
      const auto [kind, shape, sets, unused] = Cpuid(leaf, index);
      const uint32_t type = kind & 31;  // 0 ends the list, and 2 holds only code
      const uint32_t level = kind >> 5 & 7;
      if (type == 0) break;
      if (type == 2) continue;
      const int64_t bytes = (int64_t{sets} + 1) * ((shape >> 22) + 1) * ((shape >> 12 & 1023) + 1) *
                            ((shape & 4095) + 1);
      if (level == 1) caches.first = bytes;
      if (level == 2) caches.second = bytes;
      // A server's last level serves dozens of cores, so one call cannot count on all of it.
      if (level >= 2) caches.last = std::min(bytes, Caches().last);
    }
  }
  return caches;
}

}  // namespace

bool HasAvx2() {
  return Cpuid(0).eax >= 7 && HasBits(Cpuid(1).ecx, kFma, kOsXsave, kAvx, kF16c) &&
         HasBits(SavedState(), kXmm, kYmm) && HasBits(Cpuid(7).ebx, kBmi, kAvx2, kBmi2);
}

bool HasAvx512() {
  return HasAvx2() && HasBits(SavedState(), kMasks, kLowZmm, kHighZmm) &&
         HasBits(Cpuid(7).ebx, kAvx512F, kAvx512Dq, kAvx512Cd, kAvx512Bw, kAvx512Vl);
}
#endif

const Caches& CacheSizes() {
#ifdef L2NORM_X86
  static const Caches caches = ReadCaches();
#else
  static constexpr Caches caches;
#endif
  return caches;
}

#if defined(L2NORM_X86) || defined(L2NORM_ARM64)
namespace {

#if defined(L2NORM_X86)
constexpr FloatMode kDefaultMode = 0x1f80;  // MXCSR with every exception masked
constexpr FloatMode kStatusFlags = 0x3f;
FloatMode ReadMode() { return _mm_getcsr() & ~kStatusFlags; }
void WriteMode(FloatMode mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(L2NORM_MSVC)
constexpr FloatMode kDefaultMode = 0;
constexpr int kFpcr = ARM64_SYSREG(3, 3, 4, 4, 0);
FloatMode ReadMode() { return _ReadStatusReg(kFpcr); }
void WriteMode(FloatMode mode) { _WriteStatusReg(kFpcr, static_cast<int64_t>(mode)); }
#else
constexpr FloatMode kDefaultMode = 0;
FloatMode ReadMode() {
  FloatMode mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void WriteMode(FloatMode mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

}  // namespace

DefaultFloatMode::DefaultFloatMode() : hosts_mode_(ReadMode()) {
  if (hosts_mode_ != kDefaultMode) WriteMode(kDefaultMode);
}

DefaultFloatMode::~DefaultFloatMode() {
  if (hosts_mode_ != kDefaultMode) WriteMode(hosts_mode_);
}
#else
// The standard way, which is slower because it cannot tell that the mode is already right.
DefaultFloatMode::DefaultFloatMode() : hosts_mode_() {
  std::fegetenv(&hosts_mode_);
  std::fesetenv(FE_DFL_ENV);
}

DefaultFloatMode::~DefaultFloatMode() { std::fesetenv(&hosts_mode_); }
#endif

}  // namespace l2norm::cpu
