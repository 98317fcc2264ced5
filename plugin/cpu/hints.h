// Hints to the compiler and to the cache, which each compiler spells in its own way.
#ifndef L2NORM_CPU_HINTS_H_
#define L2NORM_CPU_HINTS_H_

// L2NORM_PREFETCH's `locality` is 3 for the first level of cache, and 2 for the second.
#if defined(__GNUC__) || defined(__clang__)
// With a sanitizer's checks in them, or with vectors spelled out in plain C++, the inlined loops
// take minutes to compile, and grow past the reach of a RISC-V jump.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || \
    defined(HWY_COMPILE_ONLY_EMU128)
#define L2NORM_INLINE_LAMBDA
#else
#define L2NORM_INLINE_LAMBDA __attribute__((always_inline))
#endif
#define L2NORM_PREFETCH(address, to_write, locality) __builtin_prefetch(address, to_write, locality)
#else
#include <intrin.h>
#define L2NORM_INLINE_LAMBDA [[msvc::forceinline]]
#if defined(_M_X64) || defined(_M_IX86)
#define L2NORM_PREFETCH(address, to_write, locality) \
  _mm_prefetch(static_cast<const char*>(address), (locality) == 3 ? _MM_HINT_T0 : _MM_HINT_T1)
#else
#define L2NORM_PREFETCH(address, to_write, locality) __prefetch(address)
#endif
#endif

// GCC would compile a function again for the callers that pass it a constant.
#if defined(__GNUC__) && !defined(__clang__)
#define L2NORM_ONE_COPY __attribute__((noclone))
#else
#define L2NORM_ONE_COPY
#endif

#endif  // L2NORM_CPU_HINTS_H_
