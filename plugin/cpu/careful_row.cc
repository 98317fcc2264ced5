#include "cpu/careful_row.h"

#include <algorithm>
#include <cmath>
#include <limits>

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

double CarefulCosine(const CosinePlan& plan, const void* a_row, const void* b_row) {
  const auto reader = [](const void* row, int64_t step) {
    return [=](int64_t i) {
      return static_cast<const Unaligned<double>*>(row)[i * step].As<double>();
    };
  };
  const auto a = reader(a_row, plan.a_step);
  const auto b = reader(b_row, plan.b_step);
  const Levelled level_a = Level(a, plan.length, plan.epsilons);
  const Levelled level_b = Level(b, plan.length, plan.epsilons);
  const double dot = Sum(
      [&](int64_t i) { return (a(i) * level_a.factor) * (b(i) * level_b.factor); }, plan.length);
  return Cosine<ScalarMath<double>>(
      dot, level_a.formula.denominator(), level_b.formula.denominator(),
      std::ldexp(plan.min_product, level_a.exponent + level_b.exponent));
}

void CarefulRow(const Call& call, int64_t offset, ScaleTotals totals) {
  const int64_t length = call.problem.length;
  const int64_t stride = call.problem.inner;
  const int64_t scale_stride = call.problem.scale_count > 1 ? 1 : 0;
  const auto read = [](const void* tensor, int64_t index) {
    return static_cast<const Unaligned<double>*>(tensor)[index].As<double>();
  };
  const auto write = [&](int64_t i, double value) {
    static_cast<Unaligned<double>*>(call.out)[offset + i * stride].Set(value);
  };
  const auto x = [&](int64_t i) { return read(call.x, offset + i * stride); };
  const auto scale = [&](int64_t i) {
    return call.scale == nullptr ? 1.0 : read(call.scale, i * scale_stride);
  };

  const auto levelled = Level(x, length, EpsilonsOf(call.problem));
  const int x_exponent = levelled.exponent;
  const auto level_x = [&](int64_t i) { return x(i) * levelled.factor; };
  const RowFormula<ScalarMath<double>>& formula = levelled.formula;
  const double inverse = formula.Inverse();
  if (call.dy == nullptr) {
    for (int64_t i = 0; i < length; ++i) write(i, level_x(i) * inverse * scale(i));
    return;
  }

  const auto dy = [&](int64_t i) { return read(call.dy, offset + i * stride); };
  const int dy_exponent = LevellingExponent(dy, length, 0);
  const int scale_exponent = LevellingExponent(scale, call.problem.scale_count, 0);
  const auto upstream = [&, dy_factor = std::ldexp(1.0, dy_exponent),
                         scale_factor = std::ldexp(1.0, scale_exponent)](int64_t i) {
    return (dy(i) * dy_factor) * (scale(i) * scale_factor);
  };
  const double projection =
      formula.Projection(Sum([&](int64_t i) { return upstream(i) * level_x(i); }, length));
  for (int64_t i = 0; i < length; ++i) {
    if (totals.sum != nullptr) totals.Add(i * scale_stride, dy(i) * (level_x(i) * inverse));
    const double level_dx = (upstream(i) - level_x(i) * projection) * inverse;
    // Last, because dx may lie over dy or x.
    write(i, std::ldexp(level_dx, x_exponent - dy_exponent - scale_exponent));
  }
}

}  // namespace l2norm::cpu
