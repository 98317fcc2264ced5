#include "core/problem.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>

namespace l2norm {
namespace {

constexpr const char* kTooLarge = "the tensor's size is negative or does not fit in 64 bits";
constexpr const char* kBadScale =
    "the scale must hold one value, or one per position along the normalised axes";

bool MultiplyInto(int64_t& product, int64_t factor) {
  if (factor < 0 || (factor > 0 && product > std::numeric_limits<int64_t>::max() / factor)) {
    return false;
  }
  product *= factor;
  return true;
}

const char* CheckEpsilons(const Epsilons<double>& epsilons) {
  const auto valid = [](double value) { return std::isfinite(value) && value >= 0; };
  if (!valid(epsilons.sum_epsilon)) return "sum_epsilon must be finite and not negative";
  if (!valid(epsilons.min_norm)) return "min_norm must be finite and not negative";
  if (!valid(epsilons.norm_epsilon)) return "norm_epsilon must be finite and not negative";
  return nullptr;
}

const char* CheckCall(const l2norm_problem* problem, std::initializer_list<const void*> tensors,
                      const void* scale) {
  if (problem == nullptr) return "the problem is null";
  if (const char* error = CheckProblem(*problem)) return error;
  if (ElementCount(*problem) == 0) return nullptr;
  if (std::find(tensors.begin(), tensors.end(), nullptr) != tensors.end()) {
    return "a tensor's pointer is null";
  }
  if ((scale == nullptr) != (problem->scale_count == 0)) {
    return "scale_count must be 0 exactly when the scale is null";
  }
  return nullptr;
}

}  // namespace

const char* CheckAttributes(const Attributes& attributes) {
  if (attributes.axes.empty()) return "axes must be a list of integers, and not empty";
  return CheckEpsilons(attributes.epsilons);
}

const char* DescribeProblem(const Attributes& attributes, int32_t type, const int64_t* dims,
                            size_t rank, int64_t scale_elements, l2norm_problem& problem) {
  if (const char* error = CheckAttributes(attributes)) return error;
  if (rank == 0) return "the input has rank 0, so it has no axis to normalise";
  const auto axis_count = static_cast<int64_t>(rank);
  const auto& axes = attributes.axes;
  int64_t first = axis_count;
  int64_t last = -1;
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    if (*axis < -axis_count || *axis >= axis_count) {
      return "an entry of axes is out of range for the input's rank";
    }
    const int64_t position = *axis < 0 ? *axis + axis_count : *axis;
    const auto same = [&](int64_t other) {
      return other == position || other == position - axis_count;
    };
    if (std::any_of(axes.begin(), axis, same)) return "axes names the same axis twice";
    first = std::min(first, position);
    last = std::max(last, position);
  }
  if (last - first + 1 != static_cast<int64_t>(axes.size())) return "axes must be adjacent";

  const auto& [sum_epsilon, min_norm, norm_epsilon] = attributes.epsilons;
  problem = {type, 1, 1, 1, 0, sum_epsilon, min_norm, norm_epsilon};
  for (int64_t axis = 0; axis < axis_count; ++axis) {
    int64_t& part = axis < first ? problem.outer : axis <= last ? problem.length : problem.inner;
    if (!MultiplyInto(part, dims[axis])) return kTooLarge;
  }
  if (scale_elements != kUnscaled) {
    if (scale_elements != 1 && scale_elements != problem.length) return kBadScale;
    problem.scale_count = scale_elements;
  }
  return CheckProblem(problem);
}

const char* CheckProblem(const l2norm_problem& problem) {
  auto bytes = static_cast<int64_t>(ElementSize(problem.type));
  if (bytes == 0) return "the type must be float32, float64, float16 or bfloat16";
  for (const int64_t extent : {problem.outer, problem.length, problem.inner}) {
    // An empty tensor's other extents must fit too, so that no partial product overflows.
    if (!MultiplyInto(bytes, extent == 0 ? 1 : extent)) return kTooLarge;
  }
  if (problem.scale_count != 0 && problem.scale_count != 1 &&
      problem.scale_count != problem.length) {
    return kBadScale;
  }
  return CheckEpsilons(EpsilonsOf(problem));
}

const char* CheckForward(const l2norm_problem* problem, const void* x, const void* scale,
                         const void* y) {
  return CheckCall(problem, {x, y}, scale);
}

const char* CheckBackward(const l2norm_problem* problem, const void* dy, const void* x,
                          const void* scale, const void* dx) {
  return CheckCall(problem, {dy, x, dx}, scale);
}

bool Overlap(const void* first, size_t first_bytes, const void* second, size_t second_bytes) {
  const auto one = reinterpret_cast<uintptr_t>(first);
  const auto other = reinterpret_cast<uintptr_t>(second);
  return first != nullptr && one < other + second_bytes && other < one + first_bytes;
}

bool Clobbers(const l2norm_problem& problem, const void* out, const void* input, int64_t count) {
  const size_t size = ElementSize(problem.type);
  const int64_t out_count = ElementCount(problem);
  return (out != input || count != out_count) &&
         Overlap(input, count * size, out, out_count * size);
}

size_t ElementSize(int32_t type) {
  switch (type) {
    case L2NORM_FLOAT16:
    case L2NORM_BFLOAT16:
      return 2;
    case L2NORM_FLOAT32:
      return 4;
    case L2NORM_FLOAT64:
      return 8;
    default:
      return 0;
  }
}

int64_t ElementCount(const l2norm_problem& problem) {
  return problem.outer * problem.length * problem.inner;
}

Epsilons<double> EpsilonsOf(const l2norm_problem& problem) {
  return {problem.sum_epsilon, problem.min_norm, problem.norm_epsilon};
}

}  // namespace l2norm
