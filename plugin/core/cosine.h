// Checks the shapes of a CosineSimilarity call, and turns their broadcasting into strides.
#ifndef L2NORM_CORE_COSINE_H_
#define L2NORM_CORE_COSINE_H_

#include <vector>

#include "core/problem.h"

namespace l2norm {

// Strides and steps are in elements.
struct CosinePlan {
  struct Axis {
    int64_t extent;
    int64_t a_stride;  // 0 where A is broadcast
    int64_t b_stride;
  };

  int32_t type;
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
const char* PlanCosine(const l2norm_cosine_problem& problem, CosinePlan& plan);

}  // namespace l2norm

#endif  // L2NORM_CORE_COSINE_H_
