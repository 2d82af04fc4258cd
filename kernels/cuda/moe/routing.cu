// Choosing each token's experts, grouping the routes by expert, and summing their results.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/select.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/moe/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kChooseWarps = 4;
constexpr int kGroupThreads = 1024;
constexpr int kCombineThreads = 128;

struct ChooseArgs {
  Matrix logits;
  Routes routes;
  RoutingRule rule;
  const float* bias;
  float* shared_weights;
};

__device__ float ExactSigmoid(float x) { return 1 / (1 + expf(-x)); }

// In the three functions below a warp serves one token, and lane l owns experts l, l + 32, ...
__device__ void Score(const RoutingRule& rule, const float* logits, float* scores) {
  float largest = -INFINITY;
  for (int e = LaneIndex(); e < rule.num_experts; e += kWarpSize) {
    scores[e] = logits[e];
    largest = fmaxf(largest, scores[e]);
  }
  largest = WarpReduce(largest, Max{});
  const bool is_softmax = rule.score == ExpertScore::kSoftmax;
  float total = 0;
  for (int e = LaneIndex(); e < rule.num_experts; e += kWarpSize) {
    scores[e] = is_softmax ? expf(scores[e] - largest) : ExactSigmoid(scores[e]);
    total += scores[e];
  }
  total = WarpReduce(total, Plus{});
  for (int e = LaneIndex(); is_softmax && e < rule.num_experts; e += kWarpSize) scores[e] /= total;
}

__device__ void KeepBestGroups(const RoutingRule& rule, float* preferences) {
  const int size = rule.num_experts / rule.num_groups;
  float best = -INFINITY;
  float second = -INFINITY;
  __syncwarp();
  for (int i = 0; LaneIndex() < rule.num_groups && i < size; ++i) {
    const float preference = preferences[LaneIndex() * size + i];
    second = fmaxf(second, fminf(best, preference));
    best = fmaxf(best, preference);
  }
  const float rating = rule.group_top_k == 1 ? best : best + second;
  int rank = 0;
  for (int group = 0; group < rule.num_groups; ++group) {
    const float other = __shfl_sync(kAllLanes, rating, group);
    rank += other > rating || (other == rating && group < LaneIndex());
  }
  const uint32_t kept = __ballot_sync(kAllLanes, rank < rule.num_kept_groups);
  __syncwarp();
  for (int e = LaneIndex(); e < rule.num_experts; e += kWarpSize) {
    if ((kept >> e / size & 1) == 0) preferences[e] = -INFINITY;
  }
}

// Lane k returns the k-th best expert. No preference is NaN, so each is a valid one.
__device__ int ChooseBest(const RoutingRule& rule, const float* preferences) {
  uint32_t taken = 0;  // A bit for each of the lane's experts.
  int choice = 0;
  for (int k = 0; k < rule.top_k; ++k) {
    uint32_t best = 0;
    int expert = kMaxExperts;
    for (int e = LaneIndex(), i = 0; e < rule.num_experts; e += kWarpSize, ++i) {
      const uint32_t key = OrderedBits(preferences[e]);
      if ((taken >> i & 1) != 0 || key <= best) continue;
      best = key;
      expert = e;
    }
    const bool leads = best == __reduce_max_sync(kAllLanes, best);
    expert = __reduce_min_sync(kAllLanes, leads ? expert : kMaxExperts);
    if (expert % kWarpSize == LaneIndex()) taken |= 1U << expert / kWarpSize;
    if (k == LaneIndex()) choice = expert;
  }
  return choice;
}

__global__ void __launch_bounds__(kChooseWarps* kWarpSize) ChooseKernel(const ChooseArgs args) {
  __shared__ float shared[kChooseWarps][2][kMaxExperts];
  LetNextKernelStart();
  WaitForEarlierKernels();
  const int token = blockIdx.x * kChooseWarps + WarpIndex();
  if (token >= args.logits.rows) return;
  const RoutingRule& rule = args.rule;
  const float* logits = Row<float>(args.logits, token);
  auto& [scores, preferences] = shared[WarpIndex()];

  Score(rule, logits, scores);
  for (int e = LaneIndex(); e < rule.num_experts; e += kWarpSize) {
    preferences[e] = Logits::Clean(scores[e] + (args.bias == nullptr ? 0 : args.bias[e]));
  }
  if (rule.num_kept_groups < rule.num_groups) KeepBestGroups(rule, preferences);
  const int expert = ChooseBest(rule, preferences);
  __syncwarp();

  const bool has_route = LaneIndex() < rule.top_k;
  const float score = has_route ? scores[expert] : 0;
  const float total = WarpReduce(score, Plus{});
  if (!has_route) return;
  const int route = token * rule.top_k + LaneIndex();
  args.routes.experts[route] = expert;
  args.routes.weights[route] =
      (rule.normalize ? score / (total + kRouteWeightEpsilon) : score) * rule.scale;
  if (LaneIndex() == 0 && args.shared_weights != nullptr) {
    args.shared_weights[token] = ExactSigmoid(logits[rule.num_experts]);
  }
}

