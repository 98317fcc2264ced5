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

}  // namespace l2norm::cpu
