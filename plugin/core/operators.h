// The table of operators, which the ONNX Runtime and TensorRT adapters read.
#ifndef L2NORM_CORE_OPERATORS_H_
#define L2NORM_CORE_OPERATORS_H_

#include <vector>

#include "core/problem.h"

namespace l2norm {

inline constexpr const char* kDomain = "ai.l2norm";
inline constexpr int kOperatorVersion = 1;

using Shape = std::vector<int64_t>;

struct Attributes {
  Shape axes{-1};
  Epsilons<double> epsilons{};
};

struct Input {
  const char* name;
  const void* Operands::* data;
};

struct Output {
  void* Operands::* data;
  size_t shaped_like;  // the index of an input
};

struct Operator {
  const char* name;
  Computation computation;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
};

const std::vector<Operator>& Operators();

// These throw an error that names the cause.
void CheckAttributes(const Attributes& attributes);
// Sets all of `operands` but the pointers, for a node whose inputs have these shapes.
void Describe(const Operator& op, const Attributes& attributes, int32_t type,
              const std::vector<Shape>& shapes, Operands& operands);

// Turns the result of a check or of a kernel into an exception.
void ThrowIf(const char* error);

}  // namespace l2norm

#endif  // L2NORM_CORE_OPERATORS_H_
