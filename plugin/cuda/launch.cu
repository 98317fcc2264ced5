// Lays out the workspace, enqueues the kernels, and gives them their C ABI.
#include <cuda_runtime.h>

#include <algorithm>
#include <initializer_list>

#include "capi/l2norm_cuda.h"
#include "cuda/launch.h"
#include "cuda/scale_gradient.cuh"
#include "cuda/staged_kernel.cuh"
#include "cuda/stream.cuh"
#include "cuda/tile_kernel.cuh"

namespace l2norm::cuda {
namespace {

constexpr int64_t kMaxTiles = int64_t{1} << 30;
constexpr int kScaleThreadsLog2 = 17;  // about as many as a large GPU runs at once
constexpr int kFoldSize = 512;
constexpr int64_t kBatchWorkspace = 8 << 20;
constexpr int64_t kBatchPadding = int64_t{3} * kPackBytes;

bool IsAligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kPackBytes == 0;
}

// One non-empty call. Rows go in batches, so that the workspace does not grow with their number.
template <class T, bool kBackward>
class Job {
 public:
  Job(const l2norm_problem& problem, bool with_dscale)
      : problem_(problem), plan_(ChoosePlan(problem)), rows_(problem.outer * problem.inner) {
    const size_t moments = plan_.splits > 1 ? plan_.splits * sizeof(Moments<T, kBackward>) : 0;
    const size_t factors = plan_.splits > 1 ? sizeof(Factors<T>) : 0;
    const size_t unit_factors = with_dscale ? sizeof(UnitFactors<T>) : 0;
    const auto tile_bytes =
        static_cast<int64_t>(moments + factors + unit_factors) * plan_.tile_rows;
    const int64_t tiles =
        tile_bytes == 0 ? kMaxTiles : (kBatchWorkspace - kBatchPadding) / tile_bytes;
    batch_rows_ = std::min(rows_, tiles * plan_.tile_rows);
    moments_ = Reserve(batch_rows_ * moments);
    factors_ = Reserve(batch_rows_ * factors);
    unit_factors_ = Reserve(batch_rows_ * unit_factors);
    if (!with_dscale) return;

    const int length_log2 = std::min(CeilLog2(problem.length), kScaleThreadsLog2);
    slots_ = problem.scale_count == 1 ? int64_t{1} << length_log2 : problem.length;
    slices_ = int64_t{1} << std::min(kScaleThreadsLog2 - length_log2, CeilLog2(batch_rows_));
    scale_sums_ = Reserve(slots_ * slices_ * sizeof(ScaleSum<T>));
    folded_sums_ = Reserve((sizeof(ScaleSum<T>) << kScaleThreadsLog2) / kFoldSize);
  }

  size_t workspace_size() const { return workspace_size_; }

  const char* Run(const Operands& operands, void* workspace, Stream stream) const {
    const auto& [computation, problem, dy, x, scale, out, dscale, b, cosine, b_type] = operands;
    if (workspace_size_ > 0 && (workspace == nullptr || !IsAligned(workspace))) {
      return "this call needs a workspace, aligned to 16 bytes";
    }
    Batch<T> batch{problem_,
                   static_cast<const T*>(dy),
                   static_cast<const T*>(x),
                   static_cast<const T*>(scale),
                   static_cast<T*>(out),
                   0,
                   0,
                   dscale == nullptr ? nullptr : At<UnitFactors<T>>(workspace, unit_factors_)};
    // The workspace is sized without the GPU at hand, so it always suffices for plan_.
    const std::optional<StagedPlan> staged =
        ChooseStagedPlan(problem_, {kBackward ? 2 : 1, sizeof(Moments<T, kBackward>)},
                         ChipFor<StagedKernel<T, kBackward, false>>());
    const auto launch_tiles = [&](const Batch<T>& pass) {
      staged ? LaunchStaged(pass, *staged, stream) : LaunchTiles(pass, workspace, stream);
    };
    for (; batch.first_row < rows_; batch.first_row += batch.rows) {
      int64_t end = std::min(batch.first_row + batch_rows_, rows_);
      if (staged && end < rows_) end = staged->RowsOf(staged->TileOf(end)).first;
      batch.rows = end - batch.first_row;
      // dscale needs dy and x. If dx lies over either, a first pass finds only the rows' factors.
      const bool writes_last = dscale != nullptr && (out == dy || out == x);
      Batch<T> first_pass = batch;
      if (writes_last) first_pass.out = nullptr;
      launch_tiles(first_pass);
      if (dscale == nullptr) continue;
      const ScaleCall<T> call{batch, slots_, slices_, At<ScaleSum<T>>(workspace, scale_sums_)};
      stream.LaunchThreads(ScaleTermsKernel<T>, call, slots_ * slices_);
      if (writes_last) launch_tiles(batch);
    }
    if (dscale != nullptr) LaunchFolds(static_cast<T*>(dscale), workspace, stream);
    return stream.error();
  }

