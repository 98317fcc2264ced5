#include "core/problem.h"

#include <cmath>
#include <initializer_list>
#include <limits>

namespace l2norm {

const char* MultiplyInto(int64_t& product, int64_t factor) {
  if (factor < 0 || (factor > 0 && product > std::numeric_limits<int64_t>::max() / factor)) {
    return "the tensor's size is negative or does not fit in 64 bits";
  }
  product *= factor;
  return nullptr;
}

const char* CheckEpsilons(const Epsilons<double>& epsilons) {
  const auto valid = [](double value) { return std::isfinite(value) && value >= 0; };
  if (!valid(epsilons.sum_epsilon)) return "sum_epsilon must be finite and not negative";
  if (!valid(epsilons.min_norm)) return "min_norm must be finite and not negative";
  if (!valid(epsilons.norm_epsilon)) return "norm_epsilon must be finite and not negative";
  return nullptr;
}

const char* CheckProblem(const l2norm_problem& problem) {
  if (!IsElementType(problem.type)) return "the type must be float32, float64, float16 or bfloat16";
  auto bytes = static_cast<int64_t>(ElementSize(problem.type));
  for (const int64_t extent : {problem.outer, problem.length, problem.inner}) {
    // An empty tensor's other extents must fit too, so that no partial product overflows.
    if (const char* error = MultiplyInto(bytes, extent == 0 ? 1 : extent)) return error;
  }
  const int64_t scales = problem.scale_count;
  if (scales != 0 && scales != 1 && scales != problem.length) return kBadScale;
  return CheckEpsilons(EpsilonsOf(problem));
}

const char* CheckOperands(const Operands& operands) {
  if (const char* error = CheckProblem(operands.problem)) return error;
  if (ElementCount(operands.problem) == 0) return nullptr;
  if (operands.x == nullptr || operands.out == nullptr ||
      (operands.computation == Computation::kGradient && operands.dy == nullptr)) {
    return kNullTensor;
  }
  if ((operands.scale == nullptr) != (operands.problem.scale_count == 0)) {
    return "scale_count must be 0 exactly when the scale is null";
  }
  return nullptr;
}

bool Overlap(const void* first, size_t first_bytes, const void* second, size_t second_bytes) {
  const auto one = reinterpret_cast<uintptr_t>(first);
  const auto other = reinterpret_cast<uintptr_t>(second);
  return one < other + second_bytes && other < one + first_bytes;
}

bool Clobbers(const Operands& operands, const void* input, int64_t count) {
  const int64_t out_count = ElementCount(operands.problem);
  if (input == nullptr || (input == operands.out && count == out_count)) return false;
  const size_t size = ElementSize(operands.problem.type);
  return Overlap(input, count * size, operands.out, out_count * size);
}

}  // namespace l2norm
