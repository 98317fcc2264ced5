// All pairs for few queries. Vectors lie along the rows, so the table is read as it lies, in its
// own type, and its norms are one more sum in the same loop.
#ifndef L2NORM_CPU_SIMD_PAIRWISE_DOTS_H_
#define L2NORM_CPU_SIMD_PAIRWISE_DOTS_H_

#include <cstring>

#include "cpu/simd/pairwise_parts.h"

namespace l2norm::cpu::L2NORM_ISA {

// Sums four rows of the table against a few queries at a time. A row must fill a vector.
template <class T>
class DotTiles {
 public:
  using Io = Lanes<T>;
  using Work = typename Io::Work;
  static constexpr int kRows = 4;

  // Adds the rows' squares to the first line of `sums`, and each query's dot products to a further
  // line. A line has room for whole tiles.
  static void Add(Rows block, int64_t length, UnitRows<Work> queries, double* sums, int64_t pitch,
                  Rows prefetched) {
    const int64_t tiles = hwy::DivCeil(1 + queries.count, kSums);
    const int64_t turns = hwy::DivCeil(block.count, kRows) * hwy::DivCeil(length, Io::kCount);
    Lookahead ahead(prefetched, length, tiles * turns * kLines);
    const Tile tile{static_cast<const Unaligned<T>*>(block.data), block.count, length, pitch};
    // Tiles of about equal sizes, since a small one has too few sums to keep the processor busy.
    int64_t done = (1 + queries.count) / tiles - 1;
    AddTile<true>(tile, queries.Part(0, done), sums, ahead);
    for (int64_t left = tiles - 1; left > 0; --left) {
      const int64_t count = (queries.count - done) / left;
      AddTile<false>(tile, queries.Part(done, count), sums + (1 + done) * pitch, ahead);
      done += count;
    }
  }

 private:
  using Vector = typename Io::Vector;
  static constexpr int kSums = kTileSums / kRows;  // for each row
  static constexpr int64_t kRun = 64 * Io::kCount;
  static constexpr int kLines = hwy::DivCeil(kRows * Io::kCount * sizeof(T), kCacheLine);  // a turn

  struct Tile {
    const Unaligned<T>* rows;
    int64_t count;
    int64_t length;
    int64_t pitch;
  };

  template <bool kSquares, int kQueries = kSums - kSquares>
  static HWY_NOINLINE void AddTile(const Tile tile, const UnitRows<Work> queries, double* sums,
                                   Lookahead& lookahead) {
    if constexpr (kQueries + kSquares > 2) {
      if (queries.count < kQueries)
        return AddTile<kSquares, kQueries - 1>(tile, queries, sums, lookahead);
    }
    Lookahead ahead = lookahead;
    for (int64_t first = 0; first < tile.count; first += kRows) {
      const Unaligned<T>* rows[kRows];
      for (int r = 0; r < kRows; ++r) {
        rows[r] = tile.rows + std::min(first + r, tile.count - 1) * tile.length;
      }
      for (int64_t begin = 0; begin < tile.length; begin += kRun) {
        Vector run[kSquares + kQueries][kRows];
        HWY_UNROLL(6)
        for (auto& of_rows : run)
          of_rows[0] = of_rows[1] = of_rows[2] = of_rows[3] = hn::Zero(Io::kTag);
        const auto add = [&](int64_t at, auto extent) L2NORM_INLINE_LAMBDA {
          for (int line = 0; line < kLines; ++line) ahead.Step();
          Vector query[kQueries];
          HWY_UNROLL(6)
          for (int q = 0; q < kQueries; ++q)
            query[q] = hn::LoadU(Io::kTag, queries.values + q * queries.pitch + at);
          HWY_UNROLL(4)
          for (int r = 0; r < kRows; ++r) {
            const Vector values = Io::Load(rows[r] + at, extent);
            if constexpr (kSquares) run[0][r] = hn::MulAdd(values, values, run[0][r]);
            HWY_UNROLL(6)
            for (int q = 0; q < kQueries; ++q) {
              run[kSquares + q][r] = hn::MulAdd(values, query[q], run[kSquares + q][r]);
            }
          }
        };
        Io::ForEach(begin, std::min(begin + kRun, tile.length),
                    [&](int64_t at, auto extent)
                        L2NORM_INLINE_LAMBDA { Io::ReadBackwards(at, extent, add); });
        HWY_UNROLL(6)
        for (int i = 0; i < kSquares + kQueries; ++i)
          AddLanes(run[i], sums + i * tile.pitch + first);
      }
    }
    lookahead = ahead;
  }

  static HWY_INLINE void AddLanes(const Vector (&run)[kRows], double* sums) {
    double totals[kRows];
    if constexpr (sizeof(Work) == 4) {
      FourSums four;
      four.Add<2>(run[0], run[1], run[2], run[3]);
      four.Store(totals);
    } else {
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) totals[r] = hn::ReduceSum(Io::kTag, run[r]);
    }
    const hn::CappedTag<double, kRows> tag;
    for (size_t r = 0; r < kRows; r += hn::MaxLanes(tag)) {
      hn::StoreU(hn::LoadU(tag, sums + r) + hn::LoadU(tag, totals + r), tag, sums + r);
    }
  }
};

// One thread's share of a search.
template <class WorkType>
class ByDots {
 public:
  using Work = WorkType;
  static constexpr int64_t kGranule = DotTiles<Work>::kRows;

  // Adding up a vector's lanes costs the same for any length, and is repaid by long rows.
  static bool Suits(const Search& search) {
    const int64_t vectors = search.plan.length / Lanes<Work>::kCount;
    return search.query_count() <= 2 * vectors ||
           (vectors >= 4 && search.pairs.b.rows <= Lanes<Work>::kCount / 2);
  }

