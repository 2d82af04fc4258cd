#include "worker/model/feed_forward.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"

namespace baton {
namespace {

// Fetching an expert over PCIe takes about as long as a CPU needs for this many of its tokens.
constexpr int kTokensPerFetch = 24;

}  // namespace

FeedForward::FeedForward(const ModelSpec& spec, Backend& backend, Projector& projector,
                         Backend* host)
    : spec_(spec), backend_(backend), projector_(projector), loans_(spec.num_layers()) {
  if (host != nullptr) host_experts_.emplace(spec, backend, *host);
}

absl::Status FeedForward::Allocate(const DecoderLimits& limits, Arena& arena) {
  const int max_num_tokens = limits.max_num_tokens;
  const int width = std::max(spec_.intermediate_size, spec_.mixture.shared_width);
  ABSL_ASSIGN_OR_RETURN(up_, arena.Activations(max_num_tokens, (1 + spec_.gated()) * width));
  ABSL_ASSIGN_OR_RETURN(activated_, arena.Activations(max_num_tokens, width));
  if (!spec_.has_experts()) return absl::OkStatus();
  if (backend_.mixture_ops() == nullptr) {
    return absl::UnimplementedError("this back end cannot run a mixture of experts");
  }
  ABSL_ASSIGN_OR_RETURN(
      routes_, arena.Array<std::byte>(PackedRoutesBytes(max_num_tokens, spec_.mixture.rule.top_k)));
  if (!spec_.names.mixture.shared_gate.empty()) {
    ABSL_ASSIGN_OR_RETURN(shared_weights_, arena.Array<float>(max_num_tokens));
  }
  if (!host_experts_) return absl::OkStatus();
  // The two devices round differently, so a token's result would depend on its batch.
  const int threshold = kTokensPerFetch * spec_.mixture.rule.num_experts / spec_.mixture.rule.top_k;
  if (!limits.batch_invariant && threshold <= max_num_tokens) min_borrowing_tokens_ = threshold;
  ABSL_ASSIGN_OR_RETURN(host_result_, arena.Activations(max_num_tokens, spec_.hidden_size));
  return host_experts_->Allocate(max_num_tokens);
}

absl::Status FeedForward::Reserve(int layer, const FeedForwardWeights& weights) {
  if (!spec_.layers[layer].has_experts) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(backend_.mixture_ops()->Reserve(spec_.mixture.rule, weights.experts));
  if (!host_experts_) return absl::OkStatus();
  if (min_borrowing_tokens_ > 0) {
    auto loan = backend_.mixture_ops()->Borrow(spec_.mixture.rule, weights.host_experts);
    LOG_IF_FIRST_N(WARNING, !loan.ok(), 1)
        << "Long prompts will wait for the CPU's experts: " << loan.status().message();
    if (loan.ok()) loans_[layer] = *std::move(loan);
  }
  return host_experts_->Reserve(weights.host_experts);
}

Weight FeedForward::Reader(int layer, const FeedForwardWeights& weights) const {
  return spec_.layers[layer].has_experts ? Weight() : projector_.ReaderOf(weights.up);
}

void FeedForward::Run(int layer, const FeedForwardWeights& weights, const Matrix& in,
                      const Matrix& out) {
  if (spec_.layers[layer].has_experts) return RunMixture(layer, weights, in, out);
  RunDense(layer, weights, in, out);
}

void FeedForward::RunDense(int layer, const FeedForwardWeights& weights, const Matrix& in,
                           const Matrix& out) {
  const bool is_shared = spec_.layers[layer].has_experts;
  const int width = is_shared ? spec_.mixture.shared_width : spec_.intermediate_size;
  const Matrix activated = {activated_.data, in.dtype, in.rows, width};
  // Also in a step without adapters, so that a token's result does not depend on its batch.
  if (projector_.has_adapters() && !is_shared) {
    const Matrix up = {up_.data, in.dtype, in.rows, spec_.up_size()};
    projector_.Project(layer, Projection::kUp, LinearOf(up, in, weights.up));
    backend_.Activate({.out = activated, .in = up, .activation = spec_.activation});
  } else {
    LinearArgs up = LinearOf(activated, in, weights.up);
    up.in_is_prepared = !is_shared;
    up.activation = spec_.activation;
    up.gated = spec_.gated();
    up.scratch = up_.data;
    up.reader = projector_.ReaderOf(weights.down);
    projector_.Project(layer, is_shared ? Projection::kSharedUp : Projection::kUp, up);
  }
  projector_.Project(layer, is_shared ? Projection::kSharedDown : Projection::kDown,
                     PreparedLinear(out, activated, weights.down));
}

void FeedForward::RunMixture(int layer, const FeedForwardWeights& weights, const Matrix& in,
                             const Matrix& out) {
  MixtureOps& ops = *backend_.mixture_ops();
  const Routes routes = PackedRoutes(routes_, in.rows, spec_.mixture.rule.top_k);
  ops.Route({.routes = routes,
             .in = in,
             .router = weights.router,
             .rule = spec_.mixture.rule,
             .bias = weights.router_bias,
             .shared_weights = shared_weights_});
  projector_.Show({Projection::kExpertUp, in, routes});

  const bool has_shared = spec_.mixture.shared_width > 0;
  ExpertsArgs experts = {.out = out,
                         .in = in,
                         .routes = routes,
                         .experts = weights.experts,
                         .activation = spec_.activation,
                         .add_to_out = has_shared,
                         .shared_weights = shared_weights_};
  if (host_experts_ && (loans_[layer] == nullptr || in.rows < min_borrowing_tokens_)) {
    return RunBesideHost(layer, weights, experts);
  }
  if (has_shared) RunDense(layer, weights, in, out);
  for (const ExpertWeights& run : {weights.experts, weights.host_experts}) {
    if (run.count == 0) continue;
    experts.experts = run;
    ops.Experts(experts);
    experts.add_to_out = true;
    experts.shared_weights = nullptr;
  }
}

void FeedForward::RunBesideHost(int layer, const FeedForwardWeights& weights, ExpertsArgs experts) {
  CHECK(host_experts_.has_value());
  const Matrix& in = experts.in;
  const Matrix& out = experts.out;
  const bool has_shared = experts.add_to_out;
  const bool has_own = experts.experts.count > 0;
  // Only an Experts op can apply the shared expert's gate, so without any of its own the device
  // leaves that to the CPU's.
  if (!has_own && (!has_shared || shared_weights_ != nullptr)) {
    if (has_shared) RunDense(layer, weights, in, out);
    experts.experts = weights.host_experts;
    host_experts_->Start(experts);
    return host_experts_->Finish(out);
  }

  host_experts_->Start({.in = in, .routes = experts.routes, .experts = weights.host_experts});
  if (has_shared) RunDense(layer, weights, in, out);
  if (has_own) backend_.mixture_ops()->Experts(experts);
  const Matrix host_result = host_result_.Top(in.rows);
  host_experts_->Finish(host_result);
  // Only the sum is wanted.
  backend_.AddNorm({.out = in,
                    .residual = out,
                    .delta = host_result,
                    .gain = weights.norm.gain,
                    .epsilon = spec_.norm_epsilon});
}

}  // namespace baton
