// Runs work on the caller's threads, in the floating-point mode that the contract assumes.
#ifndef L2NORM_CPU_TASKS_H_
#define L2NORM_CPU_TASKS_H_

#include <atomic>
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

// One task's blocks. A pipeline is slow to fill and to drain, so given `begun`, which has a bit for
// each task, a task runs on into the blocks of the next ones until it meets one that has begun.
class Share {
 public:
  explicit Share(int64_t blocks, int64_t task = 0, int64_t tasks = 1,
                 std::atomic<uint64_t>* begun = nullptr);

  int64_t first() const { return first_; }
  // Whether this task is to run the block. Blocks are asked for in order.
  bool Claim(int64_t block) { return block < end_ || (begun_ != nullptr && ClaimNextTask()); }

 private:
  bool ClaimNextTask();

  int64_t blocks_;
  int64_t next_task_;
  int64_t tasks_;
  std::atomic<uint64_t>* begun_;
  int64_t first_;
  int64_t end_;
};

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_TASKS_H_
