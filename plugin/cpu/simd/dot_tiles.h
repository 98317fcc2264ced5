// The loop that sums four rows of a table against a few queries, for each type of table.
#ifndef L2NORM_CPU_SIMD_DOT_TILES_H_
#define L2NORM_CPU_SIMD_DOT_TILES_H_

#include "cpu/simd/pairwise_parts.h"

namespace l2norm::cpu::L2NORM_ISA {

// A core fetches more from memory when it reads several distant places at once. So a tile takes a
// row from each quarter of a thread's part of the table.
inline constexpr int64_t kStreams = 4;

// A block of the table: `depth` rows of each stream. Its sums are listed stream after stream.
struct Streams {
  const void* data;
  int64_t depth;
  int64_t gap;  // in rows, from one stream to the next
  int64_t end;  // Rows from here on do not exist, and the last one stands in for them.

  int64_t count() const { return std::min(kStreams * depth, gap == depth ? end : INT64_MAX); }
  int64_t Row(int64_t stream, int64_t i) const { return std::min(stream * gap + i, end - 1); }
};

template <class T>
class DotTiles {
 public:
  using Io = Lanes<T>;
  using Work = typename Io::Work;

  // Writes the rows' squares to the first line of `sums`, and each query's dot products to a
  // further line. A row must fill a vector.
  static void Sum(const Streams& block, int64_t length, const UnitRows<Work>& queries, Work* sums,
                  int64_t pitch) {
    // Tiles are about equal, since a small one has too few sums to keep the processor busy.
    const int64_t tiles = hwy::DivCeil(1 + queries.count, kSums);
    int64_t done = (1 + queries.count) / tiles - 1;
    // The first tile reads the whole block, and all tiles share the prefetching of the next.
    const int64_t bytes = block.depth * length * sizeof(T);
    Lookahead ahead(block.data, kAheadBytes + bytes - bytes / tiles,
                    hwy::DivCeil(Io::kCount * sizeof(T), tiles));
    SumTile<true>(block, length, queries.Part(0, done), sums, pitch, ahead);
    for (int64_t left = tiles - 1; left > 0; --left) {
      const int64_t count = (queries.count - done) / left;
      SumTile<false>(block, length, queries.Part(done, count), sums + (1 + done) * pitch, pitch,
                     ahead);
      done += count;
    }
  }

 private:
  using Vector = typename Io::Vector;
  static constexpr int kSums = kTileSums / kStreams;  // for each row
  static constexpr int64_t kRun = 64 * Io::kCount;
  static constexpr int64_t kAheadBytes = 2048;

  template <bool kSquares, int kQueries = kSums - kSquares>
  static HWY_INLINE void SumTile(const Streams& block, int64_t length,
                                 const UnitRows<Work>& queries, Work* sums, int64_t pitch,
                                 Lookahead& ahead) {
    // Only two tiles can be much smaller than the largest.
    if constexpr (kQueries + kSquares > (kSquares ? 2 : (kSums + 2) / 2)) {
      if (queries.count < kQueries) {
        return SumTile<kSquares, kQueries - 1>(block, length, queries, sums, pitch, ahead);
      }
    }
    Loop<kSquares, kQueries>(block, length, queries, sums, pitch, ahead);
  }

  template <bool kSquares, int kQueries>
  static HWY_NOINLINE void Loop(const Streams& block, int64_t length, const UnitRows<Work>& queries,
                                Work* sums, int64_t pitch, Lookahead& lookahead) {
    // Copies, which no store can change, stay in registers.
    Lookahead ahead = lookahead;
    const Work* const first_query = queries.values;
    const int64_t query_pitch = queries.pitch;
    const int64_t gap_bytes = block.gap * length * sizeof(T);
    for (int64_t i = 0; i < block.depth; ++i) {
      const Unaligned<T>* rows[kStreams];
      for (int r = 0; r < kStreams; ++r) {
        rows[r] = static_cast<const Unaligned<T>*>(block.data) + block.Row(r, i) * length;
      }
      for (int64_t begin = 0; begin < length; begin += kRun) {
        Vector run[kSquares + kQueries][kStreams];
        HWY_UNROLL(6)
        for (auto& of_rows : run)
          of_rows[0] = of_rows[1] = of_rows[2] = of_rows[3] = hn::Zero(Io::kTag);
        const auto add = [&](int64_t at, auto extent) L2NORM_INLINE_LAMBDA {
          ahead.Step<kL1, kStreams>(gap_bytes);
          Vector query[kQueries];
          HWY_UNROLL(6)
          for (int q = 0; q < kQueries; ++q)
            query[q] = hn::LoadU(Io::kTag, first_query + q * query_pitch + at);
          HWY_UNROLL(4)
          for (int r = 0; r < kStreams; ++r) {
            const Vector values = Io::Load(rows[r] + at, extent);
            if constexpr (kSquares) run[0][r] = hn::MulAdd(values, values, run[0][r]);
            HWY_UNROLL(6)
            for (int q = 0; q < kQueries; ++q) {
              run[kSquares + q][r] = hn::MulAdd(values, query[q], run[kSquares + q][r]);
            }
          }
        };
        Io::ForEach(begin, std::min(begin + kRun, length),
                    [&](int64_t at, auto extent)
                        L2NORM_INLINE_LAMBDA { Io::ReadBackwards(at, extent, add); });
        Work totals[kSquares + kQueries][kStreams];
        HWY_UNROLL(6)
        for (int line = 0; line < kSquares + kQueries; ++line) SumLanes(run[line], totals[line]);
        HWY_UNROLL(1)
        for (int line = 0; line < kSquares + kQueries; ++line) {
          Work* to = sums + line * pitch + i;
          for (int r = 0; r < kStreams; ++r, to += block.depth) {
            *to = begin == 0 ? totals[line][r] : *to + totals[line][r];
          }
        }
      }
    }
    lookahead = ahead;
  }

  static HWY_INLINE void SumLanes(const Vector (&run)[kStreams], Work* totals) {
    if constexpr (sizeof(Work) == 4) {
      StoreFolded(
          Io::kTag,
          AddHalves<double>(AddHalves<float>(run[0], run[1]), AddHalves<float>(run[2], run[3])),
          totals);
    } else {
      StoreFolded(Io::kTag, AddHalves<double>(run[0], run[1]), totals);
      StoreFolded(Io::kTag, AddHalves<double>(run[2], run[3]), totals + 2);
    }
  }

  // Adds the halves of each 16 bytes. The sums of a and of b alternate, a Unit at a time.
  template <class Unit>
  static HWY_INLINE Vector AddHalves(Vector a, Vector b) {
    const hn::ScalableTag<Unit> units;
    const auto first = hn::BitCast(units, a);
    const auto second = hn::BitCast(units, b);
    return hn::BitCast(Io::kTag, hn::InterleaveLower(units, first, second)) +
           hn::BitCast(Io::kTag, hn::InterleaveUpper(units, first, second));
  }

  // Stores the sum of a vector's pieces of 16 bytes.
  template <class Tag>
  static HWY_INLINE void StoreFolded(Tag tag, hn::Vec<Tag> values, Work* to) {
    if constexpr (hn::MaxLanes(Tag()) * sizeof(Work) > 16) {
      const hn::Half<Tag> half;
      StoreFolded(half, hn::LowerHalf(half, values) + hn::UpperHalf(half, values), to);
    } else {
      hn::StoreU(values, tag, to);
    }
  }
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_DOT_TILES_H_
