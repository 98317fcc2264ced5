#include "cpu/dispatch.h"
#include "onnxruntime/device.h"
#include "onnxruntime/status.h"

namespace l2norm::ort {
namespace {

struct Host {
  const OrtApi& api;
  const OrtKernelContext* context;
};

void ParallelFor(void* context, int64_t count, l2norm_task task, void* argument) {
  struct Job {
    l2norm_task task;
    void* argument;
  } job{task, argument};
  const auto run_one = [](void* data, size_t index) {
    const Job& job = *static_cast<Job*>(data);
    const auto begin = static_cast<int64_t>(index);
    job.task(begin, begin + 1, job.argument);
  };
  const Host& host = *static_cast<Host*>(context);
  Check(host.api, host.api.KernelContext_ParallelFor(host.context, run_one, count, 0, &job));
}

const char* Run(const OrtApi& api, const OrtKernelContext* context, const Operands& operands) {
  Host host{api, context};
  const l2norm_thread_pool pool{ParallelFor, &host};
  return cpu::Run(operands, &pool);
}

}  // namespace

const Device kCpuDevice{"CPUExecutionProvider", Run};

}  // namespace l2norm::ort
