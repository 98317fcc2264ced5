/* The CPU kernels' C ABI (libl2norm).
 *
 * Tensors are contiguous, and may start at any byte address. An output may overlap any input, but
 * not another output. Lying exactly over an input costs nothing; where y or dx overlaps an input in
 * another way, that input is copied first.
 *
 * Every function may be called from any thread. Those that can fail return NULL on success, or a
 * static string that names the cause. */
#ifndef L2NORM_H_
#define L2NORM_H_

#include "l2norm_problem.h"
#include "l2norm_thread_pool.h"

#ifdef __cplusplus
extern "C" {
#endif

/* y = x / d * scale. `scale` is NULL when scale_count is 0. A NULL pool runs on this thread. */
const char* l2norm_cpu_forward(const l2norm_problem* problem, const void* x, const void* scale,
                               void* y, const l2norm_thread_pool* pool);

/* The gradients of l2norm_cpu_forward. `dscale` may be NULL. */
const char* l2norm_cpu_backward(const l2norm_problem* problem, const void* dy, const void* x,
                                const void* scale, void* dx, void* dscale,
                                const l2norm_thread_pool* pool);

/* c = sum(a * b) / max(d(a) * d(b), min_product), or 0 where that denominator is 0. `c` has the
 * inputs' broadcast shape without the normalised axes. If it overlaps an input, the result is
 * computed in a buffer of c's size first. */
const char* l2norm_cpu_cosine_similarity(const l2norm_cosine_problem* problem, const void* a,
                                         const void* b, void* c, const l2norm_thread_pool* pool);

/* The same for inputs of two types. `a` has the problem's type. One of the two may be int8 or
 * uint8, and `c` has the wider, in the order float64, float32, float16, bfloat16. */
const char* l2norm_cpu_mixed_cosine_similarity(const l2norm_cosine_problem* problem, int32_t b_type,
                                               const void* a, const void* b, void* c,
                                               const l2norm_thread_pool* pool);

/* The cosines of all pairs of rows: `a` is [..., N, D], `b` is [..., M, D] and `c` is [..., N, M].
 * The leading axes broadcast, and the problem's one normalised axis must be the last. Types and
 * overlaps are as above. The input with fewer rows is copied, and the other is read as it lies. */
const char* l2norm_cpu_pairwise_cosine_similarity(const l2norm_cosine_problem* problem,
                                                  int32_t b_type, const void* a, const void* b,
                                                  void* c, const l2norm_thread_pool* pool);

/* A parallel_for for hosts whose own has the form
 *   int32_t (*)(int64_t begin, int64_t end, int64_t grain, l2norm_task task, void* argument),
 * as PyTorch's torch_parallel_for has. The pool's context is that function's address. */
void l2norm_range_parallel_for(void* context, int64_t count, l2norm_task task, void* argument);

/* The index-th instruction set that this machine can run, widest first; NULL past the last. */
const char* l2norm_cpu_instruction_set(int32_t index);

/* Makes later calls in this process use the named instruction set in place of the widest. */
const char* l2norm_cpu_use_instruction_set(const char* name);

#ifdef __cplusplus
}
#endif

#endif /* L2NORM_H_ */
