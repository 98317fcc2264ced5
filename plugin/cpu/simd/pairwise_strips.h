// All pairs for many queries or short rows, as a matrix product of A's rows with B's strips, in
// which no vector's lanes need adding up. Each block of the table is prepared in the cache.
#ifndef L2NORM_CPU_SIMD_PAIRWISE_STRIPS_H_
#define L2NORM_CPU_SIMD_PAIRWISE_STRIPS_H_

#include "cpu/simd/pairwise_parts.h"
#include "cpu/simd/strips.h"

namespace l2norm::cpu::L2NORM_ISA {

// One thread's share of a search.
template <class WorkType>
class ByStrips {
 public:
  using Work = WorkType;

  static int64_t QueryRoom(const Search& search) {
    return hwy::RoundUpTo(search.queries.rows, search.table_is_a ? Io::kCount : 1);
  }

  static int64_t QueryPitch(const Search& search) { return Pitch(search, search.table_is_a); }

  // A task that took only a few rows of B would write the result in short, scattered pieces.
  static int64_t TaskRows(const Search& search) {
    return search.table_is_a ? kTileRows : RowsInCache(search.plan.length);
  }

  explicit ByStrips(const Search& search)
      : search_(search),
        plan_(search.plan),
        block_rows_(RowsInCache(plan_.length)),
        width_(BlockRoom(search.pairs.b)),
        block_(BlockRoom(search.table), Pitch(search, !search.table_is_a)),
        strip_maker_(plan_),
        scores_(kTileRows * width_) {}

  void PrepareQueries(const Rows& from, const UnitRows<Work>& to) {
    Prepare(from, to, search_.table_is_a);
  }

  void Compare(const Rows& table, const Queries<Work>& queries) {
    for (int64_t row = 0; row < table.count; row += block_rows_) {
      const Rows rows = table.Part(row, plan_.length, block_rows_);
      const UnitRows<Work> block = block_.Part(0, rows.count);
      Prepare(rows, block, !search_.table_is_a);
      const int64_t bytes = rows.count * plan_.length * InputSize(rows.type);
      for (int64_t matrix = 0; matrix < queries.matrices(); ++matrix) {
        const UnitRows<Work> a = search_.table_is_a ? block : queries.Matrix(matrix);
        const UnitRows<Work> b = search_.table_is_a ? queries.Matrix(matrix) : block;
        const int64_t tiles = hwy::DivCeil(a.count, kTileRows) * hwy::DivCeil(b.count, kTileWidth);
        Lookahead ahead(rows.data, bytes, hwy::DivCeil(bytes, tiles * plan_.length));
        const int64_t start = queries.ResultOf(matrix, row);
        for (int64_t first = 0; first < b.count; first += width_) {
          Multiply(a, b.Part(first, std::min(width_, b.count - first)), start + first, ahead);
        }
      }
    }
  }

 private:
  using Io = Lanes<Work>;
  using Vector = typename Io::Vector;
  using Element = Unaligned<Work>;
  static constexpr int kTileRows = kTileSums == 24 ? 8 : 6;  // of A
  static constexpr int kTileStrips = kTileSums / kTileRows;
  static constexpr int64_t kTileWidth = kTileStrips * Io::kCount;  // in rows of B
  static constexpr int64_t kBlockBytes = 128 << 10;  // a part of any processor's second cache
  static constexpr int64_t kMaxRows = 1024;
  static constexpr int64_t kRun = 128;

  static int64_t RowsInCache(int64_t length) {
    const int64_t rows = std::min<int64_t>(kBlockBytes / sizeof(Work) / length, kMaxRows);
    return std::max(rows - rows % kTileWidth, kTileWidth);
  }

  static int64_t Pitch(const Search& search, bool as_strips) {
    return as_strips ? search.plan.length + 1 : RowPitch<Work>(search.plan.length);
  }

  int64_t BlockRoom(const PairwisePlan::Input& input) const {
    return hwy::RoundUpTo(std::min(block_rows_, input.rows), Io::kCount);
  }

  void Prepare(const Rows& from, const UnitRows<Work>& to, bool as_strips) const {
    as_strips ? strip_maker_.Run(from, to) : Normaliser<Work>::Run(plan_, from, to);
  }

