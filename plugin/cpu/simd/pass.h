// The arithmetic on elements, for one type, direction and presence of a scale. The layouts
// (rows.h, columns.h) decide which elements meet in a vector.
#ifndef L2NORM_CPU_SIMD_PASS_H_
#define L2NORM_CPU_SIMD_PASS_H_

#include <algorithm>

#include "cpu/call.h"
#include "cpu/processor.h"
#include "cpu/simd/levels.h"
#include "cpu/simd/widened.h"

namespace l2norm::cpu::L2NORM_ISA {

// How a tensor is cut up changes no bit of y or dx, but it would change dS.
inline Caches CachesFor(const Call& call) {
  return call.dscale == nullptr ? CacheSizes() : Caches();
}

// The rows that are worked on together: `count` of them, the first at element `offset`.
struct Block {
  int64_t offset;
  int64_t count;
};

// What a careful row has in place of the two plain factors. Only float64 has levels.
enum CarefulFactor : uint8_t { kInverse, kProjection, kXLevel, kDyLevel, kUndoingRoot };

// Where the factors of a block's rows are. A careful row has a negative `inverse`.
template <class Work, int64_t kRows>
struct FactorsView {
  const Work* inverse;
  const Work* projection;
  const double (*careful)[kRows];
  int64_t first;

  HWY_INLINE const double* Careful(CarefulFactor factor, int64_t row) const {
    return careful[factor] + first + row;
  }
};

template <class T, bool kIsBackward, bool kIsScaled>
struct Pass {
  using Type = T;
  using Element = Unaligned<T>;
  using Io = Lanes<T>;
  using Work = typename Io::Work;
  using Vector = typename Io::Vector;
  using OfWork = Pass<Work, kIsBackward, kIsScaled>;
  static constexpr bool kBackward = kIsBackward;
  static constexpr bool kScaled = kIsScaled;
  static constexpr bool kWidens = sizeof(Work) == 4;
  static constexpr bool kTight = !kBackward && sizeof(T) > 2;  // see Summation
  static constexpr int kMoments = kBackward ? 2 : 1;
  static constexpr int kCarefulFactors =
      kWidens ? kMoments : 1 + (kBackward ? kUndoingRoot : kXLevel);
  static constexpr int64_t kLine = kCacheLine / sizeof(T);
  // The processor's own prefetching stops at the end of a page.
  static constexpr int64_t kPage = 4096 / sizeof(T);
  static constexpr int64_t kInputBytes = sizeof(T) * (kBackward ? 2 : 1);
  static constexpr int64_t kBytes = kInputBytes + sizeof(T);  // in all tensors

  const Element* dy;
  const Element* x;
  const Element* scale;
  Element* out;
  int64_t scale_stride;
  bool is_large;
  bool may_stream;

  // An output of `streamed_bytes` or more is stored past the cache, which saves reading it first.
  HWY_NOINLINE Pass(const Call& call, int64_t streamed_bytes)
      : dy(static_cast<const Element*>(call.dy)),
        x(static_cast<const Element*>(call.x)),
        scale(static_cast<const Element*>(call.scale)),
        out(static_cast<Element*>(call.out)),
        scale_stride(call.problem.scale_count > 1 ? 1 : 0),
        is_large(ElementCount(call.problem) >= streamed_bytes / int64_t{sizeof(T)}),
        // Streaming regroups lanes by address, which would change how dS is summed. It needs
        // aligned elements, and saves nothing on an output that was just read as an input.
        may_stream(Io::kCanStream && is_large && call.dscale == nullptr && out != x && out != dy &&
                   reinterpret_cast<uintptr_t>(out) % sizeof(T) == 0) {}

  static HWY_INLINE Vector Zero() { return hn::Zero(Io::kTag); }

  // The tensors from element `at` on, and the scale from `position` on.
  HWY_INLINE Pass From(int64_t at, int64_t position) const {
    Pass later = *this;
    later.x += at;
    later.out += at;
    if constexpr (kBackward) later.dy += at;
    if constexpr (kScaled) later.scale += position & -scale_stride;
    return later;
  }

  // The scale of one position along the normalised axes, in every lane.
  HWY_INLINE Vector ScaleAt(int64_t position) const {
    if constexpr (!kScaled) return Zero();
    return hn::Set(Io::kTag, scale[position * scale_stride].template As<Work>());
  }

  // The scales of a vector of positions. A scale of one value must be a vector of copies.
  template <class Extent>
  HWY_INLINE Vector ScalesFrom(int64_t position, Extent extent) const {
    if constexpr (!kScaled) return Zero();
    return Io::Load(scale + (position & -scale_stride), extent);
  }

