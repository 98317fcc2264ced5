// PairwiseCosineSimilarity, compiled once per instruction set: shares the batches, or else the
// table's rows, among threads. The order of every sum follows from the shapes alone, so threads do
// not change a bit.
#include "cpu/simd/pairwise_dots.h"
#include "cpu/simd/pairwise_strips.h"
#include "cpu/tasks.h"

namespace l2norm::cpu::L2NORM_ISA {
namespace {

// Part `index` of `parts` equal ones.
struct Share {
  int64_t index = 0;
  int64_t parts = 1;

  int64_t First(int64_t count) const { return parts == 1 ? 0 : count * index / parts; }
  int64_t End(int64_t count) const { return parts == 1 ? count : count * (index + 1) / parts; }
};

// Divides each matrix of an input into granules of rows, which threads share out.
class Granules {
 public:
  Granules(const PairwisePlan::Input& input, int64_t rows)
      : input_(input), rows_(rows), per_matrix_(hwy::DivCeil(input.rows, rows)) {}

  int64_t count() const { return input_.matrices.count() * per_matrix_; }

  // Calls visit(matrix, its offsets, first row, count of rows) for each matrix in the share.
  template <class Visit>
  void ForEachMatrix(const Offsets& batch, Share share, const Visit& visit) const {
    const int64_t first = share.First(count());
    const int64_t end = share.End(count());
    for (int64_t matrix = first == 0 ? 0 : first / per_matrix_; matrix * per_matrix_ < end;
         ++matrix) {
      const int64_t row = std::max<int64_t>(first - matrix * per_matrix_, 0) * rows_;
      const int64_t end_row = std::min((end - matrix * per_matrix_) * rows_, input_.rows);
      visit(matrix, input_.matrices.Advanced(batch, matrix), row, end_row - row);
    }
  }

 private:
  const PairwisePlan::Input& input_;
  int64_t rows_;
  int64_t per_matrix_;
};

// Method is ByDots or ByStrips.
template <class Method>
class PairwiseKernel {
 public:
  explicit PairwiseKernel(const Search& search)
      : search_(search),
        query_room_(Method::QueryRoom(search)),
        queries_(search.queries, Lanes<Work>::kCount),
        table_(search.table, Method::TaskRows(search)) {}

  HWY_NOINLINE void Run() const {
    const AxisGroup& batches = search_.pairs.batches;
    const auto length = static_cast<double>(search_.plan.length);
    // Comparing an element with a query takes about as long as reading half a byte.
    const double bytes = length * search_.table.matrices.count() * search_.table.rows *
                         (InputSize(search_.table_type()) + 0.5 * search_.query_count());
    const int64_t batch_tasks = Tasks(bytes * batches.count(), batches.count());
    const int64_t table_parts = Tasks(bytes, table_.count());
    const int64_t most_parts =
        std::min(kMaxTasks / table_parts, search_.queries.rows / kFewestQueries);
    const int64_t query_parts =
        search_.table_is_a ? 1 : Tasks(bytes / table_parts, std::max<int64_t>(most_parts, 1));
    if (batch_tasks >= table_parts * query_parts) {
      return InTasks(batch_tasks, [&](Method& method, Share share) {
        const UnitRowBuffer<Work> queries = NewQueries();
        for (int64_t index = share.First(batches.count()), end = share.End(batches.count());
             index < end; ++index) {
          const Offsets batch = batches.Advanced({}, index);
          Prepare(method, batch, queries, {});
          Compare(method, batch, queries, {}, {});
        }
      });
    }
    const UnitRowBuffer<Work> queries = NewQueries();
    const int64_t preparers =
        Tasks(length * search_.query_count() * sizeof(Work), queries_.count());
    for (int64_t index = 0; index < batches.count(); ++index) {
      const Offsets batch = batches.Advanced({}, index);
      InTasks(preparers,
              [&](Method& method, Share share) { Prepare(method, batch, queries, share); });
      InTasks(table_parts * query_parts, [&](Method& method, Share share) {
        Compare(method, batch, queries, {share.index % table_parts, table_parts},
                {share.index / table_parts, query_parts});
      });
    }
  }

 private:
  using Work = typename Method::Work;
  // Tasks that share a part of the table each prepare it, which takes this many queries to repay.
  static constexpr int64_t kFewestQueries = 256;

  int64_t Tasks(double bytes, int64_t most) const {
    if (search_.call.pool == nullptr) return 1;
    return static_cast<int64_t>(
        std::clamp<double>(bytes / kTaskBytes, 1, std::min(most, kMaxTasks)));
  }

  template <class Task>
  void InTasks(int64_t count, const Task& task) const {
    RunTasks(search_.call.pool, count, [&](int64_t index) {
      Method method(search_);
      task(method, Share{index, count});
    });
  }

  UnitRowBuffer<Work> NewQueries() const {
    return {search_.queries.matrices.count() * query_room_, Method::QueryPitch(search_)};
  }

  HWY_NOINLINE void Prepare(Method& method, const Offsets& batch,
                            const UnitRowBuffer<Work>& queries, Share share) const {
    queries_.ForEachMatrix(
        batch, share, [&](int64_t matrix, Offsets at, int64_t row, int64_t rows) {
          method.PrepareQueries(search_.RowsOf(!search_.table_is_a, at, row, rows),
                                queries.Part(matrix * query_room_ + row, rows));
        });
  }

  HWY_NOINLINE void Compare(Method& method, const Offsets& batch,
                            const UnitRowBuffer<Work>& queries, Share of_table,
                            Share of_queries) const {
    const int64_t first = of_queries.First(search_.queries.rows);
    const UnitRows<Work> part = queries.Part(first, of_queries.End(search_.queries.rows) - first);
    table_.ForEachMatrix(batch, of_table, [&](int64_t, Offsets at, int64_t row, int64_t rows) {
      const int64_t result = at.c + first * search_.query_step() + row * search_.table_step();
      method.Compare(search_.RowsOf(search_.table_is_a, at, row, rows),
                     {search_, part, query_room_, result});
    });
  }

  const Search& search_;
  int64_t query_room_;  // in rows, for each matrix
  Granules queries_;
  Granules table_;
};

}  // namespace

void RunPairwise(const CosineCall& call) {
  WithElementType(call.plan.type, [&](auto element) {
    if constexpr (kBuildsCosine) {
      using Work = typename Lanes<decltype(element)>::Work;
      const Search search(call);
      ByDots<Work>::Suits(search) ? PairwiseKernel<ByDots<Work>>(search).Run()
                                  : PairwiseKernel<ByStrips<Work>>(search).Run();
    }
  });
}

}  // namespace l2norm::cpu::L2NORM_ISA
