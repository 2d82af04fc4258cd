#include "kernels/cpu/routing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

#include "kernels/cpu/rowwise.h"

namespace baton::cpu {
namespace {

float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// So that values are totally ordered.
float WithoutNan(float value) { return std::fmax(value, -INFINITY); }

void Score(ExpertScore kind, std::span<const float> logits, float* scores) {
  if (kind == ExpertScore::kSigmoid) {
    std::ranges::transform(logits, scores, Sigmoid);
    return;
  }
  const float largest = std::ranges::max(logits);
  std::ranges::transform(logits, scores, [largest](float x) { return std::exp(x - largest); });
  const float total = std::accumulate(scores, scores + logits.size(), 0.0F);
  for (float& score : std::span(scores, logits.size())) score /= total;
}

// Fills order[0, values.size()) with indices, of which the first `count` are the best in order.
void RankBest(std::span<const float> values, int count, int* order) {
  std::iota(order, order + values.size(), 0);
  std::partial_sort(order, order + count, order + values.size(), [values](int a, int b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  });
}

void KeepBestGroups(const RoutingRule& rule, std::span<float> preferences) {
  const int size = rule.num_experts / rule.num_groups;
  float ratings[kMaxExpertGroups];
  for (int group = 0; group < rule.num_groups; ++group) {
    float best[2] = {};
    std::ranges::partial_sort_copy(preferences.subspan(group * size, size),
                                   std::span(best, rule.group_top_k), std::greater());
    ratings[group] = WithoutNan(best[0] + best[1]);
  }
  int order[kMaxExpertGroups];
  RankBest(std::span(ratings, rule.num_groups), rule.num_kept_groups, order);
  for (int i = rule.num_kept_groups; i < rule.num_groups; ++i) {
    std::ranges::fill(preferences.subspan(order[i] * size, size), -INFINITY);
  }
}

void ChooseForToken(const RouteArgs& args, const float* logits, int token) {
  const RoutingRule& rule = args.rule;
  float scores[kMaxExperts];
  Score(rule.score, std::span(logits, rule.num_experts), scores);
  float storage[kMaxExperts];
  const std::span<float> preferences(storage, rule.num_experts);
  for (int e = 0; e < rule.num_experts; ++e) {
    preferences[e] = WithoutNan(scores[e] + (args.bias == nullptr ? 0 : args.bias[e]));
  }
  if (rule.num_kept_groups < rule.num_groups) KeepBestGroups(rule, preferences);
  int order[kMaxExperts];
  RankBest(preferences, rule.top_k, order);

  float total = kRouteWeightEpsilon;
  for (int k = 0; k < rule.top_k; ++k) total += scores[order[k]];
  for (int k = 0; k < rule.top_k; ++k) {
    const int route = token * rule.top_k + k;
    args.routes.experts[route] = order[k];
    args.routes.weights[route] = scores[order[k]] / (rule.normalize ? total : 1) * rule.scale;
  }
  if (args.shared_weights != nullptr)
    args.shared_weights[token] = Sigmoid(logits[rule.num_experts]);
}

}  // namespace

void ChooseExperts(const RouteArgs& args, const Matrix& logits, ThreadPool& pool) {
  pool.ParallelFor(logits.rows, [&](int token, int /*thread*/) {
    ChooseForToken(args, RowOf(logits, token), token);
  });
}

}  // namespace baton::cpu
