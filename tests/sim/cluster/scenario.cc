#include "tests/sim/cluster/scenario.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/kv_layout.h"
#include "kernels/sampling_noise.h"
#include "worker/transfer/handoff.h"

namespace baton::sim {
namespace {

constexpr int32_t kStopToken = 0;

v1::KvIdentity DrawIdentity(Random& random, bool odd) {
  const int odd_field = odd ? random.Between(0, 2) : -1;
  v1::KvIdentity identity;
  identity.set_model(odd_field == 0 ? "other weights" : "weights");
  identity.set_dtype(odd_field == 1 ? "float16" : "bfloat16");
  identity.set_layout(odd_field == 2 ? "other layout" : "layout");
  return identity;
}

std::vector<WorkerSpec> DrawWorkers(Random& random) {
  constexpr std::array kRoles = {v1::ROLE_UNSPECIFIED, v1::ROLE_PREFILL, v1::ROLE_DECODE};
  const int context_blocks = random.Between(3, 18);
  const bool has_roles = random.OneIn(2);
  const bool has_host_tier = random.OneIn(2);
  const bool caches_prefixes = !random.OneIn(6);
  const bool is_uniform = !random.OneIn(4);
  const Duration handoff_timeout = random.Skewed(5ms, 400ms);
  const Duration copy_time = random.OneIn(2) ? 2ms : 40ms;

  std::vector<WorkerSpec> workers(random.Between(1, 5));
  for (WorkerSpec& worker : workers) {
    const bool has_transport = is_uniform || !random.OneIn(4);
    worker = {.scheduler = {.num_blocks = random.Skewed(context_blocks, 4 * context_blocks),
                            .max_num_seqs = random.Between(1, 8),
                            .max_num_batched_tokens = random.Between(8, 128),
                            .enable_prefix_caching = is_uniform ? caches_prefixes : random.OneIn(2),
                            .num_host_blocks = has_host_tier ? random.Skewed(0, 60) : 0},
              .max_model_len = context_blocks * kBlockSize,
              .role = has_roles ? random.Pick(kRoles) : v1::ROLE_UNSPECIFIED,
              .identity = DrawIdentity(random, !is_uniform && random.OneIn(3)),
              .staging_blocks = has_transport ? random.Skewed(kMinStagingBlocks, 20) : 0,
              .handoff_timeout = handoff_timeout,
              .step_time = random.Skewed(500us, 20ms),
              .copy_time = copy_time};
    if (!random.OneIn(3)) continue;
    worker.scheduler.speculation = {.max_draft_tokens = random.Skewed(1, 20),
                                    .max_num_rows = random.Between(2, 40),
                                    .tokens_per_weight_read = 64};
  }
  return workers;
}

DispatchOptions DrawDispatchOptions(Random& random) {
  constexpr std::array kPolicies = {RoutingPolicy::kRoundRobin, RoutingPolicy::kLeastLoad,
                                    RoutingPolicy::kCacheAware, RoutingPolicy::kCacheAware};
  using std::chrono::milliseconds;
  return {.routing = random.Pick(kPolicies),
          .max_queued_requests = random.OneIn(8) ? random.Between(0, 4) : 100,
          .failover = !random.OneIn(10),
          .worker_timeout = milliseconds(random.Between(200, 1000)),
          .no_worker_timeout = milliseconds(random.Between(100, 4000)),
          .handoff_timeout = milliseconds(random.Between(20, 800)),
          .max_handoffs_per_worker = random.Between(1, 6),
          .min_prefix_fetch_tokens = kBlockSize * random.Skewed(0, 4)};
}

class Workload {
 public:
  Workload(Random& random, int max_model_len) : random_(random), max_model_len_(max_model_len) {}

  RequestSpec Draw(bool poison) {
    std::vector<int32_t> prompt = DrawPrompt();
    if (poison) prompt.back() = kPoisonToken;
    const int num_prompt_tokens = static_cast<int>(prompt.size());

    RequestSpec request = {.caller = absl::StrCat("caller ", random_.Skewed(0, 2))};
    v1::Submit& submit = request.submit;
    submit.mutable_token_ids()->Add(prompt.begin(), prompt.end());
    submit.set_num_prompt_tokens(num_prompt_tokens);
    submit.set_max_tokens(
        random_.OneIn(6) ? 1 : random_.Between(1, max_model_len_ - num_prompt_tokens));
    if (random_.OneIn(3)) submit.add_stop_token_ids(kStopToken);
    if (random_.OneIn(8)) submit.set_cache_salt("salt");
    if (random_.OneIn(4)) submit.set_priority(random_.Between(-1, 1));
    submit.mutable_sampler()->set_seed(num_requests_++);
    submit.mutable_sampler()->set_repetition_penalty(1);

    const int num_choices = random_.OneIn(4) ? random_.Between(2, 4) : 1;
    for (int choice = 0; choice < num_choices; ++choice) {
      const std::vector<int32_t> tokens = ReferenceTokens(
          {.tokens = prompt,
           .max_length = num_prompt_tokens + submit.max_tokens(),
           .stop_tokens = {submit.stop_token_ids().begin(), submit.stop_token_ids().end()},
           .sampling = {.seed = ChoiceSeed(submit.sampler().seed(), choice)}});
      const bool stops = !submit.stop_token_ids().empty() && tokens.back() == kStopToken;
      request.choices.push_back(
          {.output = {tokens.begin() + num_prompt_tokens, tokens.end()},
           .finish_reason = stops ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH});
      if (random_.OneIn(10)) request.choices.back().stop_after = random_.Skewed(1, 30);
      if (!poison) history_.push_back(tokens);
    }
    return request;
  }

