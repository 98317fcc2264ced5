#include "cpu/scale_gradient.h"

#include <algorithm>
#include <limits>

namespace l2norm::cpu {
namespace {

// Room for a whole vector past the end, which also keeps tasks off each other's cache lines.
constexpr int64_t kPadding = 16;
constexpr int64_t kElementBudget = int64_t{1} << 16;
constexpr int64_t kFewestTasks = 2;
// Keeps clearing and merging the sums small beside the kernel's own work.
constexpr int64_t kRowsPerTask = 64;

}  // namespace

int64_t ScaleGradient::TaskLimit(const Call& call) {
  if (call.dscale == nullptr) return std::numeric_limits<int64_t>::max();
  const int64_t budget = std::min(kElementBudget, ElementCount(call.problem) / kRowsPerTask);
  return std::max(kFewestTasks, budget / call.problem.scale_count);
}

ScaleGradient::ScaleGradient(const Call& call, int64_t tasks)
    : call_(call),
      tasks_(call.dscale == nullptr ? 0 : tasks),
      pitch_(call.problem.scale_count + kPadding),
      sums_(2 * tasks_ * pitch_) {}

ScaleGradient::~ScaleGradient() = default;

ScaleTotals ScaleGradient::Of(int64_t task) {
  if (tasks_ == 0) return {};
  double* sum = &sums_[2 * task * pitch_];
  return {sum, sum + pitch_};
}

void ScaleGradient::Store() {
  if (tasks_ == 0) return;
  const int64_t count = call_.problem.scale_count;
  const ScaleTotals totals = Of(0);
  for (int64_t task = 1; task < tasks_; ++task) {
    const double* sum = Of(task).sum;
    for (int64_t index = 0; index < count; ++index) totals.Add(index, sum[index]);
  }
  WithElementType(call_.problem.type, [&](auto element) {
    auto* dscale = static_cast<Unaligned<decltype(element)>*>(call_.dscale);
    for (int64_t index = 0; index < count; ++index) dscale[index].Set(totals.sum[index]);
  });
}

}  // namespace l2norm::cpu
