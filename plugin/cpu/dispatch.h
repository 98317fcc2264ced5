// The CPU kernels' entry points. capi/l2norm.h says how they behave.
#ifndef L2NORM_CPU_DISPATCH_H_
#define L2NORM_CPU_DISPATCH_H_

#include "core/l2norm_thread_pool.h"
#include "core/problem.h"

namespace l2norm::cpu {

const char* Run(const Operands& operands, const l2norm_thread_pool* pool) noexcept;
const char* InstructionSet(int index) noexcept;
const char* UseInstructionSet(const char* name) noexcept;

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_DISPATCH_H_
