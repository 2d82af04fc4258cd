// MixtureOps on CUDA: the workspace, and the order of the kernels. The host never sees a route.
#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/moe/host_panels.h"
#include "kernels/cuda/moe/launchers.h"
#include "kernels/cuda/op_context.h"
#include "kernels/cuda/quantized/layout.h"
#include "kernels/workspace.h"

namespace baton::cuda {
namespace {

size_t WideExpertBytes(const ExpertWeights& experts) {
  return size_t{3} * experts.up.cols * experts.width() * sizeof(uint16_t);
}

// Of those on the host, so many are widened at a time.
int ExpertsPerPiece(const ExpertWeights& experts) {
  constexpr size_t kPieceBytes = size_t{256} << 20;
  return static_cast<int>(
      std::clamp<size_t>(kPieceBytes / WideExpertBytes(experts), 1, experts.count));
}

absl::Status CheckTiles(const Weight& weight) {
  const std::vector<Segment>& segments = LayoutOf(weight).segments;
  const auto is_reordered = [](const Segment& segment) { return segment.input_columns != nullptr; };
  if (std::ranges::any_of(segments, is_reordered)) {
    return absl::InvalidArgumentError(
        "the CUDA back end cannot run experts that were quantized in activation order; use "
        "--cpu-experts all");
  }
  if (segments.size() > 1) {
    return absl::InvalidArgumentError(
        "the CUDA back end needs one encoding for the gate and up matrices of a layer's experts, "
        "and one for their down matrices; use --cpu-experts all");
  }
  return absl::OkStatus();
}

ExpertGemmArgs ProductOf(const Matrix& out, const Matrix& in, const Weight& weight,
                         const Grouping& grouping) {
  ExpertGemmArgs args = {.out = out.data,
                         .in = in.data,
                         .weight = static_cast<const char*>(weight.data),
                         .grouping = grouping,
                         .in_cols = in.cols,
                         .out_cols = out.cols,
                         .routes_per_input = out.rows / in.rows};
  for (const Segment& segment : LayoutOf(weight).segments) {
    args.weight = segment.tiles;
    args.row_scales = segment.row_scales;
    args.shape = segment.shape;
  }
  return args;
}

// Pins host memory for as long as the result lives.
absl::StatusOr<Buffer> Pin(std::span<const std::byte> memory) {
  auto* data = const_cast<std::byte*>(memory.data());
  const cudaError_t result = cudaHostRegister(data, memory.size(), cudaHostRegisterMapped);
  if (result != cudaSuccess) {
    cudaGetLastError();  // It does not harm the context.
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot pin their memory: ", cudaGetErrorString(result)));
  }
  Buffer pinned(data, cudaHostUnregister);
  void* mapped = nullptr;
  Check(cudaHostGetDevicePointer(&mapped, data, 0), "cudaHostGetDevicePointer");
  if (mapped == data) return pinned;
  return absl::FailedPreconditionError("the GPU does not see host memory at the host's addresses");
}

// A layer's experts on the host.
struct Loan {
  HostWeight up;
  HostWeight down;
  Buffer pinned_up;
  Buffer pinned_down;
};

class CudaMixtureOps final : public MixtureOps {
 public:
  explicit CudaMixtureOps(OpContext context) : context_(std::move(context)) {}

  absl::Status Reserve(const RoutingRule& rule, const ExpertWeights& experts) override {
    ABSL_RETURN_IF_ERROR(CheckRoutingRule(rule));
    const size_t num_tokens = context_.shapes.max_num_tokens;
    ABSL_RETURN_IF_ERROR(Grow(logits_, num_tokens * (rule.num_experts + 1) * sizeof(float)));
    if (experts.count == 0) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(ReserveProducts(rule, experts));
    ABSL_RETURN_IF_ERROR(CheckTiles(experts.up));
    return CheckTiles(experts.down);
  }

  absl::StatusOr<std::shared_ptr<void>> Borrow(const RoutingRule& rule,
                                               const ExpertWeights& experts) override {
    auto loan = std::make_shared<Loan>();
    ABSL_ASSIGN_OR_RETURN(loan->up, DescribeHostWeight(experts.up, /*gated=*/true, experts.count));
    ABSL_ASSIGN_OR_RETURN(loan->down,
                          DescribeHostWeight(experts.down, /*gated=*/false, experts.count));
    ABSL_RETURN_IF_ERROR(ReserveProducts(rule, experts));
    ABSL_RETURN_IF_ERROR(Grow(widened_, ExpertsPerPiece(experts) * WideExpertBytes(experts)));
    context_.stream();  // Selects the device.
    ABSL_ASSIGN_OR_RETURN(loan->pinned_up, Pin(loan->up.memory));
    ABSL_ASSIGN_OR_RETURN(loan->pinned_down, Pin(loan->down.memory));
    loans_[experts.up.data] = loan;
    return loan;
  }

