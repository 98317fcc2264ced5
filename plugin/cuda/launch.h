// The CUDA kernels' entry points for the adapters. capi/l2norm_cuda.h says how they behave.
#ifndef L2NORM_CUDA_LAUNCH_H_
#define L2NORM_CUDA_LAUNCH_H_

#include "core/problem.h"

namespace l2norm::cuda {

size_t WorkspaceSize(const l2norm_problem* problem, Computation computation, bool with_dscale);
const char* Enqueue(Operands operands, void* workspace, void* stream);

}  // namespace l2norm::cuda

#endif  // L2NORM_CUDA_LAUNCH_H_
