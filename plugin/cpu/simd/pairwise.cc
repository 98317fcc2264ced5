// PairwiseCosineSimilarity, compiled once per instruction set: shares the batches, or else the
// table's rows, among threads. The order of every sum follows from the shapes alone, so threads do
// not change a bit.
#include "cpu/simd/pairwise_dots.h"
#include "cpu/simd/pairwise_strips.h"
#include "cpu/tasks.h"

namespace l2norm::cpu::L2NORM_ISA {
namespace {

// Method is ByDots or ByStrips. Work is shared out in granules, each some rows of one matrix.
template <class Method>
class PairwiseKernel {
 public:
  explicit PairwiseKernel(const Search& search)
      : search_(search),
        query_room_(Method::QueryRoom(search)),
        block_rows_(Method::BlockRows(search)),
        query_granules_(Granules(search.queries)),
        table_granules_(Granules(search.table)) {}

  void Run() const {
    const AxisGroup& batches = search_.pairs.batches;
    const double row_bytes = search_.plan.length * InputSize(search_.table_type());
    // Comparing an element with a query takes about as long as reading half a byte.
    const double batch_bytes =
        static_cast<double>(search_.table.matrices.count() * search_.table.rows) *
        (row_bytes + 0.5 * search_.query_count() * search_.plan.length);
    const int64_t batch_tasks = Tasks(batch_bytes * batches.count(), batches.count());
    const int64_t table_tasks = Tasks(batch_bytes, table_granules_);
    if (batch_tasks >= table_tasks) {
      return Share(batches.count(), batch_tasks, [&](Method& method, int64_t first, int64_t end) {
        const Queries queries = NewQueries();
        for (int64_t index = first; index < end; ++index) {
          const Offsets batch = batches.Advanced({}, index);
          Prepare(method, batch, queries, 0, query_granules_);
          Compare(method, batch, queries, 0, table_granules_);
        }
      });
    }
    const Queries queries = NewQueries();
    const double query_bytes =
        static_cast<double>(search_.query_count()) * search_.plan.length * sizeof(Work);
    for (int64_t index = 0; index < batches.count(); ++index) {
      const Offsets batch = batches.Advanced({}, index);
      Share(query_granules_, Tasks(query_bytes, query_granules_),
            [&](Method& method, int64_t first, int64_t end) {
              Prepare(method, batch, queries, first, end);
            });
      Share(table_granules_, table_tasks, [&](Method& method, int64_t first, int64_t end) {
        Compare(method, batch, queries, first, end);
      });
    }
  }

 private:
  using Work = typename Method::Work;
  using Queries = UnitRowBuffer<Work>;

  static int64_t Granules(const PairwisePlan::Input& input) {
    return input.matrices.count() * hwy::DivCeil(input.rows, Method::kGranule);
  }

  // Calls visit(matrix, first row, end row) for each matrix that has some of granules [first, end).
  template <class Visit>
  static void ForEachMatrix(const PairwisePlan::Input& input, int64_t first, int64_t end,
                            const Visit& visit) {
    const int64_t granules = hwy::DivCeil(input.rows, Method::kGranule);
    for (int64_t matrix = first / granules; matrix * granules < end; ++matrix) {
      const int64_t start = matrix * granules;
      visit(matrix, std::max<int64_t>(first - start, 0) * Method::kGranule,
            std::min((end - start) * Method::kGranule, input.rows));
    }
  }

  int64_t Tasks(double bytes, int64_t parts) const {
    if (search_.call.pool == nullptr) return 1;
    return static_cast<int64_t>(
        std::clamp<double>(bytes / kTaskBytes, 1, std::min(parts, kMaxTasks)));
  }

  template <class Task>
  void Share(int64_t parts, int64_t tasks, const Task& task) const {
    RunTasks(search_.call.pool, tasks, [&](int64_t index) {
      Method method(search_);
      task(method, parts * index / tasks, parts * (index + 1) / tasks);
    });
  }

  Queries NewQueries() const {
    return {search_.queries.matrices.count() * query_room_, search_.plan.length};
  }

  HWY_NOINLINE void Prepare(Method& method, Offsets batch, const Queries& queries, int64_t first,
                            int64_t end) const {
    ForEachMatrix(search_.queries, first, end, [&](int64_t matrix, int64_t row, int64_t end_row) {
      const Offsets start = search_.queries.matrices.Advanced(batch, matrix);
      method.PrepareQueries(search_.RowsOf(!search_.table_is_a, start, row, end_row - row),
                            queries.Part(matrix * query_room_ + row, end_row - row));
    });
  }

  HWY_NOINLINE void Compare(Method& method, Offsets batch, const Queries& queries, int64_t first,
                            int64_t end) const {
    const AxisGroup& query_matrices = search_.queries.matrices;
    const int64_t c_step = search_.table_is_a ? search_.pairs.c_pitch : 1;
    ForEachMatrix(search_.table, first, end, [&](int64_t matrix, int64_t row, int64_t end_row) {
      const Offsets start = search_.table.matrices.Advanced(batch, matrix);
      for (; row < end_row; row += block_rows_) {
        method.Open(
            search_.RowsOf(search_.table_is_a, start, row, std::min(block_rows_, end_row - row)));
        for (int64_t index = 0; index < query_matrices.count(); ++index) {
          method.Compare(queries.Part(index * query_room_, search_.queries.rows),
                         query_matrices.Advanced(start, index).c + row * c_step);
        }
      }
    });
  }

  const Search& search_;
  int64_t query_room_;  // in rows, for each matrix
  int64_t block_rows_;
  int64_t query_granules_;
  int64_t table_granules_;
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
