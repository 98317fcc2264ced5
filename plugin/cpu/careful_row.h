// The careful path of a cosine in float64, which has no wider type, and of all pairs: one row at a
// time, rescaled so that nothing leaves the range.
#ifndef L2NORM_CPU_CAREFUL_ROW_H_
#define L2NORM_CPU_CAREFUL_ROW_H_

#include "cpu/call.h"

namespace l2norm::cpu {

// The cosine of the two rows that start at `a` and `b`.
double CarefulCosine(const CosinePlan& plan, const void* a, int64_t a_step, const void* b,
                     int64_t b_step);

// The d of a row that was multiplied by 2^exponent.
struct Denominator {
  double value;
  int exponent;
};

// Divides a contiguous row of float32 or float64 by its d, in place.
template <class Work>
Denominator NormaliseCarefully(Work* row, int64_t length, const Epsilons<double>& epsilons);

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_CAREFUL_ROW_H_
