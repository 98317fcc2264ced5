// The arithmetic on elements, for one type, direction and presence of a scale. The layouts
// (rows.h, columns.h) decide which elements meet in a vector.
#ifndef L2NORM_CPU_SIMD_PASS_H_
#define L2NORM_CPU_SIMD_PASS_H_

#include <algorithm>

#include "cpu/call.h"
#include "cpu/simd/widened.h"

namespace l2norm::cpu::L2NORM_ISA {

// Short spans stream only if they are whole cache lines: partial lines cost more than is saved.
inline constexpr int64_t kRaggedStreamBytes = 1024;

// The rows that are worked on together: `count` of them, the first at element `offset`.
struct Block {
  int64_t offset;
  int64_t count;
};

struct WidePair {
  Wide lower;
  Wide upper;
};

// What the fast path has in place of Widen.
struct Unchanged {
  template <class Values>
  HWY_INLINE Values operator()(Values values) const {
    return values;
  }

  template <class T, class Extent>
  HWY_INLINE auto Load(const Unaligned<T>* from, Extent extent) const {
    return Lanes<T>::Load(from, extent);
  }
};

// How a span is stored. Careful rows are computed in float64 (widened.h), and go to the cache.
enum Writing : uint8_t { kCached, kStreamed, kCareful };

// Where the factors of a block's rows are. A careful row has a negative `inverse`.
template <class Work>
struct FactorsView {
  const Work* inverse;
  const Work* projection;
  const double* wide_inverse;
  const double* wide_projection;
};

template <class T, bool kIsBackward, bool kIsScaled>
struct Pass {
  using Type = T;
  using Element = Unaligned<T>;
  using Io = Lanes<T>;
  using Work = typename Io::Work;
  using Vector = typename Io::Vector;
  static constexpr bool kBackward = kIsBackward;
  static constexpr bool kScaled = kIsScaled;
  static constexpr bool kWidens = sizeof(Work) == 4;
  static constexpr int kMoments = kBackward ? 2 : 1;
  static constexpr int64_t kInputBytes = sizeof(T) * (kBackward ? 2 : 1);

  const Element* dy;
  const Element* x;
  const Element* scale;
  Element* out;
  int64_t scale_stride;
  bool is_large;
  bool may_stream;

  // An output of `streamed_bytes` or more is stored past the cache, which saves reading it first.
  Pass(const Call& call, int64_t streamed_bytes)
      : dy(static_cast<const Element*>(call.dy)),
        x(static_cast<const Element*>(call.x)),
        scale(static_cast<const Element*>(call.scale)),
        out(static_cast<Element*>(call.out)),
        scale_stride(call.problem.scale_count > 1 ? 1 : 0),
        is_large(ElementCount(call.problem) >= streamed_bytes / int64_t{sizeof(T)}),
        // Streaming regroups lanes by address, which would change how dS is summed. It needs
        // aligned elements, and saves nothing on an output that was just read as an input.
        may_stream(HWY_ARCH_X86 && is_large && call.dscale == nullptr && out != x && out != dy &&
                   reinterpret_cast<uintptr_t>(out) % sizeof(T) == 0) {}

  static HWY_INLINE Vector Zero() { return hn::Zero(Io::kTag); }

  // The scale of one position along the normalised axes, in every lane.
  HWY_INLINE Vector ScaleAt(int64_t position) const {
    if constexpr (!kScaled) return Zero();
    return hn::Set(Io::kTag, scale[position * scale_stride].template As<Work>());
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

  // The factors are those of the vector's lower and upper half.
  template <class Extent>
  HWY_INLINE Result<Vector> ApplyCarefully(int64_t at, Extent extent, const WidePair& inverse,
                                           const WidePair& projection, Vector scales) const {
    const Result<Wide> lower =
        Apply(at, extent, inverse.lower, projection.lower, scales, kLowerHalf);
    const Result<Wide> upper =
        Apply(at, extent, inverse.upper, projection.upper, scales, kUpperHalf);
    return {Narrowed(lower.out, upper.out), Narrowed(lower.terms, upper.terms)};
  }

  // Calls write(index, extent) for each vector of the `count` elements at `offset`.
  template <bool kStreams, class WriteVector>
  HWY_INLINE void WriteSpan(int64_t offset, int64_t count, const WriteVector& write) const {
    int64_t end = 0;
    if constexpr (kStreams) {
      constexpr int64_t kLine = kCacheLine / sizeof(T);
      const int64_t head = -(reinterpret_cast<uintptr_t>(out + offset) / sizeof(T)) % kLine;
      Io::ForEach(0, std::min(head, count), write);
      end = count < head ? count : count - ((count - head) & (kLine - 1));
      for (int64_t index = head; index < end; index += Io::kCount) write(index, Streamed{});
    }
    Io::ByLines(end, count, write);
  }

  // Whether output spans that start at multiples of `pitch` start on cache lines.
  bool HasWholeLines(int64_t pitch) const {
    return (reinterpret_cast<uintptr_t>(out) | pitch * sizeof(T)) % kCacheLine == 0;
  }

  bool StreamsSpans(int64_t count, int64_t pitch) const {
    return may_stream && (HasWholeLines(pitch) || count >= kRaggedStreamBytes / int64_t{sizeof(T)});
  }

  template <Cache kCache>
  HWY_INLINE void PrefetchInputs(int64_t at) const {
    Prefetch<kCache>(x, at);
    if constexpr (kBackward) Prefetch<kCache>(dy, at);
  }

 private:
  template <class Values>
  static HWY_INLINE Values Scaled(Values values, Values scales) {
    return kScaled ? hn::Mul(values, scales) : values;
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_PASS_H_
