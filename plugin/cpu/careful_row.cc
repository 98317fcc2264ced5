#include "cpu/careful_row.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/formula.h"
#include "cpu/compensated_sum.h"

namespace l2norm::cpu {
namespace {

// The exponent of the power of two that brings the largest finite magnitude near 1. It is limited
// so that the power is a normal number.
template <class Values>
int LevellingExponent(const Values& values, int64_t length, double peak) {
  for (int64_t i = 0; i < length; ++i) {
    const double magnitude = std::abs(values(i));
    if (magnitude > peak && std::isfinite(magnitude)) peak = magnitude;
  }
  constexpr int kLimit = 1 - std::numeric_limits<double>::min_exponent;
  return peak == 0 ? 0 : std::clamp(-std::ilogb(peak), -kLimit, kLimit);
}

template <class Terms>
double Sum(const Terms& terms, int64_t length) {
  double sum = 0;
  double excess = 0;
  for (int64_t i = 0; i < length; ++i) {
    AddCompensated(sum, excess, terms(i));
    // Compensation would turn an infinite sum into NaN.
    if (!std::isfinite(sum)) excess = 0;
  }
  return sum;
}

// The formula for a row that is multiplied by `factor`, which is 2^exponent.
struct Levelled {
  int exponent;
  double factor;
  RowFormula<ScalarMath<double>> formula;
};

template <class Values>
Levelled Level(const Values& x, int64_t length, const Epsilons<double>& epsilons) {
  const int exponent = LevellingExponent(
      x, length,
      std::max({std::sqrt(epsilons.sum_epsilon), epsilons.min_norm, epsilons.norm_epsilon}));
  const double factor = std::ldexp(1.0, exponent);
  const double squares = Sum([&](int64_t i) { return (x(i) * factor) * (x(i) * factor); }, length);
  return {exponent, factor, {squares, Rescaled(epsilons, exponent)}};
}

}  // namespace

double CarefulCosine(const CosinePlan& plan, const void* a_row, int64_t a_step, const void* b_row,
                     int64_t b_step) {
  const auto reader = [](const void* row, int64_t step) {
    return [=](int64_t i) {
      return static_cast<const Unaligned<double>*>(row)[i * step].As<double>();
    };
  };
  const auto a = reader(a_row, a_step);
  const auto b = reader(b_row, b_step);
  const Levelled level_a = Level(a, plan.length, plan.epsilons);
  const Levelled level_b = Level(b, plan.length, plan.epsilons);
  const double dot = Sum(
      [&](int64_t i) { return (a(i) * level_a.factor) * (b(i) * level_b.factor); }, plan.length);
  return Cosine<ScalarMath<double>>(
      dot, level_a.formula.denominator(), level_b.formula.denominator(),
      std::ldexp(plan.min_product, level_a.exponent + level_b.exponent));
}

template <class Work>
Denominator NormaliseCarefully(Work* row, int64_t length, const Epsilons<double>& epsilons) {
  const Levelled level = Level([=](int64_t i) -> double { return row[i]; }, length, epsilons);
  const double inverse = level.formula.Inverse();
  for (int64_t i = 0; i < length; ++i) row[i] = static_cast<Work>(row[i] * level.factor * inverse);
  return {level.formula.denominator(), level.exponent};
}

template Denominator NormaliseCarefully(float*, int64_t, const Epsilons<double>&);
template Denominator NormaliseCarefully(double*, int64_t, const Epsilons<double>&);

}  // namespace l2norm::cpu
