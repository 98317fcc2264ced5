#include "cpu/pairwise_plan.h"

namespace l2norm::cpu {

// Out of line, so that no instruction set compiles its own copy of the vector's code.
AxisGroup::AxisGroup() = default;
AxisGroup::~AxisGroup() = default;

void AxisGroup::Prepend(int64_t extent, Offsets strides) {
  axes_.push_back({extent, strides});
  count_ *= extent;
}

Offsets AxisGroup::Walk(Offsets start, int64_t index) const {
  for (auto axis = axes_.begin(); index != 0; ++axis) {
    const int64_t outer = index < axis->extent ? 0 : index / axis->extent;
    const int64_t position = index - outer * axis->extent;
    start.a += position * axis->strides.a;
    start.b += position * axis->strides.b;
    start.c += position * axis->strides.c;
    index = outer;
  }
  return start;
}

PairwisePlan::PairwisePlan(const CosinePlan& plan) {
  int64_t c_stride = 1;
  for (auto axis = plan.axes.rbegin(); axis != plan.axes.rend(); c_stride *= axis++->extent) {
    const auto [extent, a_stride, b_stride] = *axis;
    if (a_stride == 0 && c_stride == 1) {
      b.rows = extent;
    } else if (b_stride == 0 && a_stride == plan.length) {
      a.rows = extent;
      c_pitch = c_stride;
    } else {
      AxisGroup& group = a_stride == 0 ? b.matrices : b_stride == 0 ? a.matrices : batches;
      group.Prepend(extent, {a_stride, b_stride, c_stride});
    }
  }
}

}  // namespace l2norm::cpu