  void Route(const RouteArgs& args) override {
    const Matrix logits = {logits_.data(), DType::kF32, args.in.rows, args.router.rows};
    context_.backend.Linear({.out = logits, .in = args.in, .weight = args.router});
    LaunchChooseExperts(context_.stream(), args, logits);
  }

  void Experts(const ExpertsArgs& args) override {
    const ExpertWeights& experts = args.experts;
    CHECK(experts.count > 0 && args.activation != Activation::kNone);
    const Matrix results = {results_.data(), args.out.dtype, args.in.rows * args.routes.top_k,
                            args.out.cols};
    const auto found = loans_.find(experts.up.data);
    if (const auto loan = found == loans_.end() ? nullptr : found->second.lock()) {
      const int piece = ExpertsPerPiece(experts);
      for (int first = 0; first < experts.count; first += piece) {
        Multiply(args, Widen(*loan, experts, {first, std::min(piece, experts.count - first)}),
                 results);
      }
    } else {
      Multiply(args, experts, results);
    }
    LaunchCombine(context_.stream(), args, results);
  }

 private:
  absl::Status Grow(Workspace& workspace, size_t bytes) {
    return workspace.Grow(bytes, [this](size_t size) { return context_.backend.Allocate(size); });
  }

  absl::Status ReserveProducts(const RoutingRule& rule, const ExpertWeights& experts) {
    if (experts.up.cols % kBandRows != 0 || experts.width() % (kBandRows / 2) != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the CUDA back end needs experts whose inputs are a multiple of ", kBandRows,
                       " and whose width is a multiple of ", kBandRows / 2, ", not ",
                       experts.up.cols, " and ", experts.width()));
    }
    num_experts_ = rule.num_experts;
    const size_t num_routes = static_cast<size_t>(context_.shapes.max_num_tokens) * rule.top_k;
    const size_t element = SizeOf(context_.shapes.dtype);
    ABSL_RETURN_IF_ERROR(Grow(bunches_, num_routes * sizeof(Bunch)));
    ABSL_RETURN_IF_ERROR(Grow(order_, num_routes * sizeof(int32_t)));
    ABSL_RETURN_IF_ERROR(Grow(activated_, num_routes * experts.width() * element));
    return Grow(results_, num_routes * experts.up.cols * element);
  }

  // Fetches some of a loan's experts, counted from its first, as plain weights.
  ExpertWeights Widen(const Loan& loan, const ExpertWeights& experts, Range some) {
    const DType dtype = context_.shapes.dtype;
    auto* next = static_cast<char*>(widened_.data());
    const auto widen = [&](const HostWeight& host, const Weight& whole) {
      const Weight wide = {next, dtype, whole.rows / experts.count * some.count, whole.cols};
      for (const HostPanels& panels : host.matrices) {
        const Matrix out = {next, dtype, wide.rows / static_cast<int>(host.matrices.size()),
                            wide.cols};
        LaunchWidenPanels(context_.stream(), out, panels, some);
        next += out.size_bytes();
      }
      return wide;
    };
    return {widen(loan.up, experts.up), widen(loan.down, experts.down), experts.first + some.first,
            some.count};
  }

  // Fills the rows of `results` whose routes go to `experts`.
  void Multiply(const ExpertsArgs& args, const ExpertWeights& experts, const Matrix& results) {
    const Stream& stream = context_.stream();
    const ExpertPlan plan =
        PlanExperts(args.in.rows, args.routes.top_k, num_experts_, experts.count);
    Grouping grouping = {.experts = args.routes.experts, .held = {experts.first, experts.count}};
    if (plan.is_grouped) {
      grouping.bunches = static_cast<Bunch*>(bunches_.data());
      grouping.order = static_cast<int32_t*>(order_.data());
      LaunchGroupRoutes(stream, grouping, plan);
    }
    const DType dtype = results.dtype;
    const Matrix activated = {activated_.data(), dtype, results.rows, experts.width()};
    ExpertGemmArgs up = ProductOf(activated, args.in, experts.up, grouping);
    up.activation = args.activation;
    LaunchExpertGemm(stream, dtype, up, plan);
    LaunchExpertGemm(stream, dtype, ProductOf(results, activated, experts.down, grouping), plan);
  }

  const OpContext context_;
  int num_experts_ = 1;
  absl::flat_hash_map<const void*, std::weak_ptr<const Loan>> loans_;  // By their first weight.
  Workspace logits_;
  Workspace bunches_;
  Workspace order_;
  Workspace activated_;
  Workspace results_;
  Workspace widened_;
};

}  // namespace

std::shared_ptr<MixtureOps> CreateMixtureOps(const OpContext& context) {
  return std::make_shared<CudaMixtureOps>(context);
}

}  // namespace baton::cuda
