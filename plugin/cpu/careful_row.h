// The careful path of a cosine in float64, which has no wider type: one row at a time, rescaled so
// that nothing leaves the range.
#ifndef L2NORM_CPU_CAREFUL_ROW_H_
#define L2NORM_CPU_CAREFUL_ROW_H_

#include "cpu/call.h"

namespace l2norm::cpu {

// The cosine of the two rows that start at `a` and `b`.
double CarefulCosine(const CosinePlan& plan, const void* a, const void* b);

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_CAREFUL_ROW_H_
