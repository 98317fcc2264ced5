#ifndef L2NORM_CPU_COMPENSATED_SUM_H_
#define L2NORM_CPU_COMPENSATED_SUM_H_

#include <hwy/base.h>

namespace l2norm::cpu {

// One step of Kahan's summation, for scalars and vectors: float64 has no wider type to sum in.
template <class Real>
HWY_INLINE void AddCompensated(Real& sum, Real& excess, Real term) {
  const Real corrected = term - excess;
  const Real next = sum + corrected;
  excess = (next - sum) - corrected;
  sum = next;
}

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_COMPENSATED_SUM_H_
