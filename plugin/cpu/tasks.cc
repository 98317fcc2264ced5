#include "cpu/tasks.h"

#include <atomic>
#include <stdexcept>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace l2norm::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kDefaultMode = 0x1f80;  // MXCSR with every exception masked
constexpr uint64_t kStatusFlags = 0x3f;
uint64_t ReadMode() { return _mm_getcsr() & ~kStatusFlags; }
void WriteMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kDefaultMode = 0;
uint64_t ReadMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void WriteMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "l2norm's CPU kernels support x86-64 and ARM64"
#endif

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

DefaultFloatMode::DefaultFloatMode() : hosts_mode_(ReadMode()) {
  if (hosts_mode_ != kDefaultMode) WriteMode(kDefaultMode);
}

DefaultFloatMode::~DefaultFloatMode() {
  if (hosts_mode_ != kDefaultMode) WriteMode(hosts_mode_);
}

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
