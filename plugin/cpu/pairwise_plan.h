// Sees a call of PairwiseCosineSimilarity as batches, in each of which every matrix of A meets
// every matrix of B. A matrix is a stretch of rows that follow each other in memory.
#ifndef L2NORM_CPU_PAIRWISE_PLAN_H_
#define L2NORM_CPU_PAIRWISE_PLAN_H_

#include <vector>

#include "core/cosine.h"

namespace l2norm::cpu {

// In elements.
struct Offsets {
  int64_t a = 0;
  int64_t b = 0;
  int64_t c = 0;
};

// Some of the result's axes, numbered as if they were one.
class AxisGroup {
 public:
  AxisGroup();
  ~AxisGroup();

  void Prepend(int64_t extent, Offsets strides);
  int64_t count() const { return count_; }
  Offsets Advanced(Offsets start, int64_t index) const {
    return index == 0 ? start : Walk(start, index);
  }

 private:
  struct Axis {
    int64_t extent;
    Offsets strides;
  };

  Offsets Walk(Offsets start, int64_t index) const;

  std::vector<Axis> axes_;  // last first
  int64_t count_ = 1;
};

struct PairwisePlan {
  struct Input {
    AxisGroup matrices;  // of one batch
    int64_t rows = 1;    // of one matrix
  };

  // The result's last axis must not be one of A alone.
  explicit PairwisePlan(const CosinePlan& plan);

  AxisGroup batches;
  Input a;
  Input b;
  int64_t c_pitch = 0;  // from one row of A to the next. Rows of B give neighbouring results.
};

}  // namespace l2norm::cpu

#endif  // L2NORM_CPU_PAIRWISE_PLAN_H_
