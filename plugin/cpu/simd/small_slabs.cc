#include "cpu/simd/small_slabs.h"

#include <algorithm>
#include <array>

#include "cpu/simd/lanes.h"

namespace l2norm::cpu::L2NORM_ISA {
namespace {

constexpr int64_t kBatchBytes = 8192;
constexpr int64_t kLargestSlabBytes = 4096;
constexpr int64_t kFewestSlabs = 8;

// Moves a batch between a tensor, where it is count x size, and a buffer, where it is size x count.
// It goes in square tiles whose sides are 16 bytes.
template <class Bits>
class Transposer {
 public:
  using Element = Unaligned<Bits>;

  Transposer(int64_t count, int64_t size) : count_(count), size_(size) {}

  void Gather(const Element* tensor, Element* buffer) const { Move<true>(tensor, buffer); }
  void Scatter(const Element* buffer, Element* tensor) const { Move<false>(buffer, tensor); }

 private:
  static constexpr int64_t kSide = 16 / sizeof(Bits);
  static constexpr int64_t kLine = kCacheLine / sizeof(Bits);

  // Moves the first `loaded` lines of a tile into the first `stored` lines of its transpose.
  static HWY_INLINE void MoveTile(const Element* from, int64_t from_pitch, int64_t loaded,
                                  Element* to, int64_t to_pitch, int64_t stored) {
    const hn::Full128<Bits> tag;
    const hn::Full128<uint8_t> bytes;
    std::array<hn::Vec128<Bits>, kSide> lines;
    for (int64_t i = 0; i < kSide; ++i) {
      const Element* line = from + std::min(i, loaded - 1) * from_pitch;
      lines[i] = hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(line)));
    }
    for (int64_t step = 1; step < kSide; step *= 2) {
      const auto old = lines;
      for (int64_t i = 0; i < kSide / 2; ++i) {
        lines[2 * i] = hn::InterleaveLower(tag, old[i], old[i + kSide / 2]);
        lines[2 * i + 1] = hn::InterleaveUpper(tag, old[i], old[i + kSide / 2]);
      }
    }
    for (int64_t i = 0; i < kSide; ++i) {
      auto* line = reinterpret_cast<uint8_t*>(to + i * to_pitch);
      if (i < stored) hn::StoreU(hn::BitCast(bytes, lines[i]), bytes, line);
    }
  }

  // Points and quaternions go a whole vector of slabs at a time. Returns how many it moved.
  template <bool kGathers, int64_t kSize>
  HWY_INLINE int64_t MoveInterleaved(const Element* from, Element* to) const {
    const hn::ScalableTag<Bits> tag;
    constexpr int64_t kLanes = hn::MaxLanes(tag);
    const int64_t count = count_;
    const auto* source = reinterpret_cast<const Bits*>(from);
    auto* target = reinterpret_cast<Bits*>(to);
    int64_t slab = 0;
    for (; slab + kLanes <= count; slab += kLanes) {
      for (int64_t ahead = 0; ahead < kSize * kLanes; ahead += kLine) {
        Prefetch<kL1>(kGathers ? from : to, (count + slab) * kSize + ahead);
      }
      hn::Vec<decltype(tag)> v[kSize];
      if constexpr (kGathers) {
        const Bits* slabs = source + slab * kSize;
        if constexpr (kSize == 2) hn::LoadInterleaved2(tag, slabs, v[0], v[1]);
        if constexpr (kSize == 3) hn::LoadInterleaved3(tag, slabs, v[0], v[1], v[2]);
        if constexpr (kSize == 4) hn::LoadInterleaved4(tag, slabs, v[0], v[1], v[2], v[3]);
        for (int64_t i = 0; i < kSize; ++i) hn::StoreU(v[i], tag, target + i * count + slab);
      } else {
        Bits* slabs = target + slab * kSize;
        for (int64_t i = 0; i < kSize; ++i) v[i] = hn::LoadU(tag, source + i * count + slab);
        if constexpr (kSize == 2) hn::StoreInterleaved2(v[0], v[1], tag, slabs);
        if constexpr (kSize == 3) hn::StoreInterleaved3(v[0], v[1], v[2], tag, slabs);
        if constexpr (kSize == 4) hn::StoreInterleaved4(v[0], v[1], v[2], v[3], tag, slabs);
      }
    }
    return slab;
  }

