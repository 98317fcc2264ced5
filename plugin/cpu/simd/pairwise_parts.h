// What the two ways to compare all pairs share. The queries are the input with fewer rows, and are
// normalised once. The table is the other input, and is read one block at a time.
#ifndef L2NORM_CPU_SIMD_PAIRWISE_PARTS_H_
#define L2NORM_CPU_SIMD_PAIRWISE_PARTS_H_

#include <cmath>
#include <limits>

#include "cpu/pairwise_plan.h"
#include "cpu/simd/unit_rows.h"

namespace l2norm::cpu::L2NORM_ISA {

// A tile keeps its sums in three quarters of the vector registers.
inline constexpr int kTileSums = HWY_ARCH_ARM_A64 || HWY_TARGET <= HWY_AVX3 ? 24 : 12;

struct Search {
  explicit Search(const CosineCall& cosine)
      : call(cosine),
        plan(cosine.plan),
        pairs(plan),
        table_is_a(pairs.a.matrices.count() * pairs.a.rows >=
                   pairs.b.matrices.count() * pairs.b.rows),
        table(table_is_a ? pairs.a : pairs.b),
        queries(table_is_a ? pairs.b : pairs.a) {}

  int32_t table_type() const { return table_is_a ? plan.a_type : plan.b_type; }
  int64_t query_count() const { return queries.matrices.count() * queries.rows; }

  // In the result, from one row of that input to the next.
  int64_t table_step() const { return table_is_a ? pairs.c_pitch : 1; }
  int64_t query_step() const { return table_is_a ? 1 : pairs.c_pitch; }

  Rows RowsOf(bool of_a, Offsets matrix, int64_t first, int64_t count) const {
    const int32_t type = of_a ? plan.a_type : plan.b_type;
    const int64_t start = (of_a ? matrix.a : matrix.b) + first * plan.length;
    return {ElementAt(of_a ? call.a : call.b, type, start), type, count};
  }

  const CosineCall& call;
  const CosinePlan& plan;
  const PairwisePlan pairs;
  const bool table_is_a;
  const PairwisePlan::Input& table;
  const PairwisePlan::Input& queries;
};

// Some rows of each matrix of one batch's queries, as they meet some rows of the table.
template <class Work>
struct Queries {
  const Search& search;
  UnitRows<Work> first_matrix;
  int64_t room;    // in rows, from one matrix to the next
  int64_t result;  // the element for the first of those queries and the first of those rows

  int64_t matrices() const { return search.queries.matrices.count(); }
  UnitRows<Work> Matrix(int64_t index) const {
    return first_matrix.Part(index * room, first_matrix.count);
  }
  int64_t ResultOf(int64_t matrix, int64_t row) const {
    return search.queries.matrices.Advanced({0, 0, result + row * search.table_step()}, matrix).c;
  }
};

// Prefetches the table in even steps, so that memory and arithmetic overlap. It counts in bytes.
class Lookahead {
 public:
  Lookahead(const void* block, int64_t distance, int64_t step)
      : block_(static_cast<const char*>(block)), at_(distance), step_(step) {}

  template <Cache kCache, int kPlaces = 1>
  HWY_INLINE void Step(int64_t gap = 0) {
    for (int place = 0; place < kPlaces; ++place) Prefetch<kCache>(block_, at_ + place * gap);
    at_ += step_;
  }

 private:
  const char* block_;
  int64_t at_;
  int64_t step_;
};

// Rounding must not carry a cosine past 1. NaN stays: on x86 it wins as the second operand.
template <class Vector>
HWY_INLINE Vector WithinOne(Vector cosines) {
  const Vector one = hn::Set(hn::DFromV<Vector>(), 1);
  if constexpr (HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128) {
    return hn::Min(one, hn::Max(hn::Neg(one), cosines));
  }
  return hn::IfThenElse(hn::Abs(cosines) > one, hn::CopySignToAbs(one, cosines), cosines);
}

// The cosines of some rows of A with some of B, before min_product and the result's rounding.
template <class Work>
struct Scores {
  Work* values;
  int64_t pitch;
  const Denominator* a;
  int64_t a_count;
  const Denominator* b;
  int64_t b_count;
};

// Whether min_product could exceed a product of denominators. A zero row scores 0 either way.
template <class Work>
bool MayClamp(const Scores<Work>& scores, double min_product) {
  const auto least = [](const Denominator* rows, int64_t count) {
    double value = std::numeric_limits<double>::max();
    for (int64_t i = 0; i < count; ++i) {
      if (rows[i].exponent != 0) return 0.0;
      if (rows[i].value > 0 && rows[i].value < value) value = rows[i].value;
    }
    return value;
  };
  return min_product > 0 &&
         least(scores.a, scores.a_count) * least(scores.b, scores.b_count) < min_product;
}

template <class Work>
HWY_NOINLINE void ApplyMinProduct(const Scores<Work>& scores, double min_product) {
  for (int64_t i = 0; i < scores.a_count; ++i) {
    for (int64_t j = 0; j < scores.b_count; ++j) {
      const double product = scores.a[i].value * scores.b[j].value;
      const int exponent = scores.a[i].exponent + scores.b[j].exponent;
      const double least = exponent == 0 ? min_product : std::ldexp(min_product, exponent);
      Work& score = scores.values[i * scores.pitch + j];
      if (product < least) score = static_cast<Work>(score * (product / least));
    }
  }
}

// To the result, from its element `start` on.
template <class Work>
HWY_NOINLINE void WriteScores(const Search& search, const Scores<Work>& scores, int64_t start) {
  const CosinePlan& plan = search.plan;
  if (MayClamp(scores, plan.min_product)) ApplyMinProduct(scores, plan.min_product);
  NarrowRows({scores.a_count, scores.b_count, scores.pitch, search.pairs.c_pitch}, scores.values,
             plan.type, ElementAt(search.call.c, plan.type, start));
}

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_PAIRWISE_PARTS_H_
