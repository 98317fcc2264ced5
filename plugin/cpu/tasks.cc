#include "cpu/tasks.h"

#include <atomic>
#include <new>
#include <stdexcept>

#include "cpu/processor.h"

namespace l2norm::cpu {
namespace {

struct Job {
  IndexedTask task;
  const void* closure;
  std::atomic<int64_t> done;
  std::atomic<bool> lacks_memory;
};

void RunRange(int64_t begin, int64_t end, void* argument) {
  Job& job = *static_cast<Job*>(argument);
  const DefaultFloatMode mode;
  try {
    for (int64_t index = begin; index < end; ++index) job.task(job.closure, index);
  } catch (const std::bad_alloc&) {  // which must not pass through the host's code
    job.lacks_memory = true;
  }
  job.done += end - begin;
}

}  // namespace

void RunTasks(const l2norm_thread_pool* pool, int64_t count, IndexedTask task,
              const void* closure) {
  if (pool == nullptr || count == 1) {
    for (int64_t index = 0; index < count; ++index) task(closure, index);
    return;
  }
  Job job{task, closure, 0, false};
  pool->parallel_for(pool->context, count, RunRange, &job);
  if (job.lacks_memory) throw std::bad_alloc();
  if (job.done != count) throw std::runtime_error("tasks were left undone");
}

Share::Share(int64_t blocks, int64_t task, int64_t tasks, std::atomic<uint64_t>* begun)
    : blocks_(blocks),
      next_task_(task),
      tasks_(tasks),
      begun_(begun),
      first_(blocks * task / tasks),
      end_(begun == nullptr ? blocks * (task + 1) / tasks : first_) {}

bool Share::ClaimNextTask() {
  static_assert(kMaxTasks <= 64);
  if (next_task_ == tasks_) return false;
  const uint64_t bit = uint64_t{1} << next_task_;
  if ((begun_->fetch_or(bit) & bit) != 0) return false;
  end_ = blocks_ * ++next_task_ / tasks_;
  return true;
}

}  // namespace l2norm::cpu
