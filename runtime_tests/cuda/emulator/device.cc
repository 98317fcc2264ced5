// Threads are fibers. A warp runs as far as it can before the next one starts, so a missing barrier
// reads shared memory too early, and finds the filling. That is an ordinary number, since the
// careful path would mend the harm of a NaN.
#include "device.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/pack.cuh"
#include "cuda/plan.h"
#include "cuda/stream.cuh"

// NOLINTBEGIN(bugprone-reserved-identifier): clang-tidy's wheel has no sanitizer headers.
extern "C" void __asan_poison_memory_region(const volatile void* start, size_t size);
extern "C" void __asan_unpoison_memory_region(const volatile void* start, size_t size);
// NOLINTEND(bugprone-reserved-identifier)

uint3 threadIdx;
uint3 blockIdx;
uint3 blockDim;

namespace {
constexpr size_t kSharedLimit = size_t{227} << 10;
constexpr unsigned kMaxClusterBlocks = 8;
}  // namespace

namespace l2norm::cuda {
Pack<float> shared_memory[kSharedLimit / kPackBytes];
}

namespace emulator {
namespace {

using l2norm::cuda::kWarp;
using l2norm::cuda::shared_memory;

enum class State : uint8_t { kInExchange, kAtBarrier, kAtClusterBarrier, kDone };

struct Context {
  void* registers[5];
};

struct Fiber {
  static constexpr size_t kStackBytes = size_t{128} << 10;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};  // Pages that stay unused cost nothing.
  std::vector<std::pair<void*, const void*>> copies;
  Context context{};
  State state = State::kDone;
  uint64_t sent = 0;
  uint64_t received = 0;
  int mask = 0;
};

std::vector<Fiber> fibers;
Fiber* current = nullptr;
Context scheduler;
const std::function<void()>* body = nullptr;
bool reversed = false;
unsigned max_blocks = UINT32_MAX;

// The blocks of a cluster take turns in shared_memory. This is each one's, between its turns.
std::vector<std::vector<char>> parked;
unsigned running_block = 0;

void Require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "emulated CUDA: %s\n", rule);
  std::abort();
}

