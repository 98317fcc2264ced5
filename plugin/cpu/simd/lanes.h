// Moves elements between memory and vectors of the working type: float64 for itself, else float32.
#ifndef L2NORM_CPU_SIMD_LANES_H_
#define L2NORM_CPU_SIMD_LANES_H_

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

#include "cpu/call.h"
#include "cpu/hints.h"

namespace l2norm::cpu::L2NORM_ISA {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int64_t kCacheLine = 64;

// Sums and the formula are computed in float64 for every type.
inline constexpr hn::ScalableTag<double> kWide;
using Wide = hn::Vec<decltype(kWide)>;
inline constexpr int64_t kWideLanes = hn::MaxLanes(kWide);

// Whether the processor has instructions that convert float16.
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_NEON_HAVE_F16C && HWY_TARGET != HWY_EMU128)
inline constexpr bool kConvertsFloat16 = true;
#else
inline constexpr bool kConvertsFloat16 = false;
#endif

// Rounds to float32. Highway's portable code would give the largest number in place of infinity.
template <class Tag>
HWY_INLINE hn::Vec<Tag> Demote(Tag tag, Wide values) {
#if HWY_TARGET == HWY_EMU128
  auto floats = hn::Zero(tag);
  for (int64_t i = 0; i < kWideLanes; ++i) floats.raw[i] = static_cast<float>(values.raw[i]);
  return floats;
#else
  return hn::DemoteTo(tag, values);
#endif
}

// How much of a vector an access covers: Whole, Streamed, or a count of leading lanes.
struct Whole {};
struct Streamed : Whole {};   // whole and aligned, and stored past the cache
struct Following : Whole {};  // shares the prefetch of a vector before it

// A whole vector that ends where its span does, of which only the last `count` lanes are new.
struct Overlapping {
  int64_t count;
};

// Without masked loads, part of a vector takes a cascade of branches.
inline constexpr bool kHasMasks = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;

// One prefetch serves a whole cache line.
template <class Extent>
inline constexpr bool kPrefetches = !std::is_base_of_v<Following, Extent>;

enum Cache : uint8_t { kL2 = 2, kL1 = 3 };

// By address, not by pointer: the target may lie past the tensor's end.
template <Cache kCache, bool kToWrite = false, class T>
HWY_INLINE void Prefetch(const T* tensor, int64_t at) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor) + at * sizeof(T);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  L2NORM_PREFETCH(reinterpret_cast<const void*>(address), kToWrite, kCache);
}

template <class T>
struct Lanes {
  using Work = std::conditional_t<std::is_same_v<T, double>, double, float>;
  static constexpr hn::ScalableTag<Work> kTag{};
  using Vector = hn::Vec<decltype(kTag)>;
  static constexpr int64_t kCount = hn::MaxLanes(kTag);

  // Highway streams 16 bytes at least, even from a shorter vector.
  static constexpr bool kCanStream = HWY_ARCH_X86 && kCount * sizeof(T) >= 16;
  using StreamedIfAble = std::conditional_t<kCanStream, Streamed, Whole>;

  // How many vectors share a prefetch and a turn of the loop.
  static constexpr int64_t kGroup = HWY_ARCH_ARM ? 4 : 2 * kCount * sizeof(T) == kCacheLine ? 2 : 1;
  // The extent of every second whole vector.
  using Second = std::conditional_t<kGroup == 1, Whole, Following>;

  // Lanes that `extent` leaves out are zero. Elements may lie at any byte address.
  template <class Extent>
  static HWY_INLINE Vector Load(const void* from, Extent extent) {
    hn::Vec<decltype(kByteTag)> stored;
    if constexpr (std::is_integral_v<Extent>) {
      stored = hn::LoadN(kByteTag, static_cast<const uint8_t*>(from), extent * sizeof(T));
    } else {
      stored = hn::LoadU(kByteTag, static_cast<const uint8_t*>(from));
    }
    if constexpr (std::is_same_v<T, hwy::float16_t> && !kConvertsFloat16) {
      // Without such instructions, Highway reads infinity and NaN as numbers from 65536 up.
      const Vector values = hn::PromoteTo(kTag, hn::BitCast(kElementTag, stored));
      const auto is_special = hn::Abs(values) >= hn::Set(kTag, 65536);
      return hn::Or(values, hn::IfThenElseZero(is_special, hn::Inf(kTag)));
    } else if constexpr (sizeof(T) == 2) {
      return hn::PromoteTo(kTag, hn::BitCast(kElementTag, stored));
    } else if constexpr (sizeof(T) == 1) {
      const hn::RebindToSigned<decltype(kTag)> integers;
      return hn::ConvertTo(kTag, hn::PromoteTo(integers, hn::BitCast(kElementTag, stored)));
    } else {
      return hn::BitCast(kTag, stored);
    }
  }

