#include "core/operators.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "core/cosine.h"

namespace l2norm {
namespace {

constexpr Input kDy{"dY", &Operands::dy};
constexpr Input kX{"X", &Operands::x};
constexpr Input kScale{"S", &Operands::scale};
constexpr Input kA{"A", &Operands::x};
constexpr Input kB{"B", &Operands::b};

std::string Listed(const Shape& values) {
  std::string text;
  for (const int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

int64_t Product(const Shape& shape, size_t first, size_t end) {
  int64_t product = 1;
  for (size_t axis = first; axis < end; ++axis) ThrowIf(MultiplyInto(product, shape[axis]));
  return product;
}

l2norm_problem DescribeProblem(const Operator& op, const Attributes& attributes, int32_t type,
                               const std::vector<Shape>& shapes) {
  const auto shape_of = [&](const Input& wanted) -> const Shape* {
    for (size_t i = 0; i < shapes.size(); ++i) {
      if (op.inputs[i].data == wanted.data) return &shapes[i];
    }
    return nullptr;
  };
  const Shape& x = *shape_of(kX);
  const Shape* dy = shape_of(kDy);
  if (dy != nullptr && *dy != x) ThrowIf("dY and X must have the same shape");
  const auto [first, end] = AxisRange(attributes.axes, x.size());
  const int64_t length = Product(x, first, end);
  const Shape* scale = shape_of(kScale);
  const int64_t scale_count = scale == nullptr ? 0 : Product(*scale, 0, scale->size());
  if (scale != nullptr && scale_count == 0 && length != 0) ThrowIf(kBadScale);
  const auto& [sum_epsilon, min_norm, norm_epsilon] = attributes.epsilons;
  const l2norm_problem problem{
      type,        Product(x, 0, first), length,   Product(x, end, x.size()),
      scale_count, sum_epsilon,          min_norm, norm_epsilon};
  ThrowIf(CheckProblem(problem));
  return problem;
}

l2norm_cosine_problem DescribeCosine(const Attributes& attributes, int32_t type, const Shape& a,
                                     const Shape& b) {
  const auto [first, end] = AxisRange(attributes.axes, std::max(a.size(), b.size()));
  const auto& [sum_epsilon, min_norm, norm_epsilon] = attributes.epsilons;
  const auto count = [](size_t value) { return static_cast<int64_t>(value); };
  return {type,     count(a.size()), count(b.size()),       a.data(),
          b.data(), count(first),    count(end - first),    sum_epsilon,
          min_norm, norm_epsilon,    attributes.min_product};
}

}  // namespace

const std::vector<Operator>& Operators() {
  constexpr auto kOut = &Operands::out;
  constexpr auto kDscale = &Operands::dscale;
  static const std::vector<Operator> operators{
      {"L2Normalization", Computation::kForward, {kX}, {{kOut, 0}}},
      {"L2NormalizationGrad", Computation::kGradient, {kDy, kX}, {{kOut, 1}}},
      {"ScaledL2Normalization", Computation::kForward, {kX, kScale}, {{kOut, 0}}},
      {"ScaledL2NormalizationGrad",
       Computation::kGradient,
       {kDy, kX, kScale},
       {{kOut, 1}, {kDscale, 2}}},
      {"CosineSimilarity", Computation::kCosine, {kA, kB}, {{kOut, kReduced}}, false},
      {"PairwiseCosineSimilarity", Computation::kPairwise, {kA, kB}, {{kOut, kReduced}}, false},
  };
  return operators;
}

std::pair<size_t, size_t> AxisRange(Shape axes, size_t rank) {
  if (rank == 0) ThrowIf("the input has rank 0, so it has no axis to normalise");
  const auto count = static_cast<int64_t>(rank);
  for (int64_t& axis : axes) {
    if (axis < -count || axis >= count)
      ThrowIf("an entry of axes is out of range for the input's rank");
    if (axis < 0) axis += count;
  }
  std::sort(axes.begin(), axes.end());
  if (std::adjacent_find(axes.begin(), axes.end()) != axes.end()) {
    ThrowIf("axes names the same axis twice");
  }
  if (axes.back() - axes.front() + 1 != static_cast<int64_t>(axes.size())) {
    ThrowIf("axes must be adjacent");
  }
  return {axes.front(), axes.back() + 1};
}

void CheckAttributes(const Attributes& attributes) {
  if (attributes.axes.empty()) ThrowIf("axes must be a list of integers, and not empty");
  ThrowIf(CheckEpsilons(attributes.epsilons));
  ThrowIf(CheckMinProduct(attributes.min_product));
  if (attributes.keepdims != 0 && attributes.keepdims != 1) ThrowIf("keepdims must be 0 or 1");
}

void Describe(const Operator& op, const Attributes& attributes, int32_t type,
              const std::vector<Shape>& shapes, Operands& operands) try {
  operands.computation = op.computation;
  if (IsCosine(op.computation)) {
    operands.cosine = DescribeCosine(attributes, type, shapes[0], shapes[1]);
    CosinePlan plan;
    ThrowIf(PlanCosine(operands, plan));
  } else {
    operands.problem = DescribeProblem(op, attributes, type, shapes);
  }
} catch (const std::invalid_argument& error) {
  std::string text = error.what() + (" (axes " + Listed(attributes.axes));
  for (size_t i = 0; i < shapes.size(); ++i) {
    text += std::string(", ") + op.inputs[i].name + " " + Listed(shapes[i]);
  }
  throw std::invalid_argument(text + ")");
}

Shape OutputShape(const Output& output, const Attributes& attributes,
                  const std::vector<Shape>& shapes, const Operands& operands) {
  if (output.shaped_like != kReduced) return shapes[output.shaped_like];
  CosinePlan plan;
  ThrowIf(PlanCosine(operands, plan));
  if (operands.computation == Computation::kPairwise) {
    plan.shape.pop_back();
    return std::move(plan.shape);
  }
  const auto first = plan.shape.begin() + operands.cosine.first_axis;
  if (attributes.keepdims == 0) plan.shape.erase(first, first + operands.cosine.axis_count);
  return std::move(plan.shape);
}

void ThrowIf(const char* error) {
  if (error != nullptr) throw std::invalid_argument(error);
}

}  // namespace l2norm
