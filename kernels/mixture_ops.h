// The ops of a mixture-of-experts layer. They keep to what backend.h and ops.h say of every op, and
// a token's results depend on nothing else in its batch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/ops.h"
#include "kernels/tensor.h"

namespace baton {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxExpertsPerToken = 16;
inline constexpr int kMaxExpertGroups = 32;
// Added to the sum that a token's weights are divided by, in case that is 0.
inline constexpr float kRouteWeightEpsilon = 1e-20F;

enum class ExpertScore : uint8_t { kSoftmax, kSigmoid };

// How a token's logits choose its experts. Among equals the lowest index wins.
//  1. They become scores, and a score plus its expert's bias is a preference.
//  2. The experts are `num_groups` equal runs. Each is rated by the sum of its `group_top_k` best
//     preferences, and outside the `num_kept_groups` best runs experts come last.
//  3. The `top_k` best preferences are chosen. Their weights are their scores, divided by the sum
//  of
//     those if `normalize`, times `scale`.
struct RoutingRule {
  int num_experts = 0;
  int top_k = 0;
  ExpertScore score = ExpertScore::kSoftmax;
  int num_groups = 1;
  int num_kept_groups = 1;
  int group_top_k = 1;  // 1 or 2.
  bool normalize = false;
  float scale = 1;
};

inline absl::Status CheckRoutingRule(const RoutingRule& rule) {
  if (rule.num_experts > kMaxExperts || rule.top_k < 1 ||
      rule.top_k > std::min(rule.num_experts, kMaxExpertsPerToken)) {
    return absl::InvalidArgumentError(absl::StrCat("a token cannot choose ", rule.top_k, " of ",
                                                   rule.num_experts, " experts; the limits are ",
                                                   kMaxExpertsPerToken, " and ", kMaxExperts));
  }
  if (rule.num_kept_groups < 1 || rule.num_kept_groups > rule.num_groups ||
      rule.num_groups > kMaxExpertGroups || rule.num_experts % rule.num_groups != 0 ||
      rule.num_experts / rule.num_groups < rule.group_top_k) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a token cannot keep ", rule.num_kept_groups, " of ", rule.num_groups, " equal groups of ",
        rule.num_experts, " experts; the limit is ", kMaxExpertGroups, " groups"));
  }
  return absl::OkStatus();
}

// Each token's choices, best first. Both are [tokens, top_k].
struct Routes {
  int32_t* experts = nullptr;
  float* weights = nullptr;
  int top_k = 0;
};

struct RouteArgs {
  Routes routes;
  Matrix in;
  // Plain; [num_experts, in.cols], and one more row if there are `shared_weights`.
  Weight router;
  RoutingRule rule;
  const float* bias = nullptr;      // Optional; [num_experts]
  float* shared_weights = nullptr;  // Optional; [tokens]: the sigmoid of that last row's logit.
};

// A run of a layer's experts, each a gated feed-forward. Both weights are loaded with
// WeightSource::num_experts set.
struct ExpertWeights {
  Weight up;    // Gated: every expert's gate, and then every expert's rows that it gates.
  Weight down;  // Every expert's, in order.
  int first = 0;
  int count = 0;

  constexpr int width() const { return down.cols; }
};

// out[t] = the sum of weight * expert(in[t]) over the token's routes to these experts. Its routes
// to others are passed over.
struct ExpertsArgs {
  Matrix out;
  Matrix in;
  Routes routes;
  ExpertWeights experts;
  Activation activation = Activation::kNone;
  // Adds what `out` held, which is the shared experts' result, times its weight if there are any.
  bool add_to_out = false;
  const float* shared_weights = nullptr;
};

class MixtureOps {
 public:
  virtual ~MixtureOps() = default;

  // Refuses what the kernels cannot run, and grows their workspace, which invalidates captured
  // graphs. Called for each layer's experts before their first op; with none, it serves Route.
  virtual absl::Status Reserve(const RoutingRule& rule, const ExpertWeights& experts) = 0;

  // Lets this back end's Experts op take experts that the CPU back end has loaded, for as long as
  // the result lives. That op fetches all their weights from the host, so it pays only for many
  // tokens. Otherwise as Reserve.
  virtual absl::StatusOr<std::shared_ptr<void>> Borrow(const RoutingRule& /*rule*/,
                                                       const ExpertWeights& /*experts*/) {
    return absl::UnimplementedError("this back end cannot read the host's experts");
  }

  virtual void Route(const RouteArgs& args) = 0;
  virtual void Experts(const ExpertsArgs& args) = 0;
};

}  // namespace baton
