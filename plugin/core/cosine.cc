#include "core/cosine.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace l2norm {
namespace {

constexpr const char* kNullShape = "a shape is null or its rank is negative";

// An empty tensor's other extents must fit too, so that no stride overflows.
const char* CheckSize(int32_t type, const int64_t* shape, int64_t rank) {
  if (rank < 0 || (rank > 0 && shape == nullptr)) return kNullShape;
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

const char* PlanBroadcast(const l2norm_cosine_problem& problem, int32_t b_type, CosinePlan& plan) {
  const auto& [a_type, a_rank, b_rank, a_shape, b_shape, first_axis, axis_count, sum_epsilon,
               min_norm, norm_epsilon, min_product] = problem;
  const int32_t type = CosineType(a_type, b_type);
  if (type == 0) {
    return "the type must be float32, float64, float16 or bfloat16, or in one input int8 or uint8";
  }
  const Epsilons<double> epsilons{sum_epsilon, min_norm, norm_epsilon};
  plan = {type, a_type, b_type, epsilons, min_product, {}, {}, 1, 1, 1, 1, 1, 1};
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

const char* PlanAllPairs(l2norm_cosine_problem problem, int32_t b_type, CosinePlan& plan) {
  if (problem.a_rank < 2 || problem.b_rank < 2) return "A and B must each have rank 2 or more";
  if (problem.a_shape == nullptr || problem.b_shape == nullptr) return kNullShape;
  if (problem.first_axis != std::max(problem.a_rank, problem.b_rank) - 1) {
    return "all pairs are normalised over the last axis alone";
  }
  std::vector<int64_t> a(problem.a_shape, problem.a_shape + problem.a_rank++);
  std::vector<int64_t> b(problem.b_shape, problem.b_shape + problem.b_rank++);
  a.insert(a.end() - 1, 1);
  b.insert(b.end() - 2, 1);
  problem.a_shape = a.data();
  problem.b_shape = b.data();
  ++problem.first_axis;
  return PlanBroadcast(problem, b_type, plan);
}

}  // namespace

int32_t CosineType(int32_t a_type, int32_t b_type) {
  const auto* end = std::end(kCosineInputTypes);
  const auto* a = std::find(kCosineInputTypes, end, a_type);
  const auto* b = std::find(kCosineInputTypes, end, b_type);
  return a == end || b == end || IsInteger(*std::min(a, b)) ? 0 : *std::min(a, b);
}

const char* CheckMinProduct(double min_product) {
  if (std::isfinite(min_product) && min_product >= 0) return nullptr;
  return "min_product must be finite and not negative";
}

const char* PlanCosine(const Operands& operands, CosinePlan& plan) {
  return operands.computation == Computation::kPairwise
             ? PlanAllPairs(operands.cosine, operands.b_type, plan)
             : PlanBroadcast(operands.cosine, operands.b_type, plan);
}

}  // namespace l2norm
