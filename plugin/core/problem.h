// One call of a kernel, and its checks. A check returns null, or a static string with the cause.
#ifndef L2NORM_CORE_PROBLEM_H_
#define L2NORM_CORE_PROBLEM_H_

#include <cstddef>
#include <cstdint>

#include "core/formula.h"
#include "core/l2norm_problem.h"

namespace l2norm {

inline constexpr const char* kNullProblem = "the problem is null";
inline constexpr const char* kNullTensor = "a tensor's pointer is null";
inline constexpr const char* kBadScale =
    "the scale must hold one value, or one per position along the normalised axes";

enum class Computation : uint8_t { kForward, kGradient, kCosine, kPairwise };

constexpr bool IsCosine(Computation computation) {
  return computation == Computation::kCosine || computation == Computation::kPairwise;
}

// The tensors that a computation lacks are null.
struct Operands {
  Computation computation;
  l2norm_problem problem;
  const void* dy = nullptr;
  const void* x = nullptr;  // or a
  const void* scale = nullptr;
  void* out = nullptr;  // y, dx or c
  void* dscale = nullptr;
  const void* b = nullptr;
  l2norm_cosine_problem cosine{};  // takes the place of `problem` in a cosine
  int32_t b_type = 0;              // A has the cosine problem's type
};

const char* MultiplyInto(int64_t& product, int64_t factor);
const char* CheckEpsilons(const Epsilons<double>& epsilons);
const char* CheckProblem(const l2norm_problem& problem);
// CheckProblem, and that each pointer which the problem needs is set.
const char* CheckOperands(const Operands& operands);

bool Overlap(const void* first, size_t first_bytes, const void* second, size_t second_bytes);

// Whether writing y or dx could destroy one of an input's `count` elements before it is read.
// An output that lies exactly over the input cannot: the kernels write each element last.
bool Clobbers(const Operands& operands, const void* input, int64_t count);

inline bool IsElementType(int32_t type) {
  return type == L2NORM_FLOAT32 || type == L2NORM_FLOAT64 || type == L2NORM_FLOAT16 ||
         type == L2NORM_BFLOAT16;
}

inline size_t ElementSize(int32_t type) {
  if (type == L2NORM_FLOAT16 || type == L2NORM_BFLOAT16) return 2;
  return type == L2NORM_FLOAT64 ? 8 : 4;
}

inline int64_t ElementCount(const l2norm_problem& problem) {
  return problem.outer * problem.length * problem.inner;
}

inline Epsilons<double> EpsilonsOf(const l2norm_problem& problem) {
  return {problem.sum_epsilon, problem.min_norm, problem.norm_epsilon};
}

}  // namespace l2norm

#endif  // L2NORM_CORE_PROBLEM_H_
