// The CPU kernels' entry points. They behave as the functions of capi/l2norm.h do.
#ifndef L2NORM_CPU_DISPATCH_H_
#define L2NORM_CPU_DISPATCH_H_

#include "core/l2norm_problem.h"
#include "core/l2norm_thread_pool.h"

namespace l2norm::cpu {

const char* Forward(const l2norm_problem* problem, const void* x, const void* scale, void* y,
                    const l2norm_thread_pool* pool) noexcept;

const char* Backward(const l2norm_problem* problem, const void* dy, const void* x,
                     const void* scale, void* dx, void* dscale,
                     const l2norm_thread_pool* pool) noexcept;

const char* InstructionSet(int index) noexcept;
const char* UseInstructionSet(const char* name) noexcept;

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_DISPATCH_H_
