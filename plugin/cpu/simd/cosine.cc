// CosineSimilarity, compiled once per instruction set: for each block of rows, sum and apply the
// formula. The order of every sum follows from the shape alone, so threads do not change a bit.
#include <array>
#include <utility>

#include "cpu/careful_row.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/cosine_range.h"
#include "cpu/simd/factors.h"
#include "cpu/simd/measure.h"
#include "cpu/simd/segments.h"
#include "cpu/tasks.h"

namespace l2norm::cpu::L2NORM_ISA {
namespace {

// A block lies along the result's last axis. kAcross: its rows lie side by side, as in columns.h.
// kQuery: B is broadcast along that axis, so one row of it serves the whole block.
// Where the inputs' types differ, T is the working type. A tensor of another type goes through a
// buffer, one block at a time, except that a search reads a compact table as it lies.
template <class T, bool kAcross, bool kQuery>
class CosineKernel {
 public:
  explicit CosineKernel(const CosineCall& call)
      : call_(call),
        plan_(call.plan),
        width_(BlockWidth(plan_)),
        blocks_per_line_(hwy::DivCeil(plan_.axes.back().extent, width_)),
        segments_(plan_.length, kSegmentLength) {}

  void Run() const {
    const int64_t blocks = plan_.count / plan_.axes.back().extent * blocks_per_line_;
    // In floating point, because a broadcast can make the work too large for 64 bits.
    const double bytes = static_cast<double>(plan_.count) * plan_.length * kInputBytes;
    const auto worthwhile = static_cast<int64_t>(std::min<double>(bytes / kTaskBytes, kMaxTasks));
    if (worthwhile > 1 && segments_.AreShared(blocks)) return RunBlocks(0, blocks, call_.pool);
    const int64_t tasks = std::clamp<int64_t>(worthwhile, 1, blocks);
    RunTasks(call_.pool, tasks, [&](int64_t task) {
      RunBlocks(blocks * task / tasks, blocks * (task + 1) / tasks, nullptr);
    });
  }

 private:
  using Io = Lanes<T>;
  using Work = typename Io::Work;
  using Element = Unaligned<T>;
  static constexpr bool kIsDouble = std::is_same_v<T, double>;
  static constexpr int64_t kInputBytes = sizeof(T) * (kQuery ? 1 : 2);
  static constexpr int64_t kMaxRows = kAcross ? 512 : 128;
  static constexpr int64_t kAheadBytes = 4096;  // of a contiguous read, to prefetch
  static constexpr bool kTakesCompact = std::is_same_v<T, float> && kQuery && !kAcross;
  static constexpr int64_t kSegmentLength = kAcross ? 128 : 1 << 15;
  using Sums = BlockSums<kMaxRows, 3>;

  // A rounding can move the result by 2u: once in the dot product, and by half in each norm. So
  // float32 runs may round only three times. Float64 also rounds in the formula.
  static constexpr int64_t kTerms = kIsDouble ? 2 : sizeof(T) == 4 ? 4 : 8;
  static constexpr double kSmallest = kSmallestDenominator<Work>;
  static constexpr double kLargest = kLargestSquares<Work>;

  struct Block {
    const Element* a;
    const Element* b;
    Element* c;
    int64_t a_step;
    int64_t b_step;
    int64_t count;
    const void* compact_a;  // in place of `a`
  };

  // Holds a block's part of each tensor that the loops cannot take as it lies.
  class Stage {
   public:
    explicit Stage(const CosineKernel& kernel)
        : plan_(kernel.plan_),
          a_(IsStaged(plan_.a_type) ? Size(kernel, false) : 0),
          b_(IsStaged(plan_.b_type) ? Size(kernel, kQuery) : 0) {}

    Block Open(const void* a, const void* b, void* c, int64_t count) {
      result_ = c;
      Block block{nullptr, nullptr, nullptr, plan_.a_step, plan_.b_step, count, a};
      if (!kTakesCompact || !IsStaged(plan_.a_type) || IsShort(plan_.length)) ReadA(block);
      block.b = Read(b, plan_.b_type, kQuery ? 1 : count, b_, block.b_step);
      block.c = static_cast<Element*>(IsStaged(plan_.type) ? c_ : c);
      return block;
    }

    void ReadA(Block& block) const {
      if (block.compact_a == nullptr) return;
      block.a = Read(std::exchange(block.compact_a, nullptr), plan_.a_type, block.count, a_,
                     block.a_step);
    }

    void Close(const Block& block) const {
      if (IsStaged(plan_.type)) NarrowRows<Work>({1, block.count, 0, 0}, c_, plan_.type, result_);
    }

