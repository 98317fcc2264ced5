// dS is a sum over all rows. Each task sums its own rows, and the tasks' sums are added in order,
// so that the result does not depend on the threads.
#ifndef L2NORM_CPU_SCALE_GRADIENT_H_
#define L2NORM_CPU_SCALE_GRADIENT_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "cpu/call.h"
#include "cpu/compensated_sum.h"
#include "cpu/tasks.h"

namespace l2norm::cpu {

// One task's running sums, one per element of S. Null when dS is not wanted.
struct ScaleTotals {
  double* sum = nullptr;
  double* excess = nullptr;

  HWY_INLINE void Add(int64_t index, double term) const {
    AddCompensated(sum[index], excess[index], term);
  }
};

class ScaleGradient {
 public:
  // Each task holds its own sums. This limit keeps their memory from growing with X.
  static int64_t TaskLimit(const Call& call);

  ScaleGradient(const Call& call, int64_t tasks);
  ~ScaleGradient();

  ScaleTotals Of(int64_t task);
  void Store();

 private:
  const Call& call_;
  int64_t tasks_;
  int64_t pitch_;
  std::vector<double> sums_;
};

inline int64_t WorthwhileTasks(const Call& call) {
  const size_t bytes = ElementSize(call.problem.type) * (call.dy == nullptr ? 1 : 2);
  return ElementCount(call.problem) / (kTaskBytes / static_cast<int64_t>(bytes));
}

// Shares out [0, blocks) to calls of run(share, totals), and stores dS if it is wanted.
template <class Run>
void RunSummingScale(const Call& call, int64_t blocks, const Run& run) {
  const int64_t tasks = std::clamp<int64_t>(
      WorthwhileTasks(call), 1, std::min({kMaxTasks, blocks, ScaleGradient::TaskLimit(call)}));
  ScaleGradient dscale(call, tasks);
  std::atomic<uint64_t> begun = 0;
  RunTasks(call.pool, tasks, [&](int64_t task) {
    // Each task has its own sums for dS, so it must keep to its own blocks.
    Share share(blocks, task, tasks, call.dscale == nullptr && tasks > 1 ? &begun : nullptr);
    const ScaleTotals totals = dscale.Of(task);
    run(share, totals);
  });
  dscale.Store();
}

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_SCALE_GRADIENT_H_
