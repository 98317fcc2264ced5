// All pairs for many queries or short rows, as a matrix product. Each block of the table is
// normalised in the cache. B's rows are turned into strips, in which each lane has its own row, so
// no vector's lanes need adding up.
#ifndef L2NORM_CPU_SIMD_PAIRWISE_STRIPS_H_
#define L2NORM_CPU_SIMD_PAIRWISE_STRIPS_H_

#include <cstring>

#include "cpu/simd/pairwise_parts.h"

namespace l2norm::cpu::L2NORM_ISA {

// One thread's share of a search.
template <class WorkType>
class ByStrips {
 public:
  using Work = WorkType;
  using Io = Lanes<Work>;
  static constexpr int kTileRows = kTileSums == 24 ? 8 : 6;  // of A
  static constexpr int kTileStrips = kTileSums / kTileRows;
  static constexpr int64_t kGranule = kTileStrips * Io::kCount;

  static int64_t QueryRoom(const Search& search) {
    return hwy::RoundUpTo(search.queries.rows, search.table_is_a ? Io::kCount : 1);
  }

  static int64_t BlockRows(const Search& search) {
    return std::min(RowsInCache(search.plan.length), search.table.rows);
  }

  explicit ByStrips(const Search& search)
      : search_(search),
        plan_(search.plan),
        width_(std::min<int64_t>(RowsInCache(plan_.length),
                                 hwy::RoundUpTo(search.pairs.b.rows, Io::kCount))),
        block_(hwy::RoundUpTo(BlockRows(search), Io::kCount), plan_.length),
        strip_(Io::kCount, plan_.length),
        scores_(kTileRows * width_) {}

  void PrepareQueries(Rows from, UnitRows<Work> to) { Prepare(from, to, search_.table_is_a); }

  void Open(Rows block) {
    rows_ = block;
    Prepare(block, block_.Part(0, block.count), !search_.table_is_a);
  }

  // The result of the first query and the block's first row is element `start`.
  void Compare(UnitRows<Work> queries, int64_t start) {
    const UnitRows<Work> block = block_.Part(0, rows_.count);
    const UnitRows<Work> a = search_.table_is_a ? block : queries;
    const UnitRows<Work> b = search_.table_is_a ? queries : block;
    const int64_t tiles = hwy::DivCeil(a.count, kTileRows) * hwy::DivCeil(b.count, kGranule);
    Lookahead ahead(rows_, plan_.length, tiles * plan_.length);
    for (int64_t first = 0; first < b.count; first += width_) {
      Multiply(a, b.Part(first, std::min(width_, b.count - first)), start + first, ahead);
    }
  }

 private:
  using Vector = typename Io::Vector;
  using Element = Unaligned<Work>;
  static constexpr int64_t kBlockBytes = 128 << 10;  // a part of any processor's second cache
  static constexpr int64_t kMaxRows = 1024;
  static constexpr int64_t kRun = 128;

  static int64_t RowsInCache(int64_t length) {
    const int64_t rows = std::min<int64_t>(kBlockBytes / sizeof(Work) / length, kMaxRows);
    return std::max(rows - rows % kGranule, kGranule);
  }

  HWY_NOINLINE void Prepare(Rows from, UnitRows<Work> to, bool as_strips) {
    if (!as_strips) return Normaliser<Work>::Run(plan_, from, to);
    for (int64_t first = 0; first < from.count; first += Io::kCount) {
      UnitRows<Work> rows = strip_.Part(0, std::min(Io::kCount, from.count - first));
      rows.denominators = to.denominators + first;
      const void* data = ElementAt(from.data, from.type, first * plan_.length);
      Normaliser<Work>::Run(plan_, {data, from.type, rows.count}, rows);
      Transpose(rows, to.Part(first, rows.count).values);
    }
  }

