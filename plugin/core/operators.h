// The operators of the domain, as the adapters register them.
#ifndef L2NORM_CORE_OPERATORS_H_
#define L2NORM_CORE_OPERATORS_H_

#include <cstddef>

namespace l2norm {

// Inputs are [dY], X, [S]; outputs are Y or dX, then dS for a scaled gradient.
struct Operator {
  const char* name;
  bool is_gradient;
  bool is_scaled;

  size_t input_count() const { return 1 + (is_gradient ? 1 : 0) + (is_scaled ? 1 : 0); }
  size_t output_count() const { return is_gradient && is_scaled ? 2 : 1; }
};

inline constexpr Operator kOperators[] = {
    {"L2Normalization", false, false},
    {"L2NormalizationGrad", true, false},
    {"ScaledL2Normalization", false, true},
    {"ScaledL2NormalizationGrad", true, true},
};

}  // namespace l2norm

#endif  // L2NORM_CORE_OPERATORS_H_