// swapcontext makes two system calls, and the sanitizer mistakes longjmp for an unwinding.
// NOLINTNEXTLINE(clang-diagnostic-unknown-attributes): only GCC knows noipa, or needs it.
[[gnu::noinline, gnu::noipa, gnu::no_sanitize_address]] void Jump(Context& to) {
  __builtin_longjmp(to.registers, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void Switch(Context& from, Context& to) {
  if (__builtin_setjmp(from.registers) == 0) Jump(to);
}

uint64_t Wait(State state, uint64_t sent) {
  current->state = state;
  current->sent = sent;
  Switch(current->context, scheduler);
  return current->received;
}

void FiberMain() {
  while (true) {
    Wait(State::kDone, 0);
    (*body)();
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void AddFiber() {
  current = &fibers.emplace_back();
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {current->stack.get(), 0, Fiber::kStackBytes};
  makecontext(&start, FiberMain, 0);
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&start);
}

unsigned InTurn(unsigned index, unsigned count) { return reversed ? count - 1 - index : index; }

// Until the warp reaches a barrier or ends.
State RunWarp(Fiber* block, unsigned first) {
  Fiber* lanes[kWarp];
  for (unsigned lane = 0; lane < kWarp; ++lane) lanes[lane] = &block[first + lane];
  while (true) {
    for (unsigned turn = 0; turn < kWarp; ++turn) {
      threadIdx.x = first + InTurn(turn, kWarp);
      current = lanes[threadIdx.x - first];
      Switch(scheduler, current->context);
    }
    const State state = lanes[0]->state;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      Require(lanes[lane]->state == state, "the lanes of a warp wait for different things");
      lanes[lane]->received = lanes[lane ^ lanes[lane]->mask]->sent;
    }
    if (state != State::kInExchange) return state;
  }
}

// Until the block reaches a barrier of its cluster or ends.
State RunBlock(Fiber* block) {
  const unsigned warps = blockDim.x / kWarp;
  while (true) {
    const State state = RunWarp(block, InTurn(0, warps) * kWarp);
    for (unsigned turn = 1; turn < warps; ++turn) {
      Require(RunWarp(block, InTurn(turn, warps) * kWarp) == state,
              "the warps of a block wait for different things");
    }
    if (state != State::kAtBarrier) return state;
    Fiber* const end = block + blockDim.x;
    const bool any = std::any_of(block, end, [](Fiber& fiber) { return fiber.sent != 0; });
    std::for_each(block, end, [&](Fiber& fiber) { fiber.received = any ? 1 : 0; });
  }
}

void RunCluster(unsigned first_y, unsigned blocks, size_t shared_bytes) {
  parked.assign(blocks, std::vector<char>(shared_bytes, 0x3f));
  for (unsigned waiting = blocks; waiting > 0;) {
    waiting = 0;
    for (unsigned turn = 0; turn < blocks; ++turn) {
      running_block = InTurn(turn, blocks);
      blockIdx.y = first_y + running_block;
      std::vector<char>& own = parked[running_block];
      std::copy(own.begin(), own.end(), reinterpret_cast<char*>(shared_memory));
      if (RunBlock(&fibers[size_t{running_block} * blockDim.x]) == State::kDone) {
        own.clear();
        continue;
      }
      ++waiting;
      std::copy_n(reinterpret_cast<char*>(shared_memory), shared_bytes, own.begin());
    }
    Require(waiting == 0 || waiting == blocks, "a block ended while its cluster waits for it");
  }
}

}  // namespace

Gpu gpu;
std::map<const void*, size_t> allowed_shared_bytes;
int64_t careful_threads = 0;
int64_t pack_stores = 0;

uint64_t Exchange(uint64_t value, int mask) {
  Require(mask < kWarp, "a shuffle reaches outside its warp");
  current->mask = mask;
  return Wait(State::kInExchange, value);
}

bool Barrier(bool vote) { return Wait(State::kAtBarrier, vote ? 1 : 0) != 0; }

void ClusterBarrier() { Wait(State::kAtClusterBarrier, 0); }

void* InBlock(void* shared, int block) {
  if (static_cast<unsigned>(block) == running_block) return shared;
  const size_t offset = static_cast<char*>(shared) - reinterpret_cast<char*>(shared_memory);
  Require(offset < parked.at(block).size(), "a block reads the memory of one that has ended");
  return &parked[block][offset];
}

void StartCopy(void* shared, const void* global) { current->copies.emplace_back(shared, global); }

void FinishCopies() {
  for (const auto& [shared, global] : std::exchange(current->copies, {})) {
    *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
  }
}

void RunGrid(const cudaLaunchConfig_t& config, const void* kernel,
             const std::function<void()>& thread) {
  const dim3 grid = config.gridDim;
  const size_t shared_bytes = config.dynamicSmemBytes;
  const unsigned blocks = config.numAttrs == 0 ? 1 : config.attrs->val.clusterDim.y;
  blockDim = config.blockDim;
  Require(grid.x > 0 && grid.x <= INT32_MAX && grid.y > 0 && grid.y <= UINT16_MAX, "a bad grid");
  Require(blockDim.x > 0 && blockDim.x <= l2norm::cuda::kMaxThreads && blockDim.x % kWarp == 0,
          "a bad block");
  Require(blocks <= kMaxClusterBlocks && static_cast<int>(blocks) <= gpu.cluster_blocks &&
              grid.y % blocks == 0,
          "a bad cluster");
  Require(shared_bytes <= l2norm::cuda::kDefaultSharedBytes ||
              shared_bytes <= allowed_shared_bytes[kernel],
          "too much shared memory");
  // A started fiber must not move.
  fibers.reserve(size_t{kMaxClusterBlocks} * l2norm::cuda::kMaxThreads);
  while (fibers.size() < size_t{blocks} * blockDim.x) AddFiber();
  body = &thread;
  __asan_poison_memory_region(shared_memory, kSharedLimit);
  __asan_unpoison_memory_region(shared_memory, shared_bytes);
  for (unsigned y = 0; y < grid.y / blocks; ++y) {
    for (unsigned x = 0; x < std::min(grid.x, max_blocks); ++x) {
      blockIdx.x = InTurn(x, grid.x);
      RunCluster(InTurn(y, grid.y / blocks) * blocks, blocks, shared_bytes);
    }
  }
}

}  // namespace emulator

extern "C" {

// Runs blocks, warps and lanes from last to first.
void emulator_reverse(bool reverse) { emulator::reversed = reverse; }

// Runs only that many blocks of each row of a grid.
void emulator_limit_blocks(unsigned count) { emulator::max_blocks = count; }

int64_t emulator_take_careful_threads() { return std::exchange(emulator::careful_threads, 0); }

int64_t emulator_take_pack_stores() { return std::exchange(emulator::pack_stores, 0); }

int emulator_table_size() { return l2norm::cuda::LaunchTableSize(); }
int emulator_table_row(const l2norm_problem* problem) {
  return l2norm::cuda::ChoosePlan(*problem).table_row;
}
}