 private:
  // Most begin like an earlier sequence, its output included, as the turns of a chat do.
  std::vector<int32_t> DrawPrompt() {
    std::vector<int32_t> prompt;
    if (!history_.empty() && !random_.OneIn(4)) prompt = random_.Pick(history_);
    const int length = random_.Between(1, max_model_len_ - 1);
    // The edges of blocks are where the mistakes are.
    const int whole_blocks = std::max(1, length - length % kBlockSize);
    const size_t size = random_.OneIn(5) ? whole_blocks : length;
    while (prompt.size() < size) prompt.push_back(random_.Between(0, kFakeVocabSize - 1));
    prompt.resize(size);
    return prompt;
  }

  Random& random_;
  const int max_model_len_;
  uint64_t num_requests_ = 0;
  std::vector<std::vector<int32_t>> history_;
};

void DrawRequests(Random& random, Scenario& scenario) {
  Workload workload(random, scenario.workers[0].max_model_len);
  const int num_requests = random.Between(4, 40);
  const int poison_index = random.OneIn(8) ? random.Between(0, num_requests - 1) : -1;
  std::vector<Duration> arrivals;
  for (int index = 0; index < num_requests; ++index) {
    const bool in_burst = index > 0 && random.OneIn(3);
    arrivals.push_back(in_burst ? arrivals.back() : random.Between(10ms, scenario.busy_time));
  }
  std::ranges::sort(arrivals);
  for (int index = 0; index < num_requests; ++index) {
    RequestSpec request = workload.Draw(/*poison=*/index == poison_index);
    request.arrival = arrivals[index];
    request.router = random.Between(0, scenario.num_routers - 1);
    if (random.OneIn(8)) request.patience = random.Skewed(0ms, random.OneIn(2) ? 30ms : 1000ms);
    scenario.requests.push_back(std::move(request));
  }
  for (int router = 0; router < scenario.num_routers; ++router) {
    scenario.last_requests.push_back(workload.Draw(/*poison=*/false));
    scenario.last_requests.back().router = router;
  }
}

// Each run leaves some kinds out, so that the rest go deeper than they would in a mix of all.
void DrawFaults(Random& random, Scenario& scenario) {
  std::vector<FaultKind> kinds;
  for (size_t kind = 0; kind < kFaultNames.size(); ++kind) {
    if (random.OneIn(2)) kinds.push_back(static_cast<FaultKind>(kind));
  }
  const int last_worker = static_cast<int>(scenario.workers.size()) - 1;
  for (int count = kinds.empty() ? 0 : random.Between(0, 16); count > 0; --count) {
    Fault fault = {.time = random.Between(0ms, scenario.busy_time),
                   .kind = random.Pick(kinds),
                   .duration = random.Skewed(1ms, 2500ms),
                   .worker = random.Between(0, last_worker),
                   .peer = random.Between(0, last_worker),
                   .router = random.Between(0, scenario.num_routers - 1)};
    // Half follow a request or another fault closely, to strike the hand-offs that these start.
    if (random.OneIn(2)) {
      const Duration cause = scenario.faults.empty() || random.OneIn(2)
                                 ? random.Pick(scenario.requests).arrival
                                 : random.Pick(scenario.faults).time;
      fault.time = std::min(cause + random.Skewed(0ms, 60ms), scenario.busy_time);
    }
    scenario.faults.push_back(fault);
  }
}

}  // namespace

Scenario DrawScenario(uint64_t seed) {
  Random random(seed);
  Scenario scenario = {.workers = DrawWorkers(random),
                       .num_routers = random.OneIn(3) ? 2 : 1,
                       .dispatch = DrawDispatchOptions(random),
                       .max_latency = random.OneIn(3) ? 60ms : 3ms,
                       .busy_time = random.Between(300ms, 4s)};
  DrawRequests(random, scenario);
  DrawFaults(random, scenario);
  return scenario;
}

}  // namespace baton::sim
