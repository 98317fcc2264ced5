/* How a host lends its threads to the CPU kernels. */
#ifndef L2NORM_THREAD_POOL_H_
#define L2NORM_THREAD_POOL_H_

#include <stdint.h>

typedef void (*l2norm_task)(int64_t begin, int64_t end, void* argument);

/* parallel_for covers [0, count) with disjoint calls of `task`, and returns
 * when all are done. */
typedef struct l2norm_thread_pool {
  void (*parallel_for)(void* context, int64_t count, l2norm_task task, void* argument);
  void* context;
} l2norm_thread_pool;

#endif /* L2NORM_THREAD_POOL_H_ */
