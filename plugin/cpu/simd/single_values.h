// Rows of one value. Their norm is their magnitude, so they need neither a sum nor a square root.
#ifndef L2NORM_CPU_SIMD_SINGLE_VALUES_H_
#define L2NORM_CPU_SIMD_SINGLE_VALUES_H_

#include "cpu/scale_gradient.h"
#include "cpu/simd/lanes.h"

namespace l2norm::cpu::L2NORM_ISA {

inline constexpr float kLeastEpsilon = 0x1p-100F;

// For a call without a scale. Float32 must hold the epsilons, and d must not overflow.
inline bool HasSingleValues(const l2norm_problem& problem) {
  const auto fits = [](double epsilon) {
    return epsilon == 0 || (epsilon >= kLeastEpsilon && epsilon <= 0x1p100);
  };
  return problem.length == 1 && problem.sum_epsilon == 0 && fits(problem.min_norm) &&
         fits(problem.norm_epsilon);
}

template <class T, bool kBackward>
void RunSingleValues(const Call& call) {
  using Io = Lanes<T>;
  using Work = typename Io::Work;
  const int64_t count = ElementCount(call.problem);
  const auto run = [&](int64_t begin, int64_t end) {
    const auto* x = static_cast<const Unaligned<T>*>(call.x);
    [[maybe_unused]] const auto* dy = static_cast<const Unaligned<T>*>(call.dy);
    auto* out = static_cast<Unaligned<T>*>(call.out);
    const auto zero = hn::Zero(Io::kTag);
    const auto min_norm = hn::Set(Io::kTag, static_cast<Work>(call.problem.min_norm));
    const auto norm_epsilon = hn::Set(Io::kTag, static_cast<Work>(call.problem.norm_epsilon));
    // A norm that equals the rounded min_norm may lie below the exact one.
    [[maybe_unused]] const auto clamps_equal =
        hn::SetMask(Io::kTag, hn::GetLane(min_norm) < call.problem.min_norm);
    Io::ForEach(begin, end, [&](int64_t at, auto extent) L2NORM_INLINE_LAMBDA {
      const auto values = Io::Load(x + at, extent);
      const auto norm = hn::Abs(values);
      const auto d = hn::IfThenElse(norm < min_norm, min_norm, norm) + norm_epsilon;
      if constexpr (kBackward) {
        // The slope of y is 1 / d under the clamp, and norm_epsilon / d^2 above it.
        // Without an epsilon 1 / d could overflow, so the least d stands in.
        const auto one = hn::Set(Io::kTag, 1);
        const auto inverse = one / hn::Max(d, hn::Set(Io::kTag, kLeastEpsilon));
        const auto clamped = hn::Or(norm < min_norm, hn::And(norm == min_norm, clamps_equal));
        const auto slope = hn::IfThenElse(clamped, one, norm_epsilon * inverse) * inverse;
        // values * zero is NaN where x is not finite.
        Io::Store(hn::MulAdd(Io::Load(dy + at, extent), slope, values * zero), out + at, extent);
      } else {
        Io::Store(hn::IfThenElse(d == zero, values, values / d), out + at, extent);
      }
    });
  };
  const int64_t tasks = std::clamp<int64_t>(WorthwhileTasks(call), 1, kMaxTasks);
  const int64_t each = hwy::RoundUpTo(hwy::DivCeil(count, tasks), kCacheLine);
  RunTasks(call.pool, tasks,
           [&](int64_t task) { run(task * each, std::min(count, (task + 1) * each)); });
}

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_SINGLE_VALUES_H_