  static HWY_INLINE Vector Load(const void* from, Overlapping extent) {
    return hn::IfThenZeroElse(hn::FirstN(kTag, kCount - extent.count), Load(from, Whole{}));
  }

  // Calls read(index, extent), or with an Overlapping vector where that is cheaper. The span must
  // hold a whole vector.
  template <class Extent, class Read>
  static HWY_INLINE void ReadBackwards(int64_t index, Extent extent, const Read& read) {
    if constexpr (std::is_integral_v<Extent> && !kHasMasks) {
      read(index + extent - kCount, Overlapping{extent});
    } else {
      read(index, extent);
    }
  }

  template <class Extent>
  static HWY_INLINE void Store(Vector values, void* to, Extent extent) {
    if constexpr (std::is_integral_v<Extent>) {
      hn::StoreN(Narrow(values), kByteTag, static_cast<uint8_t*>(to), extent * sizeof(T));
    } else if constexpr (std::is_same_v<Extent, Streamed>) {
      hn::Stream(Narrow(values), kByteTag, static_cast<uint8_t*>(to));
    } else {
      hn::StoreU(Narrow(values), kByteTag, static_cast<uint8_t*>(to));
    }
  }

  // Calls visit(index, extent) for each vector of [begin, end).
  template <class Visit>
  static HWY_INLINE void ForEach(int64_t begin, int64_t end, const Visit& visit) {
    const int64_t rest = (end - begin) & (kCount - 1);
    const int64_t whole_end = end - rest;
    for (int64_t index = begin; index != whole_end; index += kCount) visit(index, Whole{});
    if (rest != 0) visit(whole_end, rest);
  }

  // As ForEach, but a group at a time.
  template <class Visit>
  static HWY_INLINE void ByLines(int64_t begin, int64_t end, const Visit& visit) {
    for (; kGroup > 1 && begin + kGroup * kCount <= end; begin += kGroup * kCount) {
      visit(begin, Whole{});
      HWY_UNROLL(3)
      for (int64_t i = 1; i < kGroup; ++i) visit(begin + i * kCount, Following{});
    }
    if constexpr (kGroup == 2) {
      if (begin + kCount <= end) {
        visit(begin, Whole{});
        begin += kCount;
      }
      if (begin < end) visit(begin, end - begin);
    } else {
      ForEach(begin, end, visit);
    }
  }

 private:
  static constexpr hn::Rebind<T, hn::ScalableTag<Work>> kElementTag{};
  // Bytes, because Highway reads part of a vector through a pointer to its lane type.
  static constexpr hn::Repartition<uint8_t, hn::Rebind<T, hn::ScalableTag<Work>>> kByteTag{};

  static HWY_INLINE auto Narrow(Vector values) {
    if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
      // Rounds to nearest in two instructions, ties away from zero. NaN stays NaN, because one
      // that comes from bfloat16 inputs or from the processor has no low bits to carry.
      const hn::ScalableTag<uint32_t> words;
      const hn::ScalableTag<uint16_t> halves;
      const auto rounded =
          hn::BitCast(halves, hn::Add(hn::BitCast(words, values), hn::Set(words, 0x8000)));
      return hn::BitCast(kByteTag, hn::LowerHalf(hn::ConcatOdd(halves, rounded, rounded)));
    } else if constexpr (std::is_same_v<T, hwy::float16_t>) {
      return hn::BitCast(kByteTag, hn::DemoteTo(kElementTag, values));
    } else {
      return hn::BitCast(kByteTag, values);
    }
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_LANES_H_