  // Spare lanes repeat the last row.
  HWY_INLINE void Transpose(const UnitRows<Work> rows, Work* strip) const {
    constexpr int64_t kSide = Io::kCount;
    for (int64_t at = 0, length = plan_.length; at < length; at += kSide) {
      std::array<Vector, kSide> lines;
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kSide; ++i) {
        lines[i] = hn::Load(Io::kTag, rows.values + std::min(i, rows.count - 1) * rows.pitch + at);
      }
      HWY_UNROLL(4)
      for (int64_t step = 1; step < kSide; step *= 2) {
        const auto old = lines;
        HWY_UNROLL(8)
        for (int64_t i = 0; i < kSide / 2; ++i) {
          lines[i] = hn::ConcatEven(Io::kTag, old[2 * i + 1], old[2 * i]);
          lines[i + kSide / 2] = hn::ConcatOdd(Io::kTag, old[2 * i + 1], old[2 * i]);
        }
      }
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kSide; ++i) hn::Store(lines[i], Io::kTag, strip + (at + i) * kSide);
    }
  }

  HWY_NOINLINE void Multiply(UnitRows<Work> a, UnitRows<Work> b, int64_t start, Lookahead& ahead) {
    const int64_t c_pitch = search_.pairs.c_pitch;
    Scores<Work> scores{scores_.get(), width_, a.denominators, a.count, b.denominators, b.count};
    const bool is_direct = plan_.type == kWorkType<Work> && !MayClamp(scores, plan_.min_product);
    for (int64_t first = 0; first < a.count; first += kTileRows) {
      const UnitRows<Work> rows = a.Part(first, std::min<int64_t>(kTileRows, a.count - first));
      const int64_t at = start + first * c_pitch;
      if (is_direct) {
        MultiplyRows(rows, b, static_cast<Element*>(search_.call.c) + at, c_pitch, ahead);
      } else {
        MultiplyRows(rows, b, reinterpret_cast<Element*>(scores.values), width_, ahead);
        scores.a = rows.denominators;
        scores.a_count = rows.count;
        WriteScores(search_, scores, at);
      }
    }
  }

  // Up to kRows of A with all of b.
  template <int kRows = kTileRows>
  HWY_NOINLINE void MultiplyRows(UnitRows<Work> a, const UnitRows<Work> b, Element* c,
                                 int64_t c_pitch, Lookahead& lookahead) const {
    if (a.count >= kRows) {
      Lookahead ahead = lookahead;
      int64_t first = 0;
      for (; first + kGranule <= b.count; first += kGranule) {
        Tile<kRows, kTileStrips>(a, b.values + first * b.pitch, c + first, c_pitch, Whole{}, ahead);
      }
      for (; first < b.count; first += Io::kCount) {
        Tile<kRows, 1>(a, b.values + first * b.pitch, c + first, c_pitch,
                       std::min(Io::kCount, b.count - first), ahead);
      }
      lookahead = ahead;
      if (a.count == kRows) return;
      a = a.Part(kRows, a.count - kRows);
      c += kRows * c_pitch;
    }
    if constexpr (kRows > 1) MultiplyRows<(kRows > 4 ? 4 : kRows / 2)>(a, b, c, c_pitch, lookahead);
  }

  // A strip takes the room of as many rows as it has lanes, and B's pitch is A's.
  template <int kRows, int kStrips, class Extent>
  HWY_INLINE void Tile(const UnitRows<Work> a, const Work* strips, Element* c, int64_t c_pitch,
                       Extent extent, Lookahead& ahead) const {
    const auto for_each = [](const auto& visit) L2NORM_INLINE_LAMBDA {
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        HWY_UNROLL(3)
        for (int s = 0; s < kStrips; ++s) visit(r, s);
      }
    };
    const int64_t length = plan_.length;
    alignas(kCacheLine) Work earlier[kRows][kStrips][Io::kCount];
    for (int64_t begin = 0;; begin += kRun) {
      Vector run[kRows][kStrips];
      for_each([&](int r, int s) L2NORM_INLINE_LAMBDA { run[r][s] = hn::Zero(Io::kTag); });
      const int64_t end = std::min(begin + kRun, length);
      int64_t at = begin;
      do {
        ahead.Step();
        for_each([&](int r, int s) L2NORM_INLINE_LAMBDA {
          const Vector column = hn::Load(Io::kTag, strips + (s * a.pitch + at) * Io::kCount);
          run[r][s] = hn::MulAdd(hn::Set(Io::kTag, a.values[r * a.pitch + at]), column, run[r][s]);
        });
      } while (++at < end);
      if (begin > 0) {
        for_each([&](int r, int s)
                     L2NORM_INLINE_LAMBDA { run[r][s] += hn::Load(Io::kTag, earlier[r][s]); });
      }
      if (end == length) {
        return for_each([&](int r, int s) L2NORM_INLINE_LAMBDA {
          Io::Store(Clamped(run[r][s]), c + r * c_pitch + s * Io::kCount, extent);
        });
      }
      for_each([&](int r, int s)
                   L2NORM_INLINE_LAMBDA { hn::Store(run[r][s], Io::kTag, earlier[r][s]); });
    }
  }

  // As WithinOne. On x86, a minimum or maximum with NaN gives its second operand.
  static HWY_INLINE Vector Clamped(Vector cosines) {
    const Vector high = hn::Set(Io::kTag, 1);
    const Vector low = hn::Set(Io::kTag, -1);
    if constexpr (HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128)
      return hn::Min(high, hn::Max(low, cosines));
    return hn::IfThenElse(hn::Abs(cosines) > high, hn::CopySignToAbs(high, cosines), cosines);
  }

  const Search& search_;
  const CosinePlan& plan_;
  const int64_t width_;  // how many rows of B are multiplied at a time
  const UnitRowBuffer<Work> block_;
  const UnitRowBuffer<Work> strip_;
  const Buffer<Work> scores_;
  Rows rows_{};
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_PAIRWISE_STRIPS_H_
