// The table of operators, which the ONNX Runtime and TensorRT adapters read.
#ifndef L2NORM_CORE_OPERATORS_H_
#define L2NORM_CORE_OPERATORS_H_

#include <utility>
#include <vector>

#include "core/problem.h"

namespace l2norm {

inline constexpr const char* kDomain = "ai.l2norm";
inline constexpr int kOperatorVersion = 1;

using Shape = std::vector<int64_t>;

struct Attributes {
  Shape axes{-1};
  Epsilons<double> epsilons{};
  // Only the cosine operators have these.
  double min_product = 0;
  int64_t keepdims = 0;
};

struct Input {
  const char* name;
  const void* Operands::* data;
};

// For a cosine's output, whose shape follows from both inputs.
inline constexpr size_t kReduced = SIZE_MAX;

struct Output {
  void* Operands::* data;
  size_t shaped_like;  // the index of an input, or kReduced
};

struct Operator {
  const char* name;
  Computation computation;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  bool has_cuda_kernel = true;
};

const std::vector<Operator>& Operators();

// These throw an error that names the cause.
void CheckAttributes(const Attributes& attributes);
// The normalised axes, as the range [first, end).
std::pair<size_t, size_t> AxisRange(Shape axes, size_t rank);
// Sets all of `operands` but the pointers and B's type, for a node whose inputs have these shapes.
// The shapes must outlive the operands.
void Describe(const Operator& op, const Attributes& attributes, int32_t type,
              const std::vector<Shape>& shapes, Operands& operands);
Shape OutputShape(const Output& output, const Attributes& attributes,
                  const std::vector<Shape>& shapes, const Operands& operands);

// Turns the result of a check or of a kernel into an exception.
void ThrowIf(const char* error);

}  // namespace l2norm

#endif  // L2NORM_CORE_OPERATORS_H_