   private:
    static bool IsStaged(int32_t type) { return std::is_same_v<T, Work> && type != kWorkType<T>; }

    static int64_t Size(const CosineKernel& kernel, bool is_query) {
      const int64_t rows = std::min(kernel.width_, kernel.plan_.axes.back().extent);
      return (is_query ? 1 : rows) * kernel.plan_.length;
    }

    const Element* Read(const void* from, int32_t type, int64_t rows, const Buffer<Work>& buffer,
                        int64_t& step) const {
      if (buffer.get() == nullptr) return static_cast<const Element*>(from);
      if (step == 1) {
        WidenRows<Work>({1, rows * plan_.length, 0, 0}, type, from, buffer.get());
      } else {
        WidenRows<Work>({plan_.length, rows, step, rows}, type, from, buffer.get());
        step = rows;
      }
      return reinterpret_cast<const Element*>(buffer.get());
    }

    const CosinePlan& plan_;
    Buffer<Work> a_;
    Buffer<Work> b_;
    Work c_[kMaxRows];
    void* result_ = nullptr;
  };

  static constexpr bool IsShort(int64_t length) {
    return !kIsDouble && length <= kTerms / 2 * Io::kCount;
  }

  // Equal parts of the last axis. Contiguous blocks are small enough to share out evenly.
  static int64_t BlockWidth(const CosinePlan& plan) {
    const int64_t extent = plan.axes.back().extent;
    if (kAcross)
      return hwy::RoundUpTo(hwy::DivCeil(extent, hwy::DivCeil(extent, kMaxRows)), kCacheLine);
    const int64_t rows = std::clamp<int64_t>(kTaskBytes / kInputBytes / plan.length, 1, kMaxRows);
    return rows < kWideLanes ? rows : rows - rows % kWideLanes;
  }

  Block BlockAt(int64_t index, Stage& stage) const {
    const CosinePlan::Axis& last = plan_.axes.back();
    int64_t line = index / blocks_per_line_;
    const int64_t first = index % blocks_per_line_ * width_;
    int64_t a = first * last.a_stride;
    int64_t b = first * last.b_stride;
    const int64_t c = line * last.extent + first;
    for (auto axis = plan_.axes.rbegin() + 1; line != 0; line /= axis++->extent) {
      a += line % axis->extent * axis->a_stride;
      b += line % axis->extent * axis->b_stride;
    }
    return stage.Open(ElementAt(call_.a, plan_.a_type, a), ElementAt(call_.b, plan_.b_type, b),
                      ElementAt(call_.c, plan_.type, c), std::min(width_, last.extent - first));
  }

  // Given a pool, its threads share each block's segments.
  HWY_NOINLINE void RunBlocks(int64_t first, int64_t last, const l2norm_thread_pool* pool) const {
    Sums sums;
    Stage stage(*this);
    for (int64_t index = first; index < last; ++index) {
      const Block block = BlockAt(index, stage);
      segments_.Sum<Work>(pool, block.count, sums, [&](int64_t begin, int64_t end, Sums& part) {
        Measure(block, begin, end, part);
      });
      Finish(block, sums, stage);
    }
  }

  HWY_NOINLINE void Measure(const Block& block, int64_t begin, int64_t end, Sums& sums) const {
    if constexpr (kQuery) {
      Sum<1>(block.b, block.b_step, nullptr, 0, 1, begin, end, sums);
      const Wide squares = hn::Set(kWide, sums.of[kSquares].sum[0]);
      for (int64_t row = 0; row < block.count; row += kWideLanes) {
        hn::Store(squares, kWide, sums.of[kOtherSquares].sum + row);
      }
    }
    if constexpr (kTakesCompact) {
      if (block.compact_a != nullptr) return MeasureCompact(block, begin, end, sums);
    }
    Sum<kQuery ? 2 : 3>(block.a, block.a_step, block.b, block.b_step, block.count, begin, end,
                        sums);
  }

  HWY_NOINLINE void MeasureCompact(const Block& block, int64_t begin, int64_t end,
                                   Sums& sums) const {
    WithInputType(plan_.a_type, [&](auto element) {
      if constexpr (sizeof(element) < sizeof(T)) {
        const auto* a = static_cast<const Unaligned<decltype(element)>*>(block.compact_a);
        Sum<2>(a, 1, block.b, 1, block.count, begin, end, sums);
      }
    });
  }

