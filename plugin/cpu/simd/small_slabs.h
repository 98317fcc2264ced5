// A slab is the length x inner elements at one outer index. Where slabs are too small or too narrow
// to fill vectors, a batch of them is transposed in the cache, so that their rows lie side by side.
#ifndef L2NORM_CPU_SIMD_SMALL_SLABS_H_
#define L2NORM_CPU_SIMD_SMALL_SLABS_H_

#include "cpu/call.h"
#include "cpu/scale_gradient.h"

namespace l2norm::cpu::L2NORM_ISA {

bool HasSmallSlabs(const l2norm_problem& problem);

// `run` computes one transposed batch on this thread, and adds its part of dS to the totals.
void RunSmallSlabs(const Call& call, void (*run)(const Call&, ScaleTotals));

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_SMALL_SLABS_H_
