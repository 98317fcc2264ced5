#include "capi/l2norm.h"

#include "cpu/dispatch.h"

using l2norm::Computation;

const char* l2norm_cpu_forward(const l2norm_problem* problem, const void* x, const void* scale,
                               void* y, const l2norm_thread_pool* pool) {
  if (problem == nullptr) return l2norm::kNullProblem;
  return l2norm::cpu::Run({Computation::kForward, *problem, nullptr, x, scale, y}, pool);
}

const char* l2norm_cpu_backward(const l2norm_problem* problem, const void* dy, const void* x,
                                const void* scale, void* dx, void* dscale,
                                const l2norm_thread_pool* pool) {
  if (problem == nullptr) return l2norm::kNullProblem;
  return l2norm::cpu::Run({Computation::kGradient, *problem, dy, x, scale, dx, dscale}, pool);
}

const char* l2norm_cpu_cosine_similarity(const l2norm_cosine_problem* problem, const void* a,
                                         const void* b, void* c, const l2norm_thread_pool* pool) {
  if (problem == nullptr) return l2norm::kNullProblem;
  return l2norm_cpu_mixed_cosine_similarity(problem, problem->type, a, b, c, pool);
}

const char* l2norm_cpu_mixed_cosine_similarity(const l2norm_cosine_problem* problem, int32_t b_type,
                                               const void* a, const void* b, void* c,
                                               const l2norm_thread_pool* pool) {
  if (problem == nullptr) return l2norm::kNullProblem;
  return l2norm::cpu::Run(
      {Computation::kCosine, {}, nullptr, a, nullptr, c, nullptr, b, *problem, b_type}, pool);
}

const char* l2norm_cpu_pairwise_cosine_similarity(const l2norm_cosine_problem* problem,
                                                  int32_t b_type, const void* a, const void* b,
                                                  void* c, const l2norm_thread_pool* pool) {
  if (problem == nullptr) return l2norm::kNullProblem;
  return l2norm::cpu::Run(
      {Computation::kPairwise, {}, nullptr, a, nullptr, c, nullptr, b, *problem, b_type}, pool);
}

void l2norm_range_parallel_for(void* context, int64_t count, l2norm_task task, void* argument) {
  using HostParallelFor = int32_t (*)(int64_t, int64_t, int64_t, l2norm_task, void*);
  // A host that fails leaves tasks undone, which the kernels notice and report.
  reinterpret_cast<HostParallelFor>(context)(0, count, 1, task, argument);
}

const char* l2norm_cpu_instruction_set(int32_t index) { return l2norm::cpu::InstructionSet(index); }

const char* l2norm_cpu_use_instruction_set(const char* name) {
  return l2norm::cpu::UseInstructionSet(name);
}
