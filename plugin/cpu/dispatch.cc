#include "cpu/dispatch.h"

#include <atomic>
#include <cstring>
#include <iterator>
#include <new>
#include <vector>

#include "cpu/call.h"
#include "cpu/tasks.h"

namespace l2norm::cpu {
namespace {

struct Kernel {
  const char* name;
  void (*run)(const Call&);
};

// Widest first. A processor that can run one can run all that follow it.
constexpr Kernel kKernels[] = {
#ifdef L2NORM_X86
    {"avx512", avx512::Run},
    {"avx2", avx2::Run},
#endif
    {"baseline", baseline::Run},
};

const Kernel* Widest() noexcept {
#ifdef L2NORM_X86
  __builtin_cpu_init();
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2"))) {
    return &kKernels[2];
  }
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512cd"))) {
    return &kKernels[1];
  }
#endif
  return &kKernels[0];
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

}  // namespace

const char* Run(const Operands& operands, const l2norm_thread_pool* pool) noexcept {
  if (const char* error = CheckOperands(operands)) return error;
  Call call{operands, pool};
  if (call.problem.scale_count == 0) call.dscale = nullptr;
  const int64_t count = ElementCount(call.problem);
  if (count == 0) {
    if (call.dscale != nullptr) {
      std::memset(call.dscale, 0, call.problem.scale_count * ElementSize(call.problem.type));
    }
    return nullptr;
  }
  try {
    const std::vector<char> copies[] = {Protect(call, call.dy, count), Protect(call, call.x, count),
                                        Protect(call, call.scale, call.problem.scale_count)};
    const DefaultFloatMode mode;
    chosen.load(std::memory_order_relaxed)->run(call);
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (...) {
    return "the thread pool did not run every task";
  }
}

const char* InstructionSet(int index) noexcept {
  const Kernel* widest = Widest();
  return index >= 0 && index < std::end(kKernels) - widest ? widest[index].name : nullptr;
}

const char* UseInstructionSet(const char* name) noexcept {
  for (const Kernel* kernel = Widest(); name != nullptr && kernel != std::end(kKernels); ++kernel) {
    if (std::strcmp(kernel->name, name) == 0) {
      chosen = kernel;
      return nullptr;
    }
  }
  return "this machine cannot run that instruction set";
}

}  // namespace l2norm::cpu