 private:
  size_t Reserve(size_t bytes) {
    const size_t offset = workspace_size_;
    workspace_size_ += (bytes + kPackBytes - 1) / kPackBytes * kPackBytes;
    return offset;
  }

  template <class Item>
  static Item* At(void* workspace, size_t offset) {
    return reinterpret_cast<Item*>(static_cast<char*>(workspace) + offset);
  }

  bool AllowsVectors(const Batch<T>& batch) const {
    if (!IsAligned(batch.dy) || !IsAligned(batch.x) || !IsAligned(batch.out)) return false;
    if (plan_.layout != Layout::kContiguous) return plan_.layout == Layout::kAcross;
    return problem_.length % Pack<T>::kSize == 0 &&
           (problem_.scale_count == 1 || IsAligned(batch.scale));
  }

  template <bool kAcross>
  static auto TileKernel(bool resident) {
    return resident ? ResidentKernel<T, kBackward, kAcross> : GeneralKernel<T, kBackward, kAcross>;
  }

  void LaunchTiles(const Batch<T>& batch, void* workspace, Stream& stream) const {
    TileCall<T, kBackward> call{batch,
                                plan_,
                                Phase::kWhole,
                                AllowsVectors(batch),
                                At<Moments<T, kBackward>>(workspace, moments_),
                                At<Factors<T>>(workspace, factors_)};
    const bool resident = call.vectors && plan_.chunks == 1;
    const auto kernel =
        plan_.layout == Layout::kAcross ? TileKernel<true>(resident) : TileKernel<false>(resident);
    const auto launch = [&](Phase phase) {
      call.phase = phase;
      stream.Launch(kernel, call, dim3(CeilDiv(batch.rows, plan_.tile_rows), plan_.splits),
                    1U << (plan_.team_log2 + plan_.teams_log2), SharedBytes<T, kBackward>(plan_));
    };
    if (plan_.splits == 1) return launch(Phase::kWhole);
    launch(Phase::kMeasure);
    stream.LaunchThreads(SolveKernel<T, kBackward>, call, batch.rows * kWarp);
    launch(Phase::kWrite);
  }

  static void LaunchStaged(const Batch<T>& batch, const StagedPlan& plan, Stream& stream) {
    const int64_t first_tile = plan.TileOf(batch.first_row);
    const int64_t tiles = plan.TileOf(batch.first_row + batch.rows - 1) + 1 - first_tile;
    const auto kernel = batch.scale == nullptr ? StagedKernel<T, kBackward, false>
                                               : StagedKernel<T, kBackward, true>;
    stream.Launch(kernel, {batch, plan, first_tile}, dim3(tiles, plan.blocks), plan.threads,
                  plan.shared_bytes, plan.blocks);
  }

  void LaunchFolds(T* dscale, void* workspace, Stream& stream) const {
    const auto* sums = At<ScaleSum<T>>(workspace, scale_sums_);
    auto per_element = static_cast<int>(slots_ * slices_ / problem_.scale_count);
    if (per_element > kFoldSize) {
      auto* folded = At<ScaleSum<T>>(workspace, folded_sums_);
      per_element /= kFoldSize;
      const int64_t groups = problem_.scale_count * per_element;
      stream.LaunchThreads(FoldKernel<T>, {sums, groups, kFoldSize, kWarp, folded, nullptr},
                           groups * kWarp);
      sums = folded;
    }
    const int lanes = std::min(per_element, kWarp);
    stream.LaunchThreads(FoldKernel<T>,
                         {sums, problem_.scale_count, per_element, lanes, nullptr, dscale},
                         problem_.scale_count * lanes);
  }

