// Threads are fibers. A warp runs as far as it can before the next one starts, so a missing barrier
// reads shared memory too early, and finds the filling. That is an ordinary number, since the
// careful path would mend the harm of a NaN.
#include "device.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "cuda/pack.cuh"
#include "cuda/plan.h"

// NOLINTBEGIN(bugprone-reserved-identifier): clang-tidy's wheel has no sanitizer headers.
extern "C" void __asan_poison_memory_region(const volatile void* start, size_t size);
extern "C" void __asan_unpoison_memory_region(const volatile void* start, size_t size);
// NOLINTEND(bugprone-reserved-identifier)

uint3 threadIdx;
uint3 blockIdx;
uint3 blockDim;

namespace {
constexpr size_t kSharedLimit = size_t{48} << 10;
}

namespace l2norm::cuda {
Pack<float> shared_memory[kSharedLimit / kPackBytes];
}

namespace emulator {
namespace {

using l2norm::cuda::kWarp;
using l2norm::cuda::shared_memory;

enum class State : uint8_t { kInExchange, kAtBarrier, kDone };

struct Context {
  void* registers[5];
};

struct Fiber {
  std::vector<char> stack = std::vector<char>(size_t{128} << 10);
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
int capability = 0;
int driver_age = 0;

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
  start.uc_stack = {current->stack.data(), 0, current->stack.size()};
  makecontext(&start, FiberMain, 0);
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&start);
}

unsigned InTurn(unsigned index, unsigned count) { return reversed ? count - 1 - index : index; }

// Until the warp reaches a barrier or ends.
State RunWarp(unsigned first) {
  Fiber* lanes[kWarp];
  for (unsigned lane = 0; lane < kWarp; ++lane) lanes[lane] = &fibers[first + lane];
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

void RunBlock() {
  const unsigned warps = blockDim.x / kWarp;
  while (true) {
    unsigned waiting = 0;
    for (unsigned turn = 0; turn < warps; ++turn) {
      waiting += RunWarp(InTurn(turn, warps) * kWarp) == State::kAtBarrier ? 1 : 0;
    }
    if (waiting == 0) return;
    Require(waiting == warps, "a warp ended while others wait at a barrier");
    const auto end = fibers.begin() + blockDim.x;
    const bool any = std::any_of(fibers.begin(), end, [](Fiber& fiber) { return fiber.sent != 0; });
    std::for_each(fibers.begin(), end, [&](Fiber& fiber) { fiber.received = any ? 1 : 0; });
  }
}

}  // namespace

int64_t integer_shuffles = 0;
int64_t pack_stores = 0;

uint64_t Exchange(uint64_t value, int mask) {
  Require(mask < kWarp, "a shuffle reaches outside its warp");
  current->mask = mask;
  return Wait(State::kInExchange, value);
}

bool Barrier(bool vote) { return Wait(State::kAtBarrier, vote ? 1 : 0) != 0; }

void RunGrid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread) {
  Require(grid.x > 0 && grid.x <= INT32_MAX && grid.y > 0 && grid.y <= UINT16_MAX, "a bad grid");
  Require(block.x > 0 && block.x <= l2norm::cuda::kMaxThreads && block.x % kWarp == 0,
          "a bad block");
  Require(shared_bytes <= kSharedLimit, "too much shared memory");
  fibers.reserve(l2norm::cuda::kMaxThreads);  // A started fiber must not move.
  while (fibers.size() < block.x) AddFiber();
  body = &thread;
  blockDim = block;
  __asan_poison_memory_region(shared_memory, kSharedLimit);
  __asan_unpoison_memory_region(shared_memory, shared_bytes);
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < std::min(grid.x, max_blocks); ++x) {
      blockIdx = {InTurn(x, grid.x), InTurn(y, grid.y), 0};
      std::memset(static_cast<void*>(shared_memory), 0x3f, shared_bytes);
      RunBlock();
    }
  }
}

}  // namespace emulator

// The rest of CUDA's runtime that the launcher calls.
cudaError_t cudaMemsetAsync(void* target, int value, size_t count, cudaStream_t /*stream*/) {
  std::memset(target, value, count);
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* /*device*/) { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const bool is_major = attribute == cudaDevAttrComputeCapabilityMajor;
  *value = is_major ? emulator::capability / 10 : emulator::capability % 10;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION - 10 * emulator::driver_age;
  return cudaSuccess;
}
const char* cudaGetErrorString(cudaError_t /*error*/) { return "no emulated call fails"; }

extern "C" {

// Runs blocks, warps and lanes from last to first.
void emulator_reverse(bool reverse) { emulator::reversed = reverse; }

// A GPU such as 86, with a driver that many minor versions behind the toolkit.
void emulator_pretend(int capability, int driver_age) {
  emulator::capability = capability;
  emulator::driver_age = driver_age;
}

// Runs only that many blocks of each row of a grid.
void emulator_limit_blocks(unsigned count) { emulator::max_blocks = count; }

int64_t emulator_take_integer_shuffles() { return std::exchange(emulator::integer_shuffles, 0); }

int64_t emulator_take_pack_stores() { return std::exchange(emulator::pack_stores, 0); }

int emulator_table_size() { return l2norm::cuda::LaunchTableSize(); }
int emulator_table_row(const l2norm_problem* problem) {
  return l2norm::cuda::ChoosePlan(*problem).table_row;
}
}
