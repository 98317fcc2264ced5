// Runs work on the caller's threads, in the floating-point mode that the contract assumes.
#ifndef L2NORM_CPU_TASKS_H_
#define L2NORM_CPU_TASKS_H_

#include <cstdint>

#include "core/l2norm_thread_pool.h"

namespace l2norm::cpu {

// Less input than this is not worth waking a thread for.
inline constexpr int64_t kTaskBytes = int64_t{128} << 10;
inline constexpr int64_t kMaxTasks = 64;

using IndexedTask = void (*)(const void* closure, int64_t index);

// Throws if the pool returns without having run them all.
void RunTasks(const l2norm_thread_pool* pool, int64_t count, IndexedTask task, const void* closure);

// Calls task(i) for each i in [0, count), on this thread if `pool` is null.
template <class Task>
void RunTasks(const l2norm_thread_pool* pool, int64_t count, const Task& task) {
  const IndexedTask invoke = [](const void* closure, int64_t index) {
    (*static_cast<const Task*>(closure))(index);
  };
  RunTasks(pool, count, invoke, &task);
}

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_TASKS_H_
