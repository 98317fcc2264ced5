// The careful path of float64, which has no wider type: one row at a time, rescaled so that nothing
// leaves the range.
#ifndef L2NORM_CPU_CAREFUL_ROW_H_
#define L2NORM_CPU_CAREFUL_ROW_H_

#include <cstdint>

#include "cpu/call.h"
#include "cpu/scale_gradient.h"

namespace l2norm::cpu {

// Computes the row whose first element is at `offset`, and adds its part of dS to `totals`.
void CarefulRow(const Call& call, int64_t offset, ScaleTotals totals);

// The cosine of the two rows that start at `a` and `b`.
double CarefulCosine(const CosinePlan& plan, const void* a, const void* b);

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_CAREFUL_ROW_H_