  HWY_NOINLINE void Multiply(const UnitRows<Work>& a, const UnitRows<Work>& b, int64_t start,
                             Lookahead& ahead) {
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
  HWY_INLINE void MultiplyRows(const UnitRows<Work>& a, const UnitRows<Work>& b, Element* c,
                               int64_t c_pitch, Lookahead& ahead) const {
    const int64_t done = a.count >= kRows ? kRows : 0;
    if (done > 0) Tiles<kRows>(a.values, a.pitch, b, c, c_pitch, ahead);
    if constexpr (kRows > 1) {
      if (done == a.count) return;
      MultiplyRows<(kRows > 4 ? 4 : kRows / 2)>(a.Part(done, a.count - done), b, c + done * c_pitch,
                                                c_pitch, ahead);
    }
  }

  template <int kRows>
  static HWY_NOINLINE void Tiles(const Work* a, int64_t a_pitch, const UnitRows<Work>& b,
                                 Element* c, int64_t c_pitch, Lookahead& lookahead) {
    // Copies, which no store can change, stay in registers.
    Lookahead ahead = lookahead;
    const auto [strips, denominators, pitch, count] = b;
    int64_t first = 0;
    for (; first + kTileWidth <= count; first += kTileWidth) {
      Tile<kRows, kTileStrips>(a, a_pitch, strips + first * pitch, pitch - 1, c + first, c_pitch,
                               Whole{}, ahead);
    }
    for (; first < count; first += Io::kCount) {
      Tile<kRows, 1>(a, a_pitch, strips + first * pitch, pitch - 1, c + first, c_pitch,
                     std::min(Io::kCount, count - first), ahead);
    }
    lookahead = ahead;
  }

  template <int kRows, int kStrips, class Extent>
  static HWY_INLINE void Tile(const Work* a, int64_t a_pitch, const Work* strips, int64_t length,
                              Element* c, int64_t c_pitch, Extent extent, Lookahead& ahead) {
    const auto for_each = [](const auto& visit) L2NORM_INLINE_LAMBDA {
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        HWY_UNROLL(3)
        for (int s = 0; s < kStrips; ++s) visit(r, s);
      }
    };
    alignas(kCacheLine) Work earlier[kRows][kStrips][Io::kCount];
    for (int64_t begin = 0;; begin += kRun) {
      Vector run[kRows][kStrips];
      for_each([&](int r, int s) L2NORM_INLINE_LAMBDA { run[r][s] = hn::Zero(Io::kTag); });
      const int64_t end = std::min(begin + kRun, length);
      int64_t at = begin;
      do {
        ahead.Step<kL2>();
        for_each([&](int r, int s) L2NORM_INLINE_LAMBDA {
          const Vector column = hn::Load(Io::kTag, strips + (s * (length + 1) + at) * Io::kCount);
          run[r][s] = hn::MulAdd(hn::Set(Io::kTag, a[r * a_pitch + at]), column, run[r][s]);
        });
      } while (++at < end);
      if (begin > 0) {
        for_each([&](int r, int s)
                     L2NORM_INLINE_LAMBDA { run[r][s] += hn::Load(Io::kTag, earlier[r][s]); });
      }
      if (end == length) {
        return for_each([&](int r, int s) L2NORM_INLINE_LAMBDA {
          const Vector inverses =
              hn::Load(Io::kTag, strips + (s * (length + 1) + length) * Io::kCount);
          Io::Store(WithinOne(run[r][s] * inverses), c + r * c_pitch + s * Io::kCount, extent);
        });
      }
      for_each([&](int r, int s)
                   L2NORM_INLINE_LAMBDA { hn::Store(run[r][s], Io::kTag, earlier[r][s]); });
    }
  }

  const Search& search_;
  const CosinePlan& plan_;
  const int64_t block_rows_;
  const int64_t width_;  // how many rows of B are multiplied at a time
  const UnitRowBuffer<Work> block_;
  const StripMaker<Work> strip_maker_;
  const Buffer<Work> scores_;
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_PAIRWISE_STRIPS_H_
