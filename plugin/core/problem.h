// Turns a node's attributes and a tensor's shape into a checked l2norm_problem.
// Each check returns null on success, or a static string that names the cause.
#ifndef L2NORM_CORE_PROBLEM_H_
#define L2NORM_CORE_PROBLEM_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/formula.h"
#include "core/l2norm_problem.h"

namespace l2norm {

inline constexpr const char* kDomain = "ai.l2norm";
inline constexpr int kOperatorVersion = 1;
inline constexpr int64_t kUnscaled = -1;

struct Attributes {
  std::vector<int64_t> axes{-1};
  Epsilons<double> epsilons{};
};

// What can be refused before any shape is known.
const char* CheckAttributes(const Attributes& attributes);

// `scale_elements` is the size of S, or kUnscaled for the operators that have none.
const char* DescribeProblem(const Attributes& attributes, int32_t type, const int64_t* dims,
                            size_t rank, int64_t scale_elements, l2norm_problem& problem);

const char* CheckProblem(const l2norm_problem& problem);

// CheckProblem, and that each pointer the problem needs is set.
const char* CheckForward(const l2norm_problem* problem, const void* x, const void* scale,
                         const void* y);
const char* CheckBackward(const l2norm_problem* problem, const void* dy, const void* x,
                          const void* scale, const void* dx);

// Whether two buffers share a byte. A null `first` shares none.
bool Overlap(const void* first, size_t first_bytes, const void* second, size_t second_bytes);

// Whether writing y or dx could destroy one of an input's `count` elements before it is read.
// An output that lies exactly over the input cannot: the kernels write each element last.
bool Clobbers(const l2norm_problem& problem, const void* out, const void* input, int64_t count);

// 0 for a type that the operator does not have.
size_t ElementSize(int32_t type);
int64_t ElementCount(const l2norm_problem& problem);
Epsilons<double> EpsilonsOf(const l2norm_problem& problem);

}  // namespace l2norm

#endif  // L2NORM_CORE_PROBLEM_H_
