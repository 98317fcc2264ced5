// The arithmetic on elements, for one type, direction and presence of a scale. The layouts
// (rows.h, columns.h) decide which elements meet in a vector.
#ifndef L2NORM_CPU_SIMD_PASS_H_
#define L2NORM_CPU_SIMD_PASS_H_

#include <algorithm>

#include "cpu/call.h"
#include "cpu/simd/measure.h"

namespace l2norm::cpu::L2NORM_ISA {

// An output this large would leave the cache before it is read, so it is stored past the cache,
// which saves reading it first.
inline constexpr int64_t kStreamedBytes = int64_t{20} << 20;
// Shorter spans stream only if they are whole cache lines: partial lines cost more than is saved.
inline constexpr int64_t kRaggedStreamBytes = 1024;

// The rows that are worked on together: `count` of them, the first at element `offset`.
struct Block {
  int64_t offset;
  int64_t count;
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
  static constexpr int kMoments = kBackward ? 2 : 1;
  static constexpr int64_t kInputBytes = sizeof(T) * (kBackward ? 2 : 1);

  const Element* dy;
  const Element* x;
  const Element* scale;
  Element* out;
  int64_t scale_stride;
  bool is_large;
  bool may_stream;

  explicit Pass(const Call& call)
      : dy(static_cast<const Element*>(call.dy)),
        x(static_cast<const Element*>(call.x)),
        scale(static_cast<const Element*>(call.scale)),
        out(static_cast<Element*>(call.out)),
        scale_stride(call.problem.scale_count > 1 ? 1 : 0),
        is_large(ElementCount(call.problem) >= kStreamedBytes / int64_t{sizeof(T)}),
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

  template <class Extent>
  HWY_INLINE void Accumulate(Moments<Vector, kMoments>& moments, int64_t at, Extent extent,
                             Vector scales) const {
    const Vector values = Io::Load(x + at, extent);
    moments.of[kSquares] = hn::MulAdd(values, values, moments.of[kSquares]);
    if constexpr (kBackward) {
      moments.of[kDot] =
          hn::MulAdd(Scaled(Io::Load(dy + at, extent), scales), values, moments.of[kDot]);
    }
  }

  // Stores y or dx, and returns the terms of dS.
  template <class Extent>
  HWY_INLINE Vector Write(int64_t at, Extent extent, Vector inverse, Vector projection,
                          Vector scales) const {
    const Vector values = Io::Load(x + at, extent);
    const Vector y = hn::Mul(values, inverse);
    if constexpr (kBackward) {
      const Vector upstream = Io::Load(dy + at, extent);
      const Vector across = hn::NegMulAdd(values, projection, Scaled(upstream, scales));
      Io::Store(hn::Mul(across, inverse), out + at, extent);
      return hn::Mul(upstream, y);
    } else {
      Io::Store(Scaled(y, scales), out + at, extent);
      return Zero();
    }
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
    Io::ForEach(end, count, write);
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
  static HWY_INLINE Vector Scaled(Vector values, Vector scales) {
    return kScaled ? hn::Mul(values, scales) : values;
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_PASS_H_