// A counting sort by one block, in which thread e looks after expert e.
__global__ void __launch_bounds__(kGroupThreads)
    GroupKernel(const Grouping grouping, const ExpertPlan plan) {
  static_assert(kMaxExperts <= kGroupThreads);
  __shared__ int cursors[kGroupThreads];
  __shared__ int num_bunches;
  LetNextKernelStart();
  const int own = threadIdx.x;
  cursors[own] = 0;
  __syncthreads();
  WaitForEarlierKernels();
  const auto for_held_routes = [&](auto body) {
#pragma unroll 4
    for (int route = own; route < plan.num_routes; route += kGroupThreads) {
      const int expert = grouping.experts[route] - grouping.held.first;
      if (expert >= 0 && expert < grouping.held.count) body(route, cursors[expert]);
    }
  };
  for_held_routes([](int /*route*/, int& count) { atomicAdd(&count, 1); });
  __syncthreads();

  const int count = cursors[own];
  const int own_bunches = CeilDiv(count, plan.bunch_routes);
  const int first = BlockPrefixSum(count) - count;
  const int end_bunch = BlockPrefixSum(own_bunches);
  cursors[own] = first;
  if (own == kGroupThreads - 1) num_bunches = end_bunch;
  for (int i = 0; i < own_bunches; ++i) {
    const int done = i * plan.bunch_routes;
    grouping.bunches[end_bunch - own_bunches + i] = {
        first + done, static_cast<int16_t>(own),
        static_cast<int16_t>(min(plan.bunch_routes, count - done))};
  }
  __syncthreads();
  for (int i = num_bunches + own; i < plan.max_bunches; i += kGroupThreads) {
    grouping.bunches[i] = {};
  }
  for_held_routes([&](int route, int& cursor) { grouping.order[atomicAdd(&cursor, 1)] = route; });
}

struct CombineArgs {
  Matrix out;
  Matrix results;
  Routes routes;
  Range held;
  bool add_to_out;
  const float* shared_weights;
};

// Grid: (tokens, runs of columns).
template <typename T>
__global__ void __launch_bounds__(kCombineThreads) CombineKernel(const CombineArgs args) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  const int token = blockIdx.x;
  const int col = (blockIdx.y * kCombineThreads + threadIdx.x) * kVectorSize;
  if (col >= args.out.cols) return;
  T* out = Row<T>(args.out, token) + col;
  Floats sum = {};
  if (args.add_to_out) {
    sum = LoadVector(out) * (args.shared_weights == nullptr ? 1 : args.shared_weights[token]);
  }
#pragma unroll 8
  for (int k = 0; k < args.routes.top_k; ++k) {
    // Stale rows are loaded too, so that no load waits for another.
    const int route = token * args.routes.top_k + k;
    const Floats added =
        sum + LoadVector(Row<T>(args.results, route) + col) * args.routes.weights[route];
    const int expert = args.routes.experts[route];
    if (expert >= args.held.first && expert < args.held.end()) sum = added;
  }
  StoreVector(out, sum);
}

}  // namespace

void LaunchChooseExperts(const Stream& stream, const RouteArgs& args, const Matrix& logits) {
  Launch(stream, ChooseKernel, {dim3(CeilDiv(logits.rows, kChooseWarps)), kChooseWarps * kWarpSize},
         ChooseArgs{logits, args.routes, args.rule, args.bias, args.shared_weights});
}

void LaunchGroupRoutes(const Stream& stream, const Grouping& grouping, const ExpertPlan& plan) {
  Launch(stream, GroupKernel, {dim3(1), kGroupThreads}, grouping, plan);
}

void LaunchCombine(const Stream& stream, const ExpertsArgs& args, const Matrix& results) {
  const dim3 grid(args.out.rows, CeilDiv(args.out.cols, kCombineThreads * kVectorSize));
  const CombineArgs combine = {.out = args.out,
                               .results = results,
                               .routes = args.routes,
                               .held = {args.experts.first, args.experts.count},
                               .add_to_out = args.add_to_out,
                               .shared_weights = args.shared_weights};
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    Launch(stream, CombineKernel<T>, {grid, kCombineThreads}, combine);
  });
}

}  // namespace baton::cuda
