#include "router/dispatch/placement.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

constexpr std::array<std::pair<std::string_view, RoutingPolicy>, 3> kPolicies = {{
    {"round-robin", RoutingPolicy::kRoundRobin},
    {"least-load", RoutingPolicy::kLeastLoad},
    {"cache-aware", RoutingPolicy::kCacheAware},
}};

// The cache-aware cost of a worker is in prompts: computing all of this one costs 1. So the rule is
// the same for any model, device and prompt length. tests/bench/placement_bench.cc measures it.
//
// Waiting for a queued token costs less than computing one again: that work is done either way,
// while a repeat also delays later requests and takes a second place in the caches.
constexpr double kQueuedTokenCost = 0.125;
// So even a prompt that is cached whole goes elsewhere once its worker has 8 sequences more.
constexpr double kSequenceCost = 0.125;
// Copying an adapter stalls the worker, and each further one in a batch slows its steps.
constexpr double kSlotFillCost = 0.5;
// KV use is free up to this share. From there the cost rises, to reach 1 when the cache is full and
// the request would have to wait or preempt.
constexpr double kFreeKvShare = 0.75;
// Workers this close to the cheapest take turns. Otherwise the few tokens that all prompts begin
// with would draw all of a light load to one cache, and leave the others empty.
constexpr double kNegligibleCost = 0.05;

// The cost of a worker that cannot be chosen.
constexpr double kNever = std::numeric_limits<double>::infinity();

double NumSequences(const WorkerView& worker) {
  return static_cast<double>(std::max(0, worker.num_own)) + std::max(0, worker.num_foreign);
}

double Load(const WorkerView& worker) { return NumSequences(worker) / std::max(1, worker.window); }

// The share of its KV cache that would be in use with `num_tokens` more.
double KvShare(const WorkerView& worker, int num_tokens) {
  if (worker.kv_tokens <= 0) return 1;
  const int64_t used = std::clamp<int64_t>(worker.used_kv_tokens, 0, worker.kv_tokens);
  return (static_cast<double>(used) + num_tokens) / static_cast<double>(worker.kv_tokens);
}

bool IsOpen(const WorkerView& worker) { return worker.eligible && !worker.draining; }

// Only the router's own sequences fill a window, so a busy peer cannot starve it.
bool HasRoom(const WorkerView& worker) { return worker.num_own < worker.window; }

// `num_sequences` is scaled to the largest worker, since a sequence weighs more on a smaller one.
double CacheAwareCost(const WorkerView& worker, int num_tokens, double num_sequences) {
  const int missing = num_tokens - std::clamp(worker.cached.expected_tokens, 0, num_tokens);
  const auto queued = static_cast<double>(std::max<int64_t>(0, worker.prefill_tokens));
  const double prefill = (missing + (kQueuedTokenCost * queued)) / num_tokens;
  const double kv = std::max(0.0, KvShare(worker, missing) - kFreeKvShare) / (1 - kFreeKvShare);
  return prefill + (kSequenceCost * num_sequences) + kv +
         (worker.must_fill_slot ? kSlotFillCost : 0);
}

// What each worker costs under `policy`, among either the decode workers or the others.
std::vector<double> Costs(RoutingPolicy policy, std::span<const WorkerView> workers, int num_tokens,
                          bool decode) {
  const auto is_candidate = [decode](const WorkerView& worker) {
    return IsOpen(worker) && (worker.role == v1::ROLE_DECODE) == decode;
  };
  // If other routers keep a worker busier than one whose window is full, a request is better off
  // waiting for the latter.
  double max_load = kNever;
  int max_window = 1;
  for (const WorkerView& worker : workers) {
    if (!is_candidate(worker) || worker.window <= 0) continue;
    max_window = std::max(max_window, worker.window);
    if (!HasRoom(worker)) max_load = std::min(max_load, Load(worker));
  }

  std::vector<double> costs(workers.size(), kNever);
  for (size_t i = 0; i < workers.size(); ++i) {
    const WorkerView& worker = workers[i];
    if (!is_candidate(worker) || !HasRoom(worker)) continue;
    const double load = Load(worker);
    if (policy == RoutingPolicy::kRoundRobin) {
      costs[i] = 0;
    } else if (load <= max_load) {
      costs[i] = policy == RoutingPolicy::kLeastLoad
                     ? load
                     : CacheAwareCost(worker, num_tokens, load * max_window);
    }
  }
  return costs;
}

