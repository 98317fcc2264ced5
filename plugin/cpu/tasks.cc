#include "cpu/tasks.h"

#include <atomic>
#include <stdexcept>

#include "cpu/processor.h"

namespace l2norm::cpu {
namespace {

struct Job {
  IndexedTask task;
  const void* closure;
  std::atomic<int64_t> done;
};

void RunRange(int64_t begin, int64_t end, void* argument) {
  Job& job = *static_cast<Job*>(argument);
  const DefaultFloatMode mode;
  for (int64_t index = begin; index < end; ++index) job.task(job.closure, index);
  job.done += end - begin;
}

}  // namespace

void RunTasks(const l2norm_thread_pool* pool, int64_t count, IndexedTask task,
              const void* closure) {
  if (pool == nullptr || count == 1) {
    for (int64_t index = 0; index < count; ++index) task(closure, index);
    return;
  }
  Job job{task, closure, 0};
  pool->parallel_for(pool->context, count, RunRange, &job);
  if (job.done != count) throw std::runtime_error("tasks were left undone");
}

}  // namespace l2norm::cpu
