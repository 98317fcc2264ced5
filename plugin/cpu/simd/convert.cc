#include "cpu/simd/convert.h"

#include <algorithm>

namespace l2norm::cpu::L2NORM_ISA {
namespace {

template <class From, class To>
void Convert(const Copy& copy, const Unaligned<From>* from, Unaligned<To>* to) {
  using In = Lanes<From>;
  const bool is_dense = copy.from_pitch == copy.length && copy.to_pitch == copy.length;
  const int64_t rows = is_dense ? 1 : copy.rows;
  const int64_t length = is_dense ? copy.rows * copy.length : copy.length;
  for (int64_t row = 0; row < rows; ++row) {
    const Unaligned<From>* source = from + row * copy.from_pitch;
    Unaligned<To>* target = to + row * copy.to_pitch;
    In::ForEach(0, length, [&](int64_t at, auto extent) L2NORM_INLINE_LAMBDA {
      const auto values = In::Load(source + at, extent);
      if constexpr (std::is_same_v<typename In::Work, typename Lanes<To>::Work>) {
        Lanes<To>::Store(values, target + at, extent);
      } else if constexpr (std::is_integral_v<decltype(extent)>) {
        Lanes<To>::Store(hn::PromoteLowerTo(kWide, values), target + at,
                         std::min(extent, kWideLanes));
        if (extent <= kWideLanes) return;
        Lanes<To>::Store(hn::PromoteUpperTo(kWide, values), target + at + kWideLanes,
                         extent - kWideLanes);
      } else {
        Lanes<To>::Store(hn::PromoteLowerTo(kWide, values), target + at, extent);
        Lanes<To>::Store(hn::PromoteUpperTo(kWide, values), target + at + kWideLanes, extent);
      }
    });
  }
}

}  // namespace

template <class Work>
void WidenRows(const Copy& copy, int32_t type, const void* from, Work* to) {
  WithInputType(type, [&](auto element) {
    using T = decltype(element);
    if constexpr (kBuildsCosine && sizeof(T) <= sizeof(Work)) {
      Convert(copy, static_cast<const Unaligned<T>*>(from), reinterpret_cast<Unaligned<Work>*>(to));
    }
  });
}

template <class Work>
void NarrowRows(const Copy& copy, const Work* from, int32_t type, void* to) {
  WithElementType(type, [&](auto element) {
    using T = decltype(element);
    if constexpr (kBuildsCosine && std::is_same_v<typename Lanes<T>::Work, Work>) {
      Convert(copy, reinterpret_cast<const Unaligned<Work>*>(from), static_cast<Unaligned<T>*>(to));
    }
  });
}

template void WidenRows(const Copy&, int32_t, const void*, float*);
template void WidenRows(const Copy&, int32_t, const void*, double*);
template void NarrowRows(const Copy&, const float*, int32_t, void*);
template void NarrowRows(const Copy&, const double*, int32_t, void*);

}  // namespace l2norm::cpu::L2NORM_ISA
