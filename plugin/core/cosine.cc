#include "core/cosine.h"

#include <algorithm>
#include <cmath>

namespace l2norm {
namespace {

// An empty tensor's other extents must fit too, so that no stride overflows.
const char* CheckSize(int32_t type, const int64_t* shape, int64_t rank) {
  if (rank < 0 || (rank > 0 && shape == nullptr)) return "a shape is null or its rank is negative";
  int64_t count = 1;
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (const char* error = MultiplyInto(count, shape[axis] == 0 ? 1 : shape[axis])) return error;
  }
  return CheckProblem({type, count, 1, 1, 0, 0, 0, 0});
}

// Adds an axis in front of those in `axes`, which are listed last first.
void Prepend(const CosinePlan::Axis& axis, std::vector<CosinePlan::Axis>& axes) {
  if (axis.extent == 1) return;
  if (!axes.empty() && axis.a_stride == axes.back().a_stride * axes.back().extent &&
      axis.b_stride == axes.back().b_stride * axes.back().extent) {
    axes.back().extent *= axis.extent;
  } else {
    axes.push_back(axis);
  }
}

}  // namespace

const char* CheckMinProduct(double min_product) {
  if (std::isfinite(min_product) && min_product >= 0) return nullptr;
  return "min_product must be finite and not negative";
}

const char* PlanCosine(const l2norm_cosine_problem& problem, CosinePlan& plan) {
  const auto& [type, a_rank, b_rank, a_shape, b_shape, first_axis, axis_count, sum_epsilon,
               min_norm, norm_epsilon, min_product] = problem;
  plan = {type, {sum_epsilon, min_norm, norm_epsilon}, min_product, {}, {}, 1, 1, 1, 1, 1, 1};
  for (const char* error : {CheckSize(type, a_shape, a_rank), CheckSize(type, b_shape, b_rank),
                            CheckEpsilons(plan.epsilons), CheckMinProduct(min_product)}) {
    if (error != nullptr) return error;
  }
  const int64_t rank = std::max(a_rank, b_rank);
  if (first_axis < 0 || axis_count < 1 || first_axis > rank - axis_count) {
    return "the normalised axes are out of range for the inputs' rank";
  }

  plan.shape.assign(rank, 1);
  int64_t bytes = ElementSize(type);
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    const int64_t a = axis < rank - a_rank ? 1 : a_shape[axis - (rank - a_rank)];
    const int64_t b = axis < rank - b_rank ? 1 : b_shape[axis - (rank - b_rank)];
    if (axis >= first_axis && axis < first_axis + axis_count) {
      if (a != b) return "A and B must have equal extents on the normalised axes";
      if (axis == first_axis + axis_count - 1) {
        plan.a_step = plan.a_count;
        plan.b_step = plan.b_count;
      }
      plan.length *= a;
    } else {
      if (a != b && a != 1 && b != 1) return "the shapes of A and B do not broadcast";
      const int64_t extent = plan.shape[axis] = a == 1 ? b : a;
      if (const char* error = MultiplyInto(bytes, std::max<int64_t>(extent, 1))) return error;
      plan.count *= extent;
      Prepend({extent, a == 1 ? 0 : plan.a_count, b == 1 ? 0 : plan.b_count}, plan.axes);
    }
    plan.a_count *= a;
    plan.b_count *= b;
  }
  if (plan.axes.empty()) plan.axes.push_back({1, plan.length, plan.length});
  std::reverse(plan.axes.begin(), plan.axes.end());
  return nullptr;
}

}  // namespace l2norm