  l2norm_problem problem_;
  Plan plan_;
  int64_t rows_;
  int64_t batch_rows_ = 0;
  int64_t slots_ = 0;
  int64_t slices_ = 0;
  // Offsets into the workspace, and its end.
  size_t moments_ = 0;
  size_t factors_ = 0;
  size_t unit_factors_ = 0;
  size_t scale_sums_ = 0;
  size_t folded_sums_ = 0;
  size_t workspace_size_ = 0;
};

template <class Visit>
auto WithJob(const l2norm_problem& problem, Computation computation, bool with_dscale,
             const Visit& visit) {
  const auto with_type = [&](auto element) {
    using T = decltype(element);
    return computation == Computation::kGradient ? visit(Job<T, true>(problem, with_dscale))
                                                 : visit(Job<T, false>(problem, with_dscale));
  };
  if (problem.type == L2NORM_FLOAT16) return with_type(__half{});
  if (problem.type == L2NORM_BFLOAT16) return with_type(__nv_bfloat16{});
  return problem.type == L2NORM_FLOAT64 ? with_type(double{}) : with_type(float{});
}

bool HasWork(const l2norm_problem* problem) {
  return problem != nullptr && CheckProblem(*problem) == nullptr && ElementCount(*problem) > 0;
}

size_t WorkspaceBound(const l2norm_problem* largest, bool with_dscale) {
  if (!HasWork(largest)) return 0;
  if (!with_dscale) return MaySplit(*largest) ? kBatchWorkspace : 0;
  const int64_t sums = std::max(int64_t{1} << kScaleThreadsLog2, largest->scale_count);
  return kBatchWorkspace + (sums + kFoldSize) * sizeof(ScaleSum<double>);
}

bool IsJetson(int gpu) { return gpu == 72 || gpu == 87 || gpu == 101 || gpu == 110; }

// Machine code serves the later GPUs of its major version, but each Jetson has its own.
bool RunsMachineCode(int gpu, int built) {
  if (IsJetson(gpu) || IsJetson(built)) return gpu == built;
  return gpu / 10 == built / 10 && built <= gpu;
}

// Compares versions, because loading a kernel would create a context on a GPU that may not be used.
const char* CheckDevice() {
  int device = 0;
  int driver = 0;
  if (const char* error = Describe(cudaGetDevice(&device))) return error;
  cudaDriverGetVersion(&driver);
  const int gpu = 10 * DeviceAttribute(cudaDevAttrComputeCapabilityMajor) +
                  DeviceAttribute(cudaDevAttrComputeCapabilityMinor);
  for (const int built : std::initializer_list<int>{L2NORM_MACHINE_CODE_FOR}) {
    if (RunsMachineCode(gpu, built)) return nullptr;
  }
  const std::initializer_list<int> ptx{L2NORM_PTX_FOR};
  if (std::none_of(ptx.begin(), ptx.end(), [&](int built) { return built <= gpu; })) {
    return "the CUDA kernels were not built for this GPU: if its compute capability is 7.5 or "
           "more, reinstall l2norm with CUDAARCHS=native";
  }
  // The driver compiles PTX only if it is at least as new as nvcc.
  if (driver >= CUDART_VERSION) return nullptr;
  return "the driver is too old to compile the CUDA kernels for this GPU: update it, or reinstall "
         "l2norm with CUDAARCHS=native";
}

}  // namespace

size_t WorkspaceSize(const l2norm_problem* problem, Computation computation, bool with_dscale) {
  if (!HasWork(problem)) return 0;
  return WithJob(*problem, computation, with_dscale && problem->scale_count > 0,
                 [](const auto& job) { return job.workspace_size(); });
}

const char* Enqueue(Operands operands, void* workspace, void* stream) {
  if (const char* error = CheckOperands(operands)) return error;
  auto& [computation, problem, dy, x, scale, out, dscale, b, cosine, b_type] = operands;
  if (problem.scale_count == 0) dscale = nullptr;
  for (const void* tensor : std::initializer_list<const void*>{dy, x, scale, out, dscale}) {
    if (reinterpret_cast<uintptr_t>(tensor) % ElementSize(problem.type) != 0) {
      return "a pointer is not aligned to its element type";
    }
  }
  const int64_t count = ElementCount(problem);
  if (count == 0) {
    if (dscale == nullptr) return nullptr;
    return Describe(cudaMemsetAsync(dscale, 0, problem.scale_count * ElementSize(problem.type),
                                    static_cast<cudaStream_t>(stream)));
  }
  if (Clobbers(operands, dy, count) || Clobbers(operands, x, count) ||
      Clobbers(operands, scale, problem.scale_count)) {
    return "the output overlaps an input without lying exactly over it";
  }
  return WithJob(problem, computation, dscale != nullptr,
                 [&](const auto& job) { return job.Run(operands, workspace, Stream(stream)); });
}

}  // namespace l2norm::cuda

using l2norm::Computation;

size_t l2norm_cuda_forward_workspace(const l2norm_problem* problem) {
  return l2norm::cuda::WorkspaceSize(problem, Computation::kForward, false);
}

size_t l2norm_cuda_backward_workspace(const l2norm_problem* problem, int32_t with_dscale) {
  return l2norm::cuda::WorkspaceSize(problem, Computation::kGradient, with_dscale != 0);
}

size_t l2norm_cuda_workspace_bound(const l2norm_problem* largest, int32_t with_dscale) {
  return l2norm::cuda::WorkspaceBound(largest, with_dscale != 0);
}

const char* l2norm_cuda_forward(const l2norm_problem* problem, const void* x, const void* scale,
                                void* y, void* workspace, void* stream) {
  if (problem == nullptr) return l2norm::kNullProblem;
  return l2norm::cuda::Enqueue({Computation::kForward, *problem, nullptr, x, scale, y}, workspace,
                               stream);
}

const char* l2norm_cuda_backward(const l2norm_problem* problem, const void* dy, const void* x,
                                 const void* scale, void* dx, void* dscale, void* workspace,
                                 void* stream) {
  if (problem == nullptr) return l2norm::kNullProblem;
  return l2norm::cuda::Enqueue({Computation::kGradient, *problem, dy, x, scale, dx, dscale},
                               workspace, stream);
}

const char* l2norm_cuda_check_device(void) { return l2norm::cuda::CheckDevice(); }
