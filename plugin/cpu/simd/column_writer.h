// Streams a tile piece by piece and in the order of its addresses, so that the next tile can be
// summed in between. A span is what is contiguous: one position of the tile, or a whole map.
#ifndef L2NORM_CPU_SIMD_COLUMN_WRITER_H_
#define L2NORM_CPU_SIMD_COLUMN_WRITER_H_

#include <limits>

#include "cpu/simd/pass.h"

namespace l2norm::cpu::L2NORM_ISA {

template <class Pass, class View>
class ColumnWriter {
 public:
  // Takes positions [begin, end) of each row. Given the factors' period, they are a single span.
  // Unless `ahead` is 0, the inputs are prefetched that far on.
  ColumnWriter(const Pass& pass, Block block, View factors, int64_t begin, int64_t end,
               int64_t inner, int64_t period, int64_t ahead)
      : pass_(pass.From(block.offset, 0)),
        factors_(factors),
        inner_(inner),
        span_(period != 0 ? (end - begin) * inner : block.count),
        period_(period != 0 ? period : span_),
        ahead_(ahead),
        position_(begin),
        end_position_(period != 0 ? begin + 1 : end) {}

  // Writes about `count` more elements.
  HWY_NOINLINE void Advance(int64_t count) {
    const Pass pass = pass_;  // stores cannot alias local copies, so they stay in registers
    const View factors = factors_;
    const int64_t period = period_;
    const int64_t ahead = ahead_;
    // This tile may have left L2 since it was summed.
    const int64_t near = span_ > inner_ ? Pass::kPage : inner_;
    due_ += count;
    do {
      const Vector scale = scale_;
      const int64_t last = std::min(at_ + due_, end_) - kLine;
      int64_t at = at_;
      int64_t row = row_;
      for (; at <= last; at += kLine) {
        if (ahead != 0) pass.template PrefetchInputs<kL1>(at + ahead);
        pass.template PrefetchInputs<kL1>(at + near);
        HWY_UNROLL(8)
        for (int64_t i = 0; i < kLine; i += Io::kCount) {
          Write(pass, at + i, typename Io::StreamedIfAble{}, factors, row + i, scale);
        }
        row += row + kLine < period ? kLine : kLine - period;
      }
      due_ -= at - at_;
      at_ = at;
      row_ = row;
    } while (due_ >= kLine && NextSpan());
  }

  void Finish() { Advance(std::numeric_limits<int64_t>::max() / 2); }

 private:
  using Io = typename Pass::Io;
  using Vector = typename Pass::Vector;
  static constexpr int64_t kLine = Pass::kLine;

  // Writes what follows this span's last whole cache line, and what precedes the next one's first.
  HWY_INLINE bool NextSpan() {
    if (at_ != end_) WritePart(end_ - at_);
    if (position_ == end_position_) return false;
    scale_ = pass_.ScaleAt(position_);
    at_ = position_++ * inner_;
    end_ = at_ + span_;
    row_ = 0;
    if (pass_.ToLine(at_) != 0) WritePart(std::min(span_, pass_.ToLine(at_)));
    // Such lines are not streamed, and the stores behind them would wait while they are fetched.
    for (const int64_t edge : {end_ + inner_, at_ - row_ + 2 * inner_}) {
      if (position_ + 1 < end_position_ && pass_.ToLine(edge) != 0)
        Prefetch<kL1, true>(pass_.out, edge);
    }
    return true;
  }

  HWY_NOINLINE void WritePart(int64_t count) {
    Io::ForEach(0, count, [&](int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
      Write(pass_, at_ + i, extent, factors_, row_ + i, scale_);
    });
    at_ += count;
    row_ += count;
    due_ -= count;
  }

  template <class Extent>
  static HWY_INLINE void Write(const Pass& pass, int64_t at, Extent extent, const View& factors,
                               int64_t row, Vector scale) {
    const Vector inverse = hn::LoadU(Io::kTag, factors.inverse + row);
    const Vector projection =
        Pass::kBackward ? hn::LoadU(Io::kTag, factors.projection + row) : inverse;
    Io::Store(pass.Apply(at, extent, inverse, projection, scale).out, pass.out + at, extent);
  }

  Pass pass_;
  View factors_;
  int64_t inner_;
  int64_t span_;
  int64_t period_;
  int64_t ahead_;
  int64_t position_;  // of the next span
  int64_t end_position_;
  int64_t at_ = 0;   // the first element that is not written
  int64_t end_ = 0;  // of its span
  int64_t row_ = 0;  // its row
  int64_t due_ = 0;
  Vector scale_ = Pass::Zero();
};

}  // namespace l2norm::cpu::L2NORM_ISA

#endif  // L2NORM_CPU_SIMD_COLUMN_WRITER_H_
