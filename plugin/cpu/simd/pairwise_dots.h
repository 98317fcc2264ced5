// All pairs for few queries. Vectors lie along the rows, so the table is read as it lies, in its
// own type, and its norms are one more sum in the same loop.
#ifndef L2NORM_CPU_SIMD_PAIRWISE_DOTS_H_
#define L2NORM_CPU_SIMD_PAIRWISE_DOTS_H_

#include <cstring>

#include "cpu/simd/dot_tiles.h"

namespace l2norm::cpu::L2NORM_ISA {

// One thread's share of a search.
template <class WorkType>
class ByDots {
 public:
  using Work = WorkType;

  // Adding up a vector's lanes costs the same for any length, and is repaid by long rows. Strips
  // repay their making with many queries, unless B has too few rows to fill them.
  static bool Suits(const Search& search) {
    const int64_t vectors = search.plan.length / Lanes<Work>::kCount;
    return search.query_count() <= std::min(vectors + vectors / 2, kMaxQueries) ||
           (vectors >= 4 && search.pairs.b.rows <= Lanes<Work>::kCount / 2);
  }

  static int64_t QueryRoom(const Search& search) { return search.queries.rows; }
  static int64_t QueryPitch(const Search& search) { return RowPitch<Work>(search.plan.length); }
  static int64_t TaskRows(const Search& /*search*/) { return kStreams; }

  explicit ByDots(const Search& search)
      : search_(search),
        plan_(search.plan),
        depth_(Depth(search)),
        pitch_(hwy::RoundUpTo(kStreams * depth_, Io::kCount)),
        lines_(1 + std::min(kMaxQueries, search.queries.rows)),
        sums_(2 * lines_ * pitch_),
        widened_(IsWidened(search.table_type()) ? kStreams * depth_ * plan_.length : 0) {
    std::memset(sums_.get(), 0, lines_ * pitch_ * sizeof(Work));  // for the spare lanes
  }

  void PrepareQueries(const Rows& from, const UnitRows<Work>& to) {
    Normaliser<Work>::Run(plan_, from, to);
  }

  void Compare(const Rows& table, const Queries<Work>& queries) {
    if (!IsWidened(table.type)) return CompareInStreams(table, queries, 0);
    for (int64_t first = 0; first < table.count; first += kStreams * depth_) {
      const Rows part = table.Part(first, plan_.length, kStreams * depth_);
      WidenRows({1, part.count * plan_.length, 0, 0}, part.type, part.data, widened_.get());
      CompareInStreams({widened_.get(), kWorkType<Work>, part.count}, queries, first);
    }
  }

 private:
  using Io = Lanes<Work>;
  static constexpr int64_t kBlockBytes = 16 << 10;  // half of any processor's first cache
  static constexpr int64_t kMaxRows = 128;
  static constexpr int64_t kMaxQueries = 47;  // which with the squares make whole tiles

  // Float64 has no loops for narrower tables.
  static bool IsWidened(int32_t type) { return sizeof(Work) == 8 && type != L2NORM_FLOAT64; }

  // A block has whole vectors of rows, unless the table is smaller.
  static int64_t Depth(const Search& search) {
    const int64_t rows = kBlockBytes / (search.plan.length * InputSize(search.table_type()));
    // A block that only one tile reads need not fit, and memory idles between blocks.
    const bool is_reread =
        search.query_count() >= kTileSums / kStreams || IsWidened(search.table_type());
    const int64_t whole =
        is_reread ? std::clamp<int64_t>(rows - rows % 16, 16, kMaxRows) : kMaxRows;
    return hwy::DivCeil(std::min(whole, search.table.rows), kStreams);
  }

  HWY_NOINLINE void CompareInStreams(const Rows& table, const Queries<Work>& queries,
                                     int64_t first_row) {
    const int64_t gap = hwy::DivCeil(table.count, kStreams);
    for (int64_t first = 0; first < gap; first += depth_) {
      const Streams block{table.Part(first, plan_.length).data, std::min(depth_, gap - first), gap,
                          table.count - first};
      for (int64_t matrix = 0; matrix < queries.matrices(); ++matrix) {
        const UnitRows<Work> all = queries.Matrix(matrix);
        const int64_t start = queries.ResultOf(matrix, first_row + first);
        for (int64_t query = 0; query < all.count; query += kMaxQueries) {
          const UnitRows<Work> part = all.Part(query, std::min(kMaxQueries, all.count - query));
          WithInputType(table.type, [&](auto element) {
            using T = decltype(element);
            if constexpr (std::is_same_v<typename Lanes<T>::Work, Work>) {
              DotTiles<T>::Sum(block, plan_.length, part, sums_.get(), pitch_);
            }
          });
          Invert(block, table.type, part);
          Finish(block, part, start + query * search_.query_step());
        }
      }
    }
  }