  // `convert` loads values in the type of the sums.
  template <class Sum, class Extent, class Convert = Unchanged>
  HWY_INLINE void Accumulate(Moments<Sum, kMoments>& moments, int64_t at, Extent extent,
                             Vector scales, Convert convert = {}) const {
    const Sum values = convert.Load(x + at, extent);
    moments.of[kSquares] = hn::MulAdd(values, values, moments.of[kSquares]);
    if constexpr (kBackward) {
      const Sum upstream = Scaled(convert.Load(dy + at, extent), convert(scales));
      moments.of[kDot] = hn::MulAdd(upstream, values, moments.of[kDot]);
    }
  }

  // The careful path's first sums. In float64 they are of magnitudes, and choose the levels.
  template <class Extent, class Convert>
  HWY_INLINE void AccumulateCarefully(Moments<Wide, kMoments>& moments, int64_t at, Extent extent,
                                      Vector scales, Convert convert) const {
    if constexpr (kWidens) {
      Accumulate(moments, at, extent, scales, convert);
    } else {
      moments.of[kSquares] += hn::Abs(Io::Load(x + at, extent));
      if constexpr (kBackward) {
        const Wide upstream = Io::Load(dy + at, extent);
        moments.of[kDot] += kScaled ? RoughRoot(upstream, scales) : hn::Abs(upstream);
      }
    }
  }

  template <class Extent, class Factor>
  HWY_INLINE void AccumulateLevelled(Moments<Wide, kMoments>& moments, int64_t at, Extent extent,
                                     Vector scales, const Factor& factor) const {
    const Wide values = Io::Load(x + at, extent) * factor(kXLevel, 0);
    moments.of[kSquares] = hn::MulAdd(values, values, moments.of[kSquares]);
    if constexpr (kBackward) {
      const Wide upstream = Levelled(Io::Load(dy + at, extent), scales, factor);
      moments.of[kDot] = hn::MulAdd(upstream, values, moments.of[kDot]);
    }
  }

  template <class Values>
  struct Result {
    Values out;    // y or dx
    Values terms;  // of dS
  };

  template <class Values, class Extent, class Convert = Unchanged>
  HWY_INLINE Result<Values> Apply(int64_t at, Extent extent, Values inverse, Values projection,
                                  Vector scales, Convert convert = {}) const {
    const Values values = convert.Load(x + at, extent);
    const Values y = hn::Mul(values, inverse);
    if constexpr (kBackward) {
      const Values upstream = convert.Load(dy + at, extent);
      const Values across = hn::NegMulAdd(values, projection, Scaled(upstream, convert(scales)));
      return {hn::Mul(across, inverse), hn::Mul(upstream, y)};
    } else {
      return {Scaled(y, convert(scales)), y};
    }
  }

  // factor(which, lane) gives a CarefulFactor of the vector's rows, from that lane on.
  template <class Extent, class Factor>
  HWY_INLINE Result<Vector> ApplyCarefully(int64_t at, Extent extent, Vector scales,
                                           const Factor& factor) const {
    if constexpr (kWidens) {
      const auto half = [&](int64_t lane, auto widen) L2NORM_INLINE_LAMBDA {
        return Apply(at, extent, factor(kInverse, lane),
                     factor(kBackward ? kProjection : kInverse, lane), scales, widen);
      };
      const Result<Wide> lower = half(0, kLowerHalf);
      const Result<Wide> upper = half(kWideLanes, kUpperHalf);
      return {Narrowed(lower.out, upper.out), Narrowed(lower.terms, upper.terms)};
    } else {
      const Wide values = Io::Load(x + at, extent) * factor(kXLevel, 0);
      const Wide y = values * factor(kInverse, 0);
      if constexpr (kBackward) {
        const Wide upstream = Io::Load(dy + at, extent);
        const Wide across =
            hn::NegMulAdd(values, factor(kProjection, 0), Levelled(upstream, scales, factor));
        const Wide root = factor(kUndoingRoot, 0);
        return {across * factor(kInverse, 0) * root * root, upstream * y};
      } else {
        return {Scaled(y, scales), y};
      }
    }
  }

  // How many elements lie between this one of the output and the start of a cache line.
  HWY_INLINE int64_t ToLine(int64_t at) const {
    return -(reinterpret_cast<uintptr_t>(out) / sizeof(T) + at) % kLine;
  }

  template <Cache kCache>
  HWY_INLINE void PrefetchInputs(int64_t at) const {
    Prefetch<kCache>(x, at);
    if constexpr (kBackward) Prefetch<kCache>(dy, at);
  }

 private:
  template <class Factor>
  static HWY_INLINE Wide Levelled(Wide upstream, Wide scales, const Factor& factor) {
    const Wide level = factor(kDyLevel, 0);
    return kScaled ? LevelledProduct(upstream, scales, level) : upstream * level;
  }

  template <class Values>
  static HWY_INLINE Values Scaled(Values values, Values scales) {
    return kScaled ? hn::Mul(values, scales) : values;
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_PASS_H_
