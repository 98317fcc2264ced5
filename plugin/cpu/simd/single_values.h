// Rows of one value. Their norm is their magnitude, so y needs neither a sum nor a square root.
#ifndef L2NORM_CPU_SIMD_SINGLE_VALUES_H_
#define L2NORM_CPU_SIMD_SINGLE_VALUES_H_

#include "cpu/scale_gradient.h"
#include "cpu/simd/lanes.h"

namespace l2norm::cpu::L2NORM_ISA {

// For a forward call without a scale. Float32 must hold the epsilons, and d must not overflow.
inline bool HasSingleValues(const l2norm_problem& problem) {
  const auto fits = [](double epsilon) {
    return epsilon == 0 || (epsilon >= 0x1p-100 && epsilon <= 0x1p100);
  };
  return problem.length == 1 && problem.sum_epsilon == 0 && fits(problem.min_norm) &&
         fits(problem.norm_epsilon);
}

template <class T>
void RunSingleValues(const Call& call) {
  using Io = Lanes<T>;
  using Work = typename Io::Work;
  const int64_t count = ElementCount(call.problem);
  const auto run = [&](int64_t first, int64_t end, ScaleTotals /*totals*/) {
    const auto* x = static_cast<const Unaligned<T>*>(call.x);
    auto* y = static_cast<Unaligned<T>*>(call.out);
    const auto min_norm = hn::Set(Io::kTag, static_cast<Work>(call.problem.min_norm));
    const auto norm_epsilon = hn::Set(Io::kTag, static_cast<Work>(call.problem.norm_epsilon));
    Io::ForEach(first * kCacheLine, std::min(count, end * kCacheLine),
                [&](int64_t at, auto extent) L2NORM_INLINE_LAMBDA {
                  const auto values = Io::Load(x + at, extent);
                  const auto norm = hn::Abs(values);
                  const auto d = hn::IfThenElse(norm < min_norm, min_norm, norm) + norm_epsilon;
                  Io::Store(hn::IfThenElse(d == hn::Zero(Io::kTag), values, values / d), y + at,
                            extent);
                });
  };
  RunSummingScale(call, hwy::DivCeil(count, kCacheLine), run);
}

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_SINGLE_VALUES_H_
