// Long rows are summed in segments that depend on the length alone. Threads can then share a row
// without changing a bit of its sum.
#ifndef L2NORM_CPU_SIMD_SEGMENTS_H_
#define L2NORM_CPU_SIMD_SEGMENTS_H_

#include <algorithm>
#include <memory>

#include "cpu/simd/sums.h"
#include "cpu/tasks.h"

namespace l2norm::cpu::L2NORM_ISA {

class Segments {
 public:
  Segments(int64_t length, int64_t preferred) : length_(length), each_(length) {
    if (length <= preferred) return;
    const int64_t wanted = std::min(kMost, hwy::DivCeil(length, preferred));
    each_ = hwy::RoundUpTo(hwy::DivCeil(length, wanted), kCacheLine);
    count_ = hwy::DivCeil(length, each_);
  }

  // Whether threads should share each block's segments, for lack of blocks to share.
  bool AreShared(int64_t blocks) const { return blocks < kFewBlocks && count_ > blocks; }

  int64_t count() const { return count_; }
  int64_t Begin(int64_t segment) const { return segment * each_; }
  int64_t End(int64_t segment) const { return std::min(length_, Begin(segment + 1)); }

  // measure(begin, end, sums) sums one segment of each of the rows.
  template <class Work, class Sums, class Measure>
  HWY_INLINE void Sum(const l2norm_thread_pool* pool, int64_t rows, Sums& sums,
                      const Measure& measure) const {
    if (count_ == 1) return measure(0, length_, sums);
    if (pool == nullptr) {
      Sums part;
      for (int64_t i = 0; i < count_; ++i) {
        measure(Begin(i), End(i), part);
        Merge<Work>(i, rows, part, sums);
      }
    } else {
      const std::unique_ptr<Sums[]> parts(new Sums[count_]);
      RunTasks(pool, count_, [&](int64_t i) { measure(Begin(i), End(i), parts[i]); });
      for (int64_t i = 0; i < count_; ++i) Merge<Work>(i, rows, parts[i], sums);
    }
  }

 private:
  template <class Work, class Sum, int kMoments>
  static HWY_NOINLINE void Merge(int64_t segment, int64_t rows, const Moments<Sum, kMoments>& part,
                                 Moments<Sum, kMoments>& sums) {
    for (int m = 0; m < kMoments; ++m) {
      if (segment == 0) sums.of[m].template Clear<Work>(rows);
      sums.of[m].template Add<Work>(part.of[m], rows);
    }
  }

  static constexpr int64_t kMost = 32;
  static constexpr int64_t kFewBlocks = 8;

  int64_t length_;
  int64_t each_;
  int64_t count_ = 1;
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_SEGMENTS_H_
