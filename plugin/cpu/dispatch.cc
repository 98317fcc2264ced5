#include "cpu/dispatch.h"

#include <atomic>
#include <cstring>
#include <iterator>
#include <new>
#include <utility>
#include <vector>

#include "cpu/call.h"
#include "cpu/processor.h"
#include "cpu/tasks.h"

namespace l2norm::cpu {
namespace {

struct Kernel {
  const char* name;
  bool (*can_run)();
  void (*run)(const Call&);
  void (*run_cosine)(const CosineCall&);
  void (*run_pairwise)(const CosineCall&);
};

// A processor that can run one can run all before it. Narrowest first, because LLVM's linker reads
// their code in this order, and keeps the first copy of an inline function that several share.
constexpr Kernel kKernels[] = {
    {"baseline", [] { return true; }, baseline::Run, baseline::RunCosine, baseline::RunPairwise},
#ifdef L2NORM_HAS_AVX2
    {"avx2", HasAvx2, avx2::Run, avx2::RunCosine, avx2::RunPairwise},
#endif
#ifdef L2NORM_HAS_AVX512
    {"avx512", HasAvx512, avx512::Run, avx512::RunCosine, avx512::RunPairwise},
#endif
};

const Kernel* FindWidest() noexcept {
  const Kernel* kernel = std::end(kKernels) - 1;
  while (!kernel->can_run()) --kernel;
  return kernel;
}

// Asking the processor is slow in a virtual machine, so it is asked once.
const Kernel* Widest() noexcept {
  static const Kernel* const widest = FindWidest();
  return widest;
}

std::atomic<const Kernel*> chosen{Widest()};

// Points `input` at a copy if the output would destroy it.
std::vector<char> Protect(const Call& call, const void*& input, int64_t count) {
  if (!Clobbers(call, input, count)) return {};
  const auto* bytes = static_cast<const char*>(input);
  std::vector<char> copy(bytes, bytes + count * ElementSize(call.problem.type));
  input = copy.data();
  return copy;
}

const char* RunNormalisation(Call call) {
  if (const char* error = CheckBuilt(call.computation, call.problem.type)) return error;
  if (const char* error = CheckOperands(call)) return error;
  if (call.problem.scale_count == 0) call.dscale = nullptr;
  const int64_t count = ElementCount(call.problem);
  if (count == 0) {
    if (call.dscale != nullptr) {
      std::memset(call.dscale, 0, call.problem.scale_count * ElementSize(call.problem.type));
    }
    return nullptr;
  }
  const std::vector<char> copies[] = {Protect(call, call.dy, count), Protect(call, call.x, count),
                                      Protect(call, call.scale, call.problem.scale_count)};
  chosen.load(std::memory_order_relaxed)->run(call);
  return nullptr;
}

// The formula is symmetric.
void SwapInputs(CosineCall& call) {
  std::swap(call.a, call.b);
  std::swap(call.plan.a_type, call.plan.b_type);
  std::swap(call.plan.a_count, call.plan.b_count);
  std::swap(call.plan.a_step, call.plan.b_step);
  for (CosinePlan::Axis& axis : call.plan.axes) std::swap(axis.a_stride, axis.b_stride);
}

// With only a few pairs in each batch, nothing repays normalising a side first. CosineSimilarity's
// loops take the same plan.
bool HasFewPairs(const CosinePlan& plan) {
  int64_t pairs = 1;
  for (const CosinePlan::Axis& axis : plan.axes) {
    if (axis.a_stride == 0 || axis.b_stride == 0) pairs *= axis.extent;
  }
  return pairs <= 4 && CheckBuilt(Computation::kCosine, plan.a_type, plan.b_type) == nullptr;
}

const char* RunCosine(const Operands& operands, const l2norm_thread_pool* pool) {
  if (const char* error = CheckBuilt(operands.computation, operands.cosine.type, operands.b_type))
    return error;
  CosineCall call{{}, operands.x, operands.b, operands.out, pool};
  const CosinePlan& plan = call.plan;
  if (const char* error = PlanCosine(operands, call.plan)) return error;
  if (plan.count == 0) return nullptr;
  if (call.c == nullptr) return kNullTensor;
  const size_t bytes = plan.count * ElementSize(plan.type);
  if (plan.length == 0) {
    std::memset(call.c, 0, bytes);
    return nullptr;
  }
  if (call.a == nullptr || call.b == nullptr) return kNullTensor;
  const bool is_pairwise = operands.computation == Computation::kPairwise && !HasFewPairs(plan);
  if ((is_pairwise ? plan.axes.back().b_stride : plan.axes.back().a_stride) == 0) SwapInputs(call);
  // A result that lies over an input waits here until every row has been read.
  std::vector<char> staged;
  if (Overlap(call.c, bytes, call.a, plan.a_count * InputSize(plan.a_type)) ||
      Overlap(call.c, bytes, call.b, plan.b_count * InputSize(plan.b_type))) {
    staged.resize(bytes);
    call.c = staged.data();
  }
  const Kernel& kernel = *chosen.load(std::memory_order_relaxed);
  (is_pairwise ? kernel.run_pairwise : kernel.run_cosine)(call);
  if (!staged.empty()) std::memcpy(operands.out, staged.data(), bytes);
  return nullptr;
}

}  // namespace

const char* Run(const Operands& operands, const l2norm_thread_pool* pool) noexcept try {
  const DefaultFloatMode mode;
  return IsCosine(operands.computation) ? RunCosine(operands, pool)
                                        : RunNormalisation({operands, pool});
} catch (const std::bad_alloc&) {
  return "out of memory";
} catch (...) {
  return "the thread pool did not run every task";
}

const char* InstructionSet(int index) noexcept {
  const Kernel* widest = Widest();
  return index >= 0 && index <= widest - kKernels ? widest[-index].name : nullptr;
}

const char* UseInstructionSet(const char* name) noexcept {
  for (const Kernel* kernel = kKernels; name != nullptr && kernel <= Widest(); ++kernel) {
    if (std::strcmp(kernel->name, name) == 0) {
      chosen = kernel;
      return nullptr;
    }
  }
  return "this machine cannot run that instruction set";
}

}  // namespace l2norm::cpu
