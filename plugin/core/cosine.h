// Checks the shapes of a call of either cosine operator, and turns their broadcasting into strides.
#ifndef L2NORM_CORE_COSINE_H_
#define L2NORM_CORE_COSINE_H_

#include <vector>

#include "core/problem.h"

namespace l2norm {

// What either input may hold, from the widest to the narrowest.
inline constexpr int32_t kCosineInputTypes[] = {L2NORM_FLOAT64,  L2NORM_FLOAT32, L2NORM_FLOAT16,
                                                L2NORM_BFLOAT16, L2NORM_INT8,    L2NORM_UINT8};

constexpr bool IsInteger(int32_t type) { return type == L2NORM_INT8 || type == L2NORM_UINT8; }
inline int64_t InputSize(int32_t type) { return IsInteger(type) ? 1 : ElementSize(type); }

// C's type, which is the wider of the two. 0 if the operators do not take that pair.
int32_t CosineType(int32_t a_type, int32_t b_type);

// Strides and steps are in elements.
struct CosinePlan {
  struct Axis {
    int64_t extent;
    int64_t a_stride;  // 0 where A is broadcast
    int64_t b_stride;
  };

  int32_t type;  // of the result
  int32_t a_type;
  int32_t b_type;
  Epsilons<double> epsilons;
  double min_product;
  std::vector<int64_t> shape;  // of the result, with 1 on the normalised axes
  std::vector<Axis> axes;      // of the result, merged into as few as possible but at least one
  int64_t count;               // of the result's elements
  int64_t a_count;
  int64_t b_count;
  int64_t length;
  int64_t a_step;  // from one element of a row to the next
  int64_t b_step;
};

const char* CheckMinProduct(double min_product);
// All pairs are planned as the broadcast of [..., N, 1, D] with [..., 1, M, D].
const char* PlanCosine(const Operands& operands, CosinePlan& plan);

}  // namespace l2norm

#endif  // L2NORM_CORE_COSINE_H_