  // The first kMoments sums of each row, over positions [begin, end).
  template <int kMoments, class A>
  HWY_INLINE void Sum(const Unaligned<A>* a_rows, int64_t a_step, const Element* b_rows,
                      int64_t b_step, int64_t count, int64_t begin, int64_t end, Sums& sums) const {
    using Loops = Summation<T, kMoments, kTerms, kIsDouble>;
    const auto add = [](auto& chain, auto a, [[maybe_unused]] const auto& load_b)
                         L2NORM_INLINE_LAMBDA {
                           chain.of[kSquares] = hn::MulAdd(a, a, chain.of[kSquares]);
                           if constexpr (kMoments > 1) {
                             const auto b = load_b();
                             chain.of[kDot] = hn::MulAdd(a, b, chain.of[kDot]);
                             if constexpr (kMoments > 2)
                               chain.of[kOtherSquares] = hn::MulAdd(b, b, chain.of[kOtherSquares]);
                           }
                         };
    if constexpr (kAcross) {
      Loops::Across(
          count, begin, end, sums, [&](int64_t first, int64_t terms) L2NORM_INLINE_LAMBDA {
            std::array<typename Io::Vector, kTerms> query{};
            for (int64_t i = 0; kMoments == 2 && i < terms; ++i) {
              query[i] = hn::Set(Io::kTag, b_rows[(first + i) * b_step].template As<Work>());
            }
            return [=](auto& chain, int64_t row, int64_t i, auto extent) L2NORM_INLINE_LAMBDA {
              Prefetch<kL1>(a_rows, (first + i + kTerms) * a_step + row);
              add(chain, Lanes<A>::Load(a_rows + (first + i) * a_step + row, extent),
                  [&]() L2NORM_INLINE_LAMBDA {
                    if constexpr (kQuery) return query[i];
                    Prefetch<kL1>(b_rows, (first + i + kTerms) * b_step + row);
                    return Io::Load(b_rows + (first + i) * b_step + row, extent);
                  });
            };
          });
    } else {
      WithCommonLengths<(kMoments > 1 && std::is_same_v<A, float> && Io::kCount >= 8)>(
          plan_.length, [&](int64_t length) L2NORM_INLINE_LAMBDA {
            Loops::InBatches(count, sums, [&](int64_t first, int64_t rows) L2NORM_INLINE_LAMBDA {
              const auto accumulate = [&](auto& chain, int64_t row, int64_t position,
                                          auto extent) L2NORM_INLINE_LAMBDA {
                const int64_t at = (first + row) * length + position;
                Prefetch<kL1>(a_rows, at + kAheadBytes / sizeof(A));
                add(chain, Lanes<A>::Load(a_rows + at, extent), [&]() L2NORM_INLINE_LAMBDA {
                  if constexpr (!kQuery) Prefetch<kL1>(b_rows, at + kAheadBytes / sizeof(T));
                  return Io::Load(b_rows + (kQuery ? position : at), extent);
                });
              };
              if (std::is_same_v<A, T> && IsShort(length))
                return Loops::Abreast(rows, length, accumulate);
              const bool is_whole = length <= kSegmentLength;  // known when the length is
              return Loops::InTurn(rows, is_whole ? 0 : begin, is_whole ? length : end, accumulate);
            });
          });
    }
  }

  HWY_NOINLINE void Finish(Block block, Sums& sums, const Stage& stage) const {
    constexpr auto kOf = WideMath::Constant;
    const auto& [sum_epsilon, min_norm, norm_epsilon] = plan_.epsilons;
    const Epsilons<Wide> epsilons{kOf(sum_epsilon), kOf(min_norm), kOf(norm_epsilon)};
    const Wide min_product = kOf(plan_.min_product);
    alignas(kCacheLine) Work results[kMaxRows];
    DoubtfulRows<kMaxRows> doubtful;
    for (int64_t first = 0; first < block.count; first += kWideLanes) {
      const Wide a_squares = hn::Load(kWide, sums.of[kSquares].sum + first);
      const Wide b_squares = hn::Load(kWide, sums.of[kOtherSquares].sum + first);
      const Wide a_norm = RowFormula<WideMath>(a_squares, epsilons).denominator();
      const Wide b_norm = RowFormula<WideMath>(b_squares, epsilons).denominator();
      const Wide dot = hn::Load(kWide, sums.of[kDot].sum + first);
      StoreAsWork(Cosine<WideMath>(dot, a_norm, b_norm, min_product), results + first);
      const Wide squares = a_squares + b_squares;
      WideMask safe = hn::And(hn::Min(a_norm, b_norm) >= kOf(kSmallest), squares <= kOf(kLargest));
      // A NaN sum proves that the row holds NaN, except in float64, where overflow gives NaN too.
      if constexpr (!kIsDouble) safe = hn::Or(safe, hn::IsNaN(squares));
      doubtful.Add(hn::AndNot(safe, hn::FirstN(kWide, std::min(kWideLanes, block.count - first))),
                   first);
    }
    Io::ForEach(0, block.count, [&](int64_t row, auto extent) L2NORM_INLINE_LAMBDA {
      Io::Store(Lanes<Work>::Load(results + row, extent), block.c + row, extent);
    });
    if (doubtful.count > 0) {
      stage.ReadA(block);
      Redo(block, doubtful, sums);
    }
    stage.Close(block);
  }

