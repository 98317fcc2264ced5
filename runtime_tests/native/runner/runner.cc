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

void Check(const char* error) {
  if (error == nullptr) return;
  std::fprintf(stderr, "%s\n", error);
  std::exit(1);
}

// Starts `shift` bytes into its allocation and ends with it, so that AddressSanitizer sees any
// access past it.
class Tensor {
 public:
  Tensor(size_t bytes, size_t shift) : size_(bytes), memory_(bytes + shift, 77) {}

  char* data() { return size_ == 0 ? nullptr : &memory_[memory_.size() - size_]; }
  void Read() {
    if (size_ > 0 && std::fread(data(), size_, 1, stdin) != 1) Check("the request is cut off");
  }
  void Write() {
    if (size_ > 0) std::fwrite(data(), size_, 1, stdout);
  }

 private:
  size_t size_;
  std::vector<char> memory_;
};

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
  if (argc > 1) Check(l2norm_cpu_use_instruction_set(argv[1]));
  const l2norm_thread_pool pool{OnTwoThreads, nullptr};
  struct {
    l2norm_problem problem;
    int64_t is_backward;
  } request{};
  // Calls take turns at being aligned or not, and at writing over x or not.
  for (int turn = 0; std::fread(&request, sizeof request, 1, stdin) == 1; ++turn) {
    const auto& [problem, is_backward] = request;
    const size_t element = l2norm::ElementSize(problem.type);
    const size_t bytes = element * l2norm::ElementCount(problem);
    const size_t scale_bytes = element * problem.scale_count;
    const size_t shift = turn % 2;
    Tensor dy(is_backward != 0 ? bytes : 0, shift);
    Tensor x(bytes, shift);
    Tensor scale(scale_bytes, shift);
    for (Tensor* input : {&dy, &x, &scale}) input->Read();
    Tensor apart(bytes, shift);
    Tensor& out = turn % 5 == 4 ? x : apart;
    Tensor dscale(is_backward != 0 ? scale_bytes : 0, shift);
    Check(is_backward != 0
              ? l2norm_cpu_backward(&problem, dy.data(), x.data(), scale.data(), out.data(),
                                    dscale.data(), &pool)
              : l2norm_cpu_forward(&problem, x.data(), scale.data(), out.data(), &pool));
    out.Write();
    dscale.Write();
    std::fflush(stdout);
  }
}