// Whether moving `num_tokens` to the worker takes less time than computing them there.
bool FetchIsFaster(const v1::Hello& hello, int num_tokens, const FetchCosts& costs) {
  const bool measured = costs.transfer_bytes_per_second > 0 && costs.prefill_tokens_per_second > 0;
  if (!measured) return true;
  const double bytes = static_cast<double>(hello.block_bytes()) * num_tokens / hello.block_size();
  return costs.setup_seconds + (bytes / costs.transfer_bytes_per_second) <
         num_tokens / costs.prefill_tokens_per_second;
}

}  // namespace

absl::StatusOr<RoutingPolicy> ParseRoutingPolicy(std::string_view name) {
  for (const auto& [known, policy] : kPolicies) {
    if (known == name) return policy;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("routing policy \"", absl::CHexEscape(name),
                   "\" is not one of round-robin, least-load and cache-aware"));
}

std::string_view RoutingPolicyName(RoutingPolicy policy) {
  const auto* found = std::ranges::find(kPolicies, policy, [](auto entry) { return entry.second; });
  CHECK(found != kPolicies.end());
  return found->first;
}

std::optional<size_t> Placer::Place(std::span<const WorkerView> workers, int num_tokens) {
  if (workers.empty()) return std::nullopt;
  for (const bool decode : {false, true}) {
    const std::vector<double> costs = Costs(policy_, workers, std::max(1, num_tokens), decode);
    const double least = std::ranges::min(costs);
    if (least == kNever) continue;
    const double limit = least + (policy_ == RoutingPolicy::kCacheAware ? kNegligibleCost : 0);
    const auto is_good = [limit](double cost) { return cost <= limit; };
    size_t chosen = next_ % costs.size();
    while (!is_good(costs[chosen])) chosen = (chosen + 1) % costs.size();
    // A worker that was the only good choice has not used up anyone's turn.
    if (std::ranges::count_if(costs, is_good) > 1) next_ = chosen + 1;
    return chosen;
  }
  return std::nullopt;
}

std::optional<size_t> ChooseDestination(std::span<const WorkerView> workers, int num_tokens) {
  std::optional<size_t> best;
  std::pair<int, double> best_rank;
  for (size_t i = 0; i < workers.size(); ++i) {
    const WorkerView& worker = workers[i];
    // Cached blocks need room as well, once the sequence holds them.
    const double kv_share = KvShare(worker, num_tokens);
    if (!IsOpen(worker) || !HasRoom(worker) || kv_share >= 1) continue;
    const std::pair<int, double> rank(worker.role == v1::ROLE_PREFILL ? 1 : 0,
                                      Load(worker) + kv_share);
    if (!best.has_value() || rank < best_rank) {
      best = i;
      best_rank = rank;
    }
  }
  return best;
}

bool CanTransfer(const v1::Hello& a, const v1::Hello& b) {
  return !a.transfer_address().empty() && !b.transfer_address().empty() && a.block_size() > 0 &&
         a.block_size() == b.block_size() && a.kv_identity().model() == b.kv_identity().model() &&
         a.kv_identity().dtype() == b.kv_identity().dtype() &&
         a.kv_identity().layout() == b.kv_identity().layout();
}

std::optional<PrefixFetch> ChooseFetch(std::span<const WorkerView> workers, size_t destination,
                                       const FetchCosts& costs) {
  const v1::Hello& hello = *workers[destination].hello;
  const int own_tokens = std::max(0, workers[destination].cached.expected_tokens);
  // The longest prefix, and among equals the least loaded peer, so that copies spread the work.
  const auto rank = [](const WorkerView& peer) {
    return std::pair(peer.cached.stored_tokens, -Load(peer));
  };
  std::optional<size_t> source;
  for (size_t i = 0; i < workers.size(); ++i) {
    const WorkerView& peer = workers[i];
    const int64_t gain = int64_t{peer.cached.stored_tokens} - own_tokens;
    if (i == destination || gain < std::max(1, costs.min_tokens)) continue;
    if (source.has_value() && rank(peer) <= rank(workers[*source])) continue;
    if (CanTransfer(hello, *peer.hello)) source = i;
  }
  if (!source.has_value()) return std::nullopt;
  const int num_tokens = workers[*source].cached.stored_tokens;
  if (!FetchIsFaster(hello, num_tokens - own_tokens, costs)) return std::nullopt;
  return PrefixFetch{.source = *source, .num_tokens = num_tokens};
}

}  // namespace baton
