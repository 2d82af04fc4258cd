// MixtureOps on CUDA: the workspace, and the order of the kernels. The host never sees a route.
#include <algorithm>
#include <memory>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/moe/launchers.h"
#include "kernels/cuda/op_context.h"
#include "kernels/cuda/quantized/layout.h"
#include "kernels/workspace.h"

namespace baton::cuda {
namespace {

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

class CudaMixtureOps final : public MixtureOps {
 public:
  explicit CudaMixtureOps(OpContext context) : context_(std::move(context)) {}

  absl::Status Reserve(const RoutingRule& rule, const ExpertWeights& experts) override {
    ABSL_RETURN_IF_ERROR(CheckRoutingRule(rule));
    const size_t num_tokens = context_.shapes.max_num_tokens;
    ABSL_RETURN_IF_ERROR(Grow(logits_, num_tokens * (rule.num_experts + 1) * sizeof(float)));
    if (experts.count == 0) return absl::OkStatus();

    if (experts.up.cols % kBandRows != 0 || experts.width() % (kBandRows / 2) != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the CUDA back end needs experts whose inputs are a multiple of ", kBandRows,
                       " and whose width is a multiple of ", kBandRows / 2, ", not ",
                       experts.up.cols, " and ", experts.width()));
    }
    ABSL_RETURN_IF_ERROR(CheckTiles(experts.up));
    ABSL_RETURN_IF_ERROR(CheckTiles(experts.down));
    num_experts_ = rule.num_experts;
    const size_t num_routes = num_tokens * rule.top_k;
    const size_t element = SizeOf(context_.shapes.dtype);
    ABSL_RETURN_IF_ERROR(Grow(bunches_, num_routes * sizeof(Bunch)));
    ABSL_RETURN_IF_ERROR(Grow(order_, num_routes * sizeof(int32_t)));
    ABSL_RETURN_IF_ERROR(Grow(activated_, num_routes * experts.width() * element));
    return Grow(results_, num_routes * experts.up.cols * element);
  }

  void Route(const RouteArgs& args) override {
    const Matrix logits = {logits_.data(), DType::kF32, args.in.rows, args.router.rows};
    context_.backend.Linear({.out = logits, .in = args.in, .weight = args.router});
    LaunchChooseExperts(context_.stream(), args, logits);
  }

  void Experts(const ExpertsArgs& args) override {
    const ExpertWeights& experts = args.experts;
    CHECK(experts.count > 0 && args.activation != Activation::kNone);
    const Stream& stream = context_.stream();
    const ExpertPlan plan =
        PlanExperts(args.in.rows, args.routes.top_k, num_experts_, experts.count);
    Grouping grouping = {.experts = args.routes.experts, .held = {experts.first, experts.count}};
    if (plan.is_grouped) {
      grouping.bunches = static_cast<Bunch*>(bunches_.data());
      grouping.order = static_cast<int32_t*>(order_.data());
      LaunchGroupRoutes(stream, grouping, plan);
    }
    const DType dtype = args.in.dtype;
    const Matrix activated = {activated_.data(), dtype, plan.num_routes, experts.width()};
    const Matrix results = {results_.data(), dtype, plan.num_routes, args.out.cols};
    ExpertGemmArgs up = ProductOf(activated, args.in, experts.up, grouping);
    up.activation = args.activation;
    LaunchExpertGemm(stream, dtype, up, plan);
    LaunchExpertGemm(stream, dtype, ProductOf(results, activated, experts.down, grouping), plan);
    LaunchCombine(stream, args, results);
  }

 private:
  absl::Status Grow(Workspace& workspace, size_t bytes) {
    return workspace.Grow(bytes, [this](size_t size) { return context_.backend.Allocate(size); });
  }

  const OpContext context_;
  int num_experts_ = 1;
  Workspace logits_;
  Workspace bunches_;
  Workspace order_;
  Workspace activated_;
  Workspace results_;
};

}  // namespace

std::shared_ptr<MixtureOps> CreateMixtureOps(const OpContext& context) {
  return std::make_shared<CudaMixtureOps>(context);
}

}  // namespace baton::cuda
