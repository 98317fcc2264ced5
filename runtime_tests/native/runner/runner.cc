// Serves calls of the C ABI over standard input and output, so that the Python tests can reach a
// build that Python cannot load: one for another processor, or one with a sanitizer.
// A request is a 64-bit Computation, its problem and its inputs. The reply is the outputs.
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "capi/l2norm.h"
#include "core/problem.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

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

const l2norm_thread_pool kPool{OnTwoThreads, nullptr};

template <class Value>
Value Read() {
  Value value{};
  if (std::fread(&value, sizeof value, 1, stdin) != 1) Check("the request is cut off");
  return value;
}

void Normalise(bool is_backward, size_t shift, bool in_place) {
  const auto problem = Read<l2norm_problem>();
  const size_t element = l2norm::ElementSize(problem.type);
  const size_t bytes = element * l2norm::ElementCount(problem);
  const size_t scale_bytes = element * problem.scale_count;
  Tensor dy(is_backward ? bytes : 0, shift);
  Tensor x(bytes, shift);
  Tensor scale(scale_bytes, shift);
  for (Tensor* input : {&dy, &x, &scale}) input->Read();
  Tensor apart(bytes, shift);
  Tensor& out = in_place ? x : apart;
  Tensor dscale(is_backward ? scale_bytes : 0, shift);
  Check(is_backward ? l2norm_cpu_backward(&problem, dy.data(), x.data(), scale.data(), out.data(),
                                          dscale.data(), &kPool)
                    : l2norm_cpu_forward(&problem, x.data(), scale.data(), out.data(), &kPool));
  out.Write();
  dscale.Write();
}

// After the problem come B's type, both shapes, and then the sizes of a, b and c in bytes.
void Cosine(bool is_pairwise, size_t shift) {
  auto problem = Read<l2norm_cosine_problem>();
  const auto b_type = static_cast<int32_t>(Read<int64_t>());
  std::vector<int64_t> extents(problem.a_rank + problem.b_rank);
  for (int64_t& extent : extents) extent = Read<int64_t>();
  problem.a_shape = extents.data();
  problem.b_shape = extents.data() + problem.a_rank;
  Tensor a(Read<int64_t>(), shift);
  Tensor b(Read<int64_t>(), shift);
  Tensor c(Read<int64_t>(), shift);
  a.Read();
  b.Read();
  const auto run =
      is_pairwise ? l2norm_cpu_pairwise_cosine_similarity : l2norm_cpu_mixed_cosine_similarity;
  Check(run(&problem, b_type, a.data(), b.data(), c.data(), &kPool));
  c.Write();
}

// The host's rounding mode must change no result, and must be there again after the call.
void CheckRoundingModes() {
  const l2norm_problem problem{L2NORM_FLOAT64, 1, 5, 1, 0, 0, 0, 0};
  const auto forward = [&](int mode) {
    std::vector<double> row{1, 2, 3, 5, 7};
    std::fesetround(mode);
    Check(l2norm_cpu_forward(&problem, row.data(), nullptr, row.data(), nullptr));
    const volatile double tiny = 1e-30;
    if ((1 + tiny > 1) != (mode == FE_UPWARD)) Check("the host's rounding mode was lost");
    return row;
  };
  const std::vector<double> upward = forward(FE_UPWARD);
  if (upward != forward(FE_TONEAREST)) Check("the host's rounding mode changed a result");
}

}  // namespace

int main(int argc, char** argv) {
#ifdef _WIN32
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  if (argc > 1) Check(l2norm_cpu_use_instruction_set(argv[1]));
  CheckRoundingModes();
  int64_t number = 0;
  // Calls take turns at being aligned or not, and at writing over x or not.
  for (int turn = 0; std::fread(&number, sizeof number, 1, stdin) == 1; ++turn) {
    const auto computation = static_cast<l2norm::Computation>(number);
    if (l2norm::IsCosine(computation)) {
      Cosine(computation == l2norm::Computation::kPairwise, turn % 2);
    } else {
      Normalise(computation == l2norm::Computation::kGradient, turn % 2, turn % 5 == 4);
    }
    std::fflush(stdout);
  }
}