  template <bool kGathers>
  void Move(const Element* from, Element* to) const {
    const int64_t count = count_;
    const int64_t size = size_;
    const auto move = [&](int64_t slab, int64_t i, int64_t lines) L2NORM_INLINE_LAMBDA {
      const int64_t in_tensor = slab * size + i;
      const int64_t in_buffer = i * count + slab;
      // The hardware does not follow a tile's strides, so the next batch is asked for here.
      for (int64_t ahead = 0; ahead < kSide * kSide; ahead += kLine) {
        Prefetch<kL1>(kGathers ? from : to, (count + slab) * size + i * kSide + ahead);
      }
      kGathers ? MoveTile(from + in_tensor, size, kSide, to + in_buffer, count, lines)
               : MoveTile(from + in_buffer, count, lines, to + in_tensor, size, kSide);
    };
    int64_t slab = 0;
    if (reinterpret_cast<uintptr_t>(kGathers ? from : to) % sizeof(Bits) == 0) {
      if (size == 2) slab = MoveInterleaved<kGathers, 2>(from, to);
      if (size == 3) slab = MoveInterleaved<kGathers, 3>(from, to);
      if (size == 4) slab = MoveInterleaved<kGathers, 4>(from, to);
    }
    if (size >= kSide) {
      for (; slab + kSide <= count; slab += kSide) {
        for (int64_t i = 0; i < size; i += kSide) move(slab, std::min(i, size - kSide), kSide);
      }
    } else {
      // A tile runs on into the next slabs, which must belong to this batch and are stored later.
      for (; slab + 2 * kSide <= count; slab += kSide) move(slab, 0, size);
    }
    for (; slab < count; ++slab) {
      for (int64_t i = 0; i < size; ++i) {
        const int64_t in_tensor = slab * size + i;
        const int64_t in_buffer = i * count + slab;
        to[kGathers ? in_buffer : in_tensor] = from[kGathers ? in_tensor : in_buffer];
      }
    }
  }

  int64_t count_;
  int64_t size_;
};

template <class Bits>
void RunBatch(const Call& call, int64_t first, int64_t count, void (*run)(const Call&, ScaleTotals),
              ScaleTotals totals) {
  using Element = Unaligned<Bits>;
  const int64_t size = call.problem.length * call.problem.inner;
  const int64_t offset = first * size;
  const auto* x = static_cast<const Element*>(call.x) + offset;
  const auto* dy = call.dy == nullptr ? nullptr : static_cast<const Element*>(call.dy) + offset;
  auto* out = static_cast<Element*>(call.out) + offset;
  Call batch = call;
  batch.problem.outer = 1;
  batch.problem.inner *= count;
  if (size == 1) {  // A single column is its own transpose.
    batch.x = x;
    batch.dy = dy;
    batch.out = out;
    return run(batch, totals);
  }
  alignas(64) Element buffers[2][kFewestSlabs * kLargestSlabBytes / sizeof(Bits)];
  const Transposer<Bits> transposer(count, size);
  transposer.Gather(x, buffers[0]);
  batch.x = batch.out = buffers[0];
  if (dy != nullptr) {
    transposer.Gather(dy, buffers[1]);
    batch.dy = buffers[1];
  }
  run(batch, totals);
  transposer.Scatter(buffers[0], out);
}

}  // namespace

bool HasSmallSlabs(const l2norm_problem& problem) {
  if (problem.inner == 1) return problem.length < 8;
  const int64_t size = problem.length * problem.inner;
  const bool is_narrow = problem.inner < 8;
  const auto bytes = static_cast<int64_t>(size * ElementSize(problem.type));
  return problem.outer >= kFewestSlabs && (is_narrow ? bytes <= kLargestSlabBytes : size <= 128);
}

void RunSmallSlabs(const Call& call, void (*run)(const Call&, ScaleTotals)) {
  const l2norm_problem& problem = call.problem;
  const auto element_size = static_cast<int64_t>(ElementSize(problem.type));
  const auto run_batch = element_size == 2   ? RunBatch<uint16_t>
                         : element_size == 4 ? RunBatch<uint32_t>
                                             : RunBatch<uint64_t>;
  const int64_t slab_bytes = problem.length * problem.inner * element_size;
  const int64_t slabs = std::max(kFewestSlabs, kBatchBytes / slab_bytes / 16 * 16);
  const int64_t batches = hwy::DivCeil(problem.outer, slabs);
  RunSummingScale(call, batches, [&](Share& share, ScaleTotals totals) {
    for (int64_t batch = share.first(); share.Claim(batch); ++batch) {
      const int64_t first = batch * slabs;
      run_batch(call, first, std::min(slabs, problem.outer - first), run, totals);
    }
  });
}

}  // namespace l2norm::cpu::L2NORM_ISA