  static int64_t QueryRoom(const Search& search) { return search.queries.rows; }

  static int64_t BlockRows(const Search& search) {
    const int64_t rows = kBlockBytes / (search.plan.length * InputSize(search.table_type()));
    return std::min(std::clamp(rows - rows % (2 * kGranule), 2 * kGranule, kMaxRows),
                    search.table.rows);
  }

  explicit ByDots(const Search& search)
      : search_(search),
        plan_(search.plan),
        rows_(BlockRows(search)),
        pitch_(hwy::RoundUpTo(rows_, 8)),
        sums_((1 + kMaxQueries) * pitch_),
        scores_(kMaxQueries * pitch_),
        widened_(IsWidened(search.table_type()) ? rows_ * plan_.length : 0) {}

  void PrepareQueries(Rows from, UnitRows<Work> to) { Normaliser<Work>::Run(plan_, from, to); }

  void Open(Rows block) {
    block_ = prefetched_ = block;
    if (!IsWidened(block.type)) return;
    WidenRows({1, block.count * plan_.length, 0, 0}, block.type, block.data, widened_.get());
    block_ = {widened_.get(), kWorkType<Work>, block.count};
  }

  // The result of the first query and the block's first row is element `start`.
  void Compare(UnitRows<Work> queries, int64_t start) {
    for (int64_t first = 0; first < queries.count; first += kMaxQueries) {
      const UnitRows<Work> part = queries.Part(first, std::min(kMaxQueries, queries.count - first));
      WithInputType(block_.type, [&](auto element) {
        using T = decltype(element);
        if constexpr (std::is_same_v<typename Lanes<T>::Work, Work>) Sum<T>(part);
      });
      Finish(part, start + first * (search_.table_is_a ? 1 : search_.pairs.c_pitch));
    }
  }

 private:
  static constexpr int64_t kBlockBytes = 16 << 10;
  static constexpr int64_t kMaxRows = 128;
  static constexpr int64_t kMaxQueries = 47;  // which with the squares make whole tiles

  // Float64 has no loops for narrower tables.
  static bool IsWidened(int32_t type) { return sizeof(Work) == 8 && type != L2NORM_FLOAT64; }

  // Leaves each row's 1 / d in the first line of the sums, and the dot products in the others.
  template <class T>
  HWY_NOINLINE void Sum(UnitRows<Work> queries) {
    double* sums = sums_.get();
    std::memset(sums, 0, (1 + queries.count) * pitch_ * sizeof(double));
    DotTiles<T>::Add(block_, plan_.length, queries, sums, pitch_, prefetched_);
    DoubtfulRows<kMaxRows> doubtful;
    InvertNorms<Work>(plan_, block_.count, sums, denominators_, doubtful);
    for (int64_t i = 0; i < doubtful.count; ++i) {
      const int64_t row = doubtful.rows[i];
      const auto* values = static_cast<const Unaligned<T>*>(block_.data) + row * plan_.length;
      // Padding makes zero rows common, and their sums are exact.
      if (HasAny(values, plan_.length, 1, kIsNonzero)) Redo({values, block_.type, 1}, row, queries);
      sums[row] = 1;
    }
  }

  // Normalises the row first, so that its dot products are its cosines.
  HWY_NOINLINE void Redo(Rows values, int64_t row, UnitRows<Work> queries) {
    const UnitRowBuffer<Work> buffer(1, plan_.length);
    const UnitRows<Work> unit = buffer.Part(0, 1);
    Normaliser<Work>::Run(plan_, values, unit);
    if (plan_.min_product > 0) denominators_[row] = *unit.denominators;
    double sums[(1 + kMaxQueries) * kGranule] = {};
    DotTiles<Work>::Add({unit.values, kWorkType<Work>, 1}, plan_.length, queries, sums, kGranule,
                        values);
    for (int64_t line = 1; line <= queries.count; ++line) {
      sums_.get()[line * pitch_ + row] = sums[line * kGranule];
    }
  }

  HWY_NOINLINE void Finish(UnitRows<Work> queries, int64_t start) {
    const int64_t rows = block_.count;
    const double* inverses = sums_.get();
    const bool transposes = search_.table_is_a;
    alignas(kCacheLine) Work column[kMaxRows];
    for (int64_t q = 0; q < queries.count; ++q) {
      const double* dots = inverses + (1 + q) * pitch_;
      Work* line = transposes ? column : scores_.get() + q * pitch_;
      for (int64_t row = 0; row < rows; row += kWideLanes) {
        const Wide cosines = hn::Load(kWide, dots + row) * hn::Load(kWide, inverses + row);
        StoreAsWork(WithinOne<WideMath>(cosines), line + row);
      }
      for (int64_t row = 0; transposes && row < rows; ++row) {
        scores_.get()[row * queries.count + q] = column[row];
      }
    }
    WriteScores<Work>(search_,
                      transposes ? Scores<Work>{scores_.get(), queries.count, denominators_, rows,
                                                queries.denominators, queries.count}
                                 : Scores<Work>{scores_.get(), pitch_, queries.denominators,
                                                queries.count, denominators_, rows},
                      start);
  }

  const Search& search_;
  const CosinePlan& plan_;
  const int64_t rows_;
  const int64_t pitch_;
  const Buffer<double> sums_;
  const Buffer<Work> scores_;
  const Buffer<Work> widened_;
  Denominator denominators_[kMaxRows];
  Rows block_{};
  Rows prefetched_{};
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_PAIRWISE_DOTS_H_