  HWY_NOINLINE void Redo(const Block block, DoubtfulRows<kMaxRows>& doubtful, Sums& sums) const {
    const CosinePlan::Axis last = plan_.axes.back();
    int64_t count = 0;
    for (int64_t i = 0; i < doubtful.count; ++i) {
      const int64_t row = doubtful.rows[i];
      const Element* a = block.a + row * last.a_stride;
      const Element* b = block.b + row * last.b_stride;
      const double a_squares = sums.of[kSquares].sum[row];
      const double b_squares = sums.of[kOtherSquares].sum[row];
      // Padding makes zero rows common, so they are spared the careful path.
      if (a_squares + b_squares <= kLargest &&
          ((a_squares == 0 && !HasAny(a, plan_.length, block.a_step, kIsNonzero)) ||
           (b_squares == 0 && !HasAny(b, plan_.length, block.b_step, kIsNonzero)))) {
        block.c[row].Set(0);
      } else if constexpr (kIsDouble) {
        block.c[row].Set(CarefulCosine(plan_, a, block.a_step, b, block.b_step));
      } else {
        doubtful.rows[count++] = row;
      }
    }
    doubtful.count = count;
    if constexpr (!kIsDouble) {
      if (count > 0) RedoWidened(block, doubtful, sums);
    }
  }

  HWY_INLINE void RedoWidened(const Block block, const DoubtfulRows<kMaxRows>& careful,
                              Sums& sums) const {
    const CosinePlan::Axis last = plan_.axes.back();
    const int64_t a_step = kAcross ? block.a_step : 1;
    const int64_t b_step = kAcross ? block.b_step : 1;
    const auto accumulate = [&](auto& chain, int64_t row, int64_t position, auto extent,
                                auto widen) L2NORM_INLINE_LAMBDA {
      const Wide a = widen.Load(block.a + row * last.a_stride + position * a_step, extent);
      const Element* at = block.b + row * last.b_stride + position * b_step;
      const Wide b =
          kAcross && kQuery ? hn::Set(kWide, at->template As<float>()) : widen.Load(at, extent);
      chain.of[kSquares] = hn::MulAdd(a, a, chain.of[kSquares]);
      chain.of[kDot] = hn::MulAdd(a, b, chain.of[kDot]);
      chain.of[kOtherSquares] = hn::MulAdd(b, b, chain.of[kOtherSquares]);
    };
    if constexpr (kAcross) WideSummation<3>::Across(block.count, plan_.length, sums, accumulate);
    using Math = ScalarMath<double>;
    for (int64_t i = 0; i < careful.count; ++i) {
      const int64_t row = careful.rows[i];
      if constexpr (!kAcross) {
        const auto lanes = WideSummation<3>::Along(row, plan_.length, accumulate);
        for (int m = 0; m < 3; ++m) sums.of[m].sum[row] = hn::ReduceSum(kWide, lanes.of[m]);
      }
      const auto norm = [&](Moment moment) {
        return RowFormula<Math>(sums.of[moment].sum[row], plan_.epsilons).denominator();
      };
      block.c[row].Set(Cosine<Math>(sums.of[kDot].sum[row], norm(kSquares), norm(kOtherSquares),
                                    plan_.min_product));
    }
  }

  const CosineCall& call_;
  const CosinePlan& plan_;
  int64_t width_;
  int64_t blocks_per_line_;
  Segments segments_;
};

template <class T, bool kAcross>
void RunLayout(const CosineCall& call) {
  call.plan.axes.back().b_stride == 0 ? CosineKernel<T, kAcross, true>(call).Run()
                                      : CosineKernel<T, kAcross, false>(call).Run();
}

}  // namespace

void RunCosine(const CosineCall& call) {
  const CosinePlan& plan = call.plan;
  const bool is_mixed = plan.a_type != plan.b_type;
  const int32_t type = is_mixed && plan.type != L2NORM_FLOAT64 ? L2NORM_FLOAT32 : plan.type;
  WithElementType(type, [&](auto element) {
    if constexpr (kBuildsCosine) {
      using T = decltype(element);
      plan.a_step == 1 ? RunLayout<T, false>(call) : RunLayout<T, true>(call);
    }
  });
}

}  // namespace l2norm::cpu::L2NORM_ISA
