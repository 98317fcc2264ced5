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

  // Calls visit(begin, end) for each segment's positions, in order if `pool` is null.
  template <class Visit>
  void ForEach(const l2norm_thread_pool* pool, const Visit& visit) const {
    RunTasks(pool, count_,
             [&](int64_t i) { visit(i * each_, std::min(length_, (i + 1) * each_)); });
  }

  // measure(begin, end, sums) sums one segment of each of the rows.
  template <class Work, class Sums, class Measure>
  HWY_INLINE void Sum(const l2norm_thread_pool* pool, int64_t rows, Sums& sums,
                      const Measure& measure) const {
    if (count_ == 1) return measure(0, length_, sums);
    const auto add = [&](const Sums& part) {
      for (size_t m = 0; m < std::size(sums.of); ++m)
        sums.of[m].template Add<Work>(part.of[m], rows);
    };
    for (auto& sum : sums.of) sum.template Clear<Work>(rows);
    if (pool == nullptr) {
      return ForEach(nullptr, [&](int64_t begin, int64_t end) {
        Sums part;
        measure(begin, end, part);
        add(part);
      });
    }
    const std::unique_ptr<Sums[]> parts(new Sums[count_]);
    ForEach(pool, [&](int64_t begin, int64_t end) { measure(begin, end, parts[begin / each_]); });
    std::for_each(parts.get(), parts.get() + count_, add);
  }

 private:
  static constexpr int64_t kMost = 32;
  static constexpr int64_t kFewBlocks = 8;

  int64_t length_;
  int64_t each_;
  int64_t count_ = 1;
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_SEGMENTS_H_
