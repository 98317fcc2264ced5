// Serves calls of the C ABI over standard input and output, so that the Python tests can reach a
// build that Python cannot load: one for another processor, or one with a sanitizer.
// A request is a problem, a 64-bit "is backward", then [dy], x and [scale]; the reply is the
// outputs.
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "capi/l2norm.h"
#include "core/problem.h"

namespace {

// Exactly as large as the tensor, so that AddressSanitizer sees any access past it.
using Tensor = std::vector<char>;

void Check(const char* error) {
  if (error == nullptr) return;
  std::fprintf(stderr, "%s\n", error);
  std::exit(1);
}

Tensor Read(size_t bytes) {
  Tensor tensor(bytes);
  if (bytes > 0 && std::fread(tensor.data(), bytes, 1, stdin) != 1) Check("the request is cut off");
  return tensor;
}

void Write(const Tensor& tensor) {
  if (!tensor.empty()) std::fwrite(tensor.data(), tensor.size(), 1, stdout);
}

void OnTwoThreads(void* /*context*/, int64_t count, l2norm_task task, void* argument) {
  // Alternate tasks, so that every pair of neighbours runs on different threads.
  const auto work = [&](int64_t first) {
    for (int64_t index = first; index < count; index += 2) task(index, index + 1, argument);
  };
  std::thread other(work, 1);
  work(0);
  other.join();
}

}  // namespace

int main(int argc, char** argv) {
  Check(l2norm_cpu_use_instruction_set(argc > 1 ? argv[1] : nullptr));
  const l2norm_thread_pool pool{OnTwoThreads, nullptr};
  struct {
    l2norm_problem problem;
    int64_t is_backward;
  } request{};
  while (std::fread(&request, sizeof request, 1, stdin) == 1) {
    const auto& [problem, is_backward] = request;
    const size_t element = l2norm::ElementSize(problem.type);
    const size_t bytes = element * l2norm::ElementCount(problem);
    const Tensor dy = Read(is_backward != 0 ? bytes : 0);
    const Tensor x = Read(bytes);
    const Tensor scale = Read(element * problem.scale_count);
    Tensor out(bytes, 77);
    Tensor dscale(is_backward != 0 ? scale.size() : 0, 77);
    Check(is_backward != 0
              ? l2norm_cpu_backward(&problem, dy.data(), x.data(), scale.data(), out.data(),
                                    dscale.data(), &pool)
              : l2norm_cpu_forward(&problem, x.data(), scale.data(), out.data(), &pool));
    Write(out);
    Write(dscale);
    std::fflush(stdout);
  }
}
