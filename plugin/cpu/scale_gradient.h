// dS is a sum over all rows. Each task sums its own rows, and the tasks' sums are added in order,
// so that the result does not depend on the threads.
#ifndef L2NORM_CPU_SCALE_GRADIENT_H_
#define L2NORM_CPU_SCALE_GRADIENT_H_

#include <cstdint>
#include <vector>

#include "cpu/call.h"
#include "cpu/compensated_sum.h"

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

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_SCALE_GRADIENT_H_