  // Turns the first line of the sums, which has the squares, into each row's 1 / d.
  HWY_NOINLINE void Invert(const Streams& block, int32_t type, const UnitRows<Work>& queries) {
    DoubtfulRows<kMaxRows> doubtful;
    InvertNorms(plan_, block.count(), sums_.get(), sums_.get(), denominators_, doubtful);
    for (int64_t i = 0; i < doubtful.count; ++i) {
      const int64_t index = doubtful.rows[i];
      const int64_t row = block.Row(index / block.depth, index % block.depth);
      const Rows values{ElementAt(block.data, type, row * plan_.length), type, 1};
      // Padding makes zero rows common, and their sums are exact.
      if (!IsZero(values)) Redo(values, index, queries);
      sums_.get()[index] = 1;
    }
  }

  bool IsZero(const Rows& row) const {
    bool has_any = false;
    WithInputType(row.type, [&](auto element) {
      const auto* values = static_cast<const Unaligned<decltype(element)>*>(row.data);
      has_any = HasAny(values, plan_.length, 1, kIsNonzero);
    });
    return !has_any;
  }

  // Normalises the row first, so that its dot products are its cosines.
  HWY_NOINLINE void Redo(const Rows& values, int64_t index, const UnitRows<Work>& queries) {
    const UnitRowBuffer<Work> buffer(1, RowPitch<Work>(plan_.length));
    const UnitRows<Work> unit = buffer.Part(0, 1);
    Normaliser<Work>::Run(plan_, values, unit);
    if (plan_.min_product > 0) denominators_[index] = *unit.denominators;
    Work sums[(1 + kMaxQueries) * kStreams];
    DotTiles<Work>::Sum({unit.values, 1, 1, 1}, plan_.length, queries, sums, kStreams);
    for (int64_t line = 1; line <= queries.count; ++line) {
      sums_.get()[line * pitch_ + index] = sums[line * kStreams];
    }
  }

  // The result of the first query and the block's first row is element `start`.
  HWY_NOINLINE void Finish(const Streams& block, const UnitRows<Work>& queries, int64_t start) {
    const int64_t pitch = pitch_;
    const int64_t count = block.count();
    const Work* inverses = sums_.get();
    Work* cosines = sums_.get() + pitch;
    Work* transposed = sums_.get() + lines_ * pitch;
    for (int64_t query = 0; query < queries.count; ++query) {
      Work* line = cosines + query * pitch;
      for (int64_t i = 0; i < count; i += Io::kCount) {
        const auto values = hn::Load(Io::kTag, line + i) * hn::Load(Io::kTag, inverses + i);
        hn::Store(WithinOne(values), Io::kTag, line + i);
      }
      for (int64_t i = 0; search_.table_is_a && i < count; ++i) {
        transposed[i * queries.count + query] = line[i];
      }
    }
    const int64_t width = block.gap == block.depth ? count : block.depth;  // of neighbouring rows
    for (int64_t i = 0, row = 0; i < count && row < block.end; i += width, row += block.gap) {
      const int64_t rows = std::min(width, block.end - row);
      const Scores<Work> scores =
          search_.table_is_a
              ? Scores<Work>{transposed + i * queries.count, queries.count, denominators_ + i, rows,
                             queries.denominators,           queries.count}
              : Scores<Work>{cosines + i,       pitch, queries.denominators, queries.count,
                             denominators_ + i, rows};
      WriteScores(search_, scores, start + row * search_.table_step());
    }
  }

  const Search& search_;
  const CosinePlan& plan_;
  const int64_t depth_;
  const int64_t pitch_;
  const int64_t lines_;
  const Buffer<Work> sums_;  // and as much again for their transpose
  const Buffer<Work> widened_;
  Denominator denominators_[kMaxRows];
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_PAIRWISE_DOTS_H_
