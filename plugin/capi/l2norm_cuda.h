/* The CUDA kernels' C ABI (libl2norm_cuda).
 *
 * Tensors are contiguous, element-aligned and in device memory. y or dx may lie exactly over an
 * input of its own size; any other overlap with an input is refused. dscale may overlap any input.
 *
 * `stream` is a cudaStream_t of the current device. A call only enqueues kernels on it: it neither
 * allocates nor synchronises, so a CUDA graph can capture it. Functions that can fail return NULL
 * on success, or a static string that names the cause.
 *
 * `workspace` is device memory, aligned to 16 bytes, of at least the size that the matching query
 * gives. It needs no initial value, and is in use until the call's work on the stream is done. */
#ifndef L2NORM_CUDA_H_
#define L2NORM_CUDA_H_

#include <stddef.h>

#include "l2norm_problem.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Bytes of workspace: 0, so that NULL will do, unless rows are very long or dscale is wanted. */
size_t l2norm_cuda_forward_workspace(const l2norm_problem* problem);
size_t l2norm_cuda_backward_workspace(const l2norm_problem* problem, int32_t with_dscale);

/* Enough for every call on a tensor of this type whose extents are at most those of `largest`, for
 * hosts that plan memory ahead. It is at most 8 MiB without dscale. */
size_t l2norm_cuda_workspace_bound(const l2norm_problem* largest, int32_t with_dscale);

/* y = x / d * scale. `scale` is NULL when scale_count is 0. */
const char* l2norm_cuda_forward(const l2norm_problem* problem, const void* x, const void* scale,
                                void* y, void* workspace, void* stream);

/* The gradients of l2norm_cuda_forward. `dscale` may be NULL. */
const char* l2norm_cuda_backward(const l2norm_problem* problem, const void* dy, const void* x,
                                 const void* scale, void* dx, void* dscale, void* workspace,
                                 void* stream);

/* NULL if the kernels can run on the current device, else why not. */
const char* l2norm_cuda_check_device(void);

#ifdef __cplusplus
}
#endif

#endif /* L2NORM_CUDA_H_ */
