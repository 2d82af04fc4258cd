// Measures placement, with the real dispatcher and simulated workers.
//
//   placement_bench trace FILE [KV_TOKENS SPEEDUP [POLICY...]]
//   placement_bench latency
//
// `trace` replays a Mooncake trace on 8 workers that each cache KV_TOKENS, with arrivals SPEEDUP
// times as fast, and on one worker that pools all they have. Workers are real schedulers in
// simulated time and fetch nothing from each other, so the figures are of placement alone and the
// same on any machine. `latency` times the placing of an 8,192-token prompt among 1,000 workers.
#include <time.h>  // NOLINT(modernize-deprecated-headers): clock_gettime is not in <ctime>.

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "baton/v1/worker.pb.h"
#include "kernels/kv_layout.h"
#include "proto/block_hash.h"
#include "router/dispatch/dispatcher.h"
#include "services/bench/workload.h"
#include "worker/scheduler/scheduler.h"

namespace baton {
namespace {

constexpr std::string_view kModel = "model";
constexpr int32_t kVocabSize = 128'000;
constexpr int kMaxNumSeqs = 256;

template <typename T>
T OrDie(absl::StatusOr<T> result) {
  QCHECK_OK(result.status());
  return *std::move(result);
}

v1::Hello MakeHello(WorkerId id, int num_blocks, int max_num_seqs) {
  v1::Hello hello;
  hello.set_worker_id(absl::StrCat(id));
  hello.mutable_model()->set_name(kModel);
  hello.mutable_model()->set_max_model_len(num_blocks * kBlockSize);
  hello.set_max_num_seqs(max_num_seqs);
  hello.set_block_size(kBlockSize);
  hello.set_num_blocks(num_blocks);
  hello.set_prefix_caching(true);
  return hello;
}

Job MakeJob(std::span<const int32_t> prompt, int max_tokens) {
  Job job;
  job.submit.mutable_token_ids()->Add(prompt.begin(), prompt.end());
  job.submit.set_num_prompt_tokens(static_cast<int>(prompt.size()));
  job.submit.set_max_tokens(max_tokens);
  job.hashed_prompt = HashedPrompt(prompt, "");
  return job;
}

void AddCacheChange(const BlockHash& hash, bool stored, v1::Report& report) {
  auto& events = *report.mutable_cache_events();
  if (events.empty() || events.rbegin()->stored() != stored) events.Add()->set_stored(stored);
  events.rbegin()->mutable_hashes()->append(hash.bytes.begin(), hash.bytes.end());
}

Duration FromSeconds(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

double Percentile(std::vector<double> values, int percent) {
  std::ranges::sort(values);
  return values[(values.size() - 1) * percent / 100];
}

// The trace.

constexpr int kTraceWorkers = 8;
constexpr int kMaxBatchedTokens = 8192;
// The time of a step, roughly that of an 8B model on an H100: the weights are read once, each token
// is computed, and each sequence's KV is read.
constexpr double kStepSeconds = 6e-3;
constexpr double kTokenSeconds = 30e-6;
constexpr double kContextTokenSeconds = 45e-9;

// A scheduler whose steps take simulated time. It has the memory and the speed of `size` devices.
class SimulatedWorker {
 public:
  SimulatedWorker(int num_blocks, int size)
      : size_(size),
        scheduler_({.num_blocks = num_blocks * size,
                    .max_num_seqs = kMaxNumSeqs * size,
                    .max_num_batched_tokens = kMaxBatchedTokens * size}) {}

  void Submit(const v1::Submit& submit) {
    SequenceRequest request;
    request.tokens.assign(submit.token_ids().begin(), submit.token_ids().end());
    request.num_prompt_tokens = submit.num_prompt_tokens();
    request.max_length = submit.num_prompt_tokens() + submit.max_tokens();
    request.root_hash = RootHash("", "", "");
    router_ids_[scheduler_.Submit(std::move(request))] = submit.sequence_id();
    ++num_requests_;
  }

  // Does nothing during a step, or without work.
  void StartStep(TimePoint now) {
    if (step_end_.has_value()) return;
    const StepPlan* plan = scheduler_.Plan();
    if (plan == nullptr) return;
    double work = plan->num_tokens * kTokenSeconds;
    for (const StepEntry& entry : plan->entries) work += entry.start * kContextTokenSeconds;
    const double seconds = kStepSeconds + (work / size_);
    step_end_ = now + FromSeconds(seconds);
    samples_.assign(plan->num_samples, 0);
    computed_tokens_ += plan->num_tokens;
    sequence_seconds_ += seconds * static_cast<double>(router_ids_.size());
  }

  v1::Report EndStep() {
    step_end_.reset();
    v1::Report report;
    for (const TokenOutput& token : scheduler_.Commit(samples_)) {
      v1::SequenceOutput& output = *report.add_outputs();
      output.set_sequence_id(router_ids_.at(token.id));
      output.add_token_ids(samples_[token.sample_index]);
      if (token.finish == Finish::kNone) continue;
      output.set_finish_reason(v1::FINISH_REASON_LENGTH);
      router_ids_.erase(token.id);
    }
    for (const CacheChange& change : scheduler_.TakeCacheChanges()) {
      AddCacheChange(change.hash, change.stored, report);
    }
    v1::Load& load = *report.mutable_load();
    load.set_num_running(scheduler_.num_running());
    load.set_num_waiting(scheduler_.num_waiting());
    load.set_num_used_blocks(scheduler_.num_used_blocks());
    load.set_num_prefill_tokens(scheduler_.num_prefill_tokens());
    return report;
  }

  // The end of time if it is idle.
  TimePoint step_end() const { return step_end_.value_or(TimePoint::max()); }
  int64_t cached_tokens() const { return scheduler_.counters().prefix_cache_hits; }
  // Three measures of its load.
  double num_requests() const { return num_requests_; }
  double computed_tokens() const { return computed_tokens_; }
  double sequence_seconds() const { return sequence_seconds_; }

 private:
  int size_;
  Scheduler scheduler_;
  absl::flat_hash_map<SequenceId, uint64_t> router_ids_;
  std::optional<TimePoint> step_end_;
  std::vector<int32_t> samples_;
  double num_requests_ = 0;
  double computed_tokens_ = 0;
  double sequence_seconds_ = 0;
};

struct Scenario {
  // Of each of the 8 devices.
  int kv_tokens = 0;
  double speedup = 1;
};

// One replay of the trace, with the 8 devices shared out among `num_workers`.
class Replay {
 public:
  Replay(std::span<const PlannedRequest> trace, const Scenario& scenario, RoutingPolicy policy,
         int num_workers)
      : trace_(trace), speedup_(scenario.speedup), dispatcher_({.routing = policy}) {
    const int num_blocks = scenario.kv_tokens / kBlockSize;
    const int size = kTraceWorkers / num_workers;
    for (int id = 0; id < num_workers; ++id) {
      workers_.emplace_back(num_blocks, size);
      dispatcher_.AddWorker(id, "", MakeHello(id, num_blocks * size, kMaxNumSeqs * size), now_);
    }
    while (num_arrived_ < trace_.size() || dispatcher_.num_requests() > 0) Advance();
    CHECK_EQ(first_token_seconds_.size(), trace_.size());
  }

  int64_t cached_tokens() const {
    int64_t sum = 0;
    for (const SimulatedWorker& worker : workers_) sum += worker.cached_tokens();
    return sum;
  }

  // The busiest worker's load over the mean.
  double Imbalance(double (SimulatedWorker::*load)() const) const {
    double sum = 0;
    double most = 0;
    for (const SimulatedWorker& worker : workers_) {
      sum += (worker.*load)();
      most = std::max(most, (worker.*load)());
    }
    return most * static_cast<double>(workers_.size()) / sum;
  }

  const std::vector<double>& first_token_seconds() const { return first_token_seconds_; }

 private:
  TimePoint ArrivalOf(RequestId id) const {
    if (id == trace_.size()) return TimePoint::max();
    return TimePoint(FromSeconds(trace_[id].arrival_seconds / speedup_));
  }

  // Handles the next event: the end of a step, an arrival or a deadline.
  void Advance() {
    const auto worker = std::ranges::min_element(workers_, {}, &SimulatedWorker::step_end);
    now_ = std::min({worker->step_end(), ArrivalOf(num_arrived_),
                     dispatcher_.next_deadline().value_or(TimePoint::max())});
    if (now_ == worker->step_end()) {
      const v1::Report report = worker->EndStep();
      for (const Progress& progress :
           dispatcher_.ApplyReport(worker - workers_.begin(), report, now_)) {
        if (unanswered_.erase(progress.request) == 0) continue;
        first_token_seconds_.push_back(
            std::chrono::duration<double>(now_ - ArrivalOf(progress.request)).count());
      }
      worker->StartStep(now_);
    } else if (now_ == ArrivalOf(num_arrived_)) {
      const PlannedRequest& request = trace_[num_arrived_];
      QCHECK_OK(dispatcher_.Reserve(kModel));
      dispatcher_.Enqueue(num_arrived_, kModel,
                          MakeJob(MakePrompt(request, kVocabSize), request.output_len), now_);
      unanswered_.insert(num_arrived_++);
    }
    Deliver(dispatcher_.Dispatch(now_));
  }

  void Deliver(const Decisions& decisions) {
    CHECK(decisions.failures.empty() && decisions.drops.empty());
    for (const auto& [id, message] : decisions.messages) {
      CHECK(message.cancels().empty() && message.fetches().empty());
      if (message.ping()) dispatcher_.ApplyPong(id, now_);
      for (const v1::Submit& submit : message.submits()) workers_[id].Submit(submit);
      workers_[id].StartStep(now_);
    }
  }

  std::span<const PlannedRequest> trace_;
  double speedup_;
  Dispatcher dispatcher_;
  std::deque<SimulatedWorker> workers_;
  TimePoint now_;
  RequestId num_arrived_ = 0;
  absl::flat_hash_set<RequestId> unanswered_;
  std::vector<double> first_token_seconds_;
};

std::vector<PlannedRequest> ReadTrace(std::string_view path) {
  LoadOptions options;
  options.trace = path;
  return OrDie(PlanWorkload(options)).measured;
}

void RunTrace(std::span<const PlannedRequest> trace, std::span<const Scenario> scenarios,
              std::span<const RoutingPolicy> policies) {
  absl::PrintF(
      "kv_tokens speedup policy      cached_tokens of_pooled max_requests max_computed "
      "max_sequences ttft_p50_ms ttft_p99_ms\n");
  for (const Scenario& scenario : scenarios) {
    for (const PlannedRequest& request : trace) {
      QCHECK_LE(int64_t{request.input_len} + request.output_len + kBlockSize, scenario.kv_tokens)
          << "a request does not fit in KV_TOKENS";
    }
    const Replay pooled(trace, scenario, RoutingPolicy::kRoundRobin, 1);
    const auto print = [&](std::string_view name, const Replay& replay) {
      absl::PrintF(
          "%9d %7g %-11s %13d %9.3f %12.3f %12.3f %13.3f %11.0f %11.0f\n", scenario.kv_tokens,
          scenario.speedup, name, replay.cached_tokens(),
          static_cast<double>(replay.cached_tokens()) / static_cast<double>(pooled.cached_tokens()),
          replay.Imbalance(&SimulatedWorker::num_requests),
          replay.Imbalance(&SimulatedWorker::computed_tokens),
          replay.Imbalance(&SimulatedWorker::sequence_seconds),
          1e3 * Percentile(replay.first_token_seconds(), 50),
          1e3 * Percentile(replay.first_token_seconds(), 99));
    };
    print("pooled", pooled);
    for (const RoutingPolicy policy : policies) {
      print(RoutingPolicyName(policy), Replay(trace, scenario, policy, kTraceWorkers));
    }
  }
}

// The latency.

constexpr int kLatencyWorkers = 1000;
constexpr int kPromptTokens = 8192;
constexpr int kCacheBlocks = 8192;
// Of each kind of prompt.
constexpr int kNumSamples = 2000;
// Requests under way: the newest have no token yet, and the rest decode. Timing starts once as many
// end as begin.
constexpr int kNumPrefilling = 1000;
constexpr int kNumRunning = 4000;

double ThreadMicroseconds() {
  timespec time{};
  CHECK_EQ(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time), 0);
  return (static_cast<double>(time.tv_sec) * 1e6) + (static_cast<double>(time.tv_nsec) / 1e3);
}

// The first `num_shared` tokens are the same in every prompt, and the rest depend on `seed`.
std::vector<int32_t> LatencyPrompt(int num_shared, int32_t seed) {
  std::vector<int32_t> prompt(kPromptTokens, seed);
  std::fill_n(prompt.begin(), num_shared, 0);
  return prompt;
}

// Every cache is full. It holds the shared prompt, a conversation that begins with half of that,
// and random blocks.
void AddFullWorkers(Dispatcher& dispatcher) {
  HashedPrompt shared(LatencyPrompt(kPromptTokens, 0), "");
  for (int id = 0; id < kLatencyWorkers; ++id) {
    v1::Hello hello = MakeHello(id, kCacheBlocks, kMaxNumSeqs);
    hello.set_transfer_address("address");
    dispatcher.AddWorker(id, "", hello, {});
    HashedPrompt conversation(LatencyPrompt(kPromptTokens / 2, id + 1), "");
    absl::flat_hash_set<BlockHash> blocks;
    for (HashedPrompt* prompt : {&shared, &conversation}) {
      for (const BlockHash& hash : prompt->Hashes(HashScheme::Of(hello))) blocks.insert(hash);
    }
    std::mt19937_64 random(id);
    while (blocks.size() < kCacheBlocks) {
      blocks.insert(std::bit_cast<BlockHash>(std::array{random(), random()}));
    }
    v1::Report report;
    report.mutable_load();
    for (const BlockHash& hash : blocks) AddCacheChange(hash, true, report);
    dispatcher.ApplyReport(id, report, {});
  }
  dispatcher.Dispatch({});
}

// Reports the first token of each sequence in the message.
void Answer(Dispatcher& dispatcher, const Decisions::Message& sent) {
  v1::Report report;
  for (const v1::Submit& submit : sent.message.submits()) {
    v1::SequenceOutput& output = *report.add_outputs();
    output.set_sequence_id(submit.sequence_id());
    output.add_token_ids(0);
  }
  report.mutable_load();
  dispatcher.ApplyReport(sent.worker, report, {});
  dispatcher.Dispatch({});
}

void RunLatency() {
  struct Kind {
    std::string_view name;
    int num_shared = 0;
    // Whether one worker has the rest.
    bool known = false;
    std::vector<double> microseconds;
  };
  std::array<Kind, 4> kinds = {{{"nothing cached", 0, false},
                                {"half on all workers", kPromptTokens / 2, false},
                                {"half on all, the rest on one", kPromptTokens / 2, true},
                                {"all on all workers", kPromptTokens, false}}};
  Dispatcher dispatcher({});
  AddFullWorkers(dispatcher);
  const HashScheme scheme = dispatcher.HashSchemes(kModel).at(0);
  std::vector<double> hashing;
  std::deque<Decisions::Message> prefilling;
  for (int id = 0; id < kNumRunning + (kNumSamples * std::ssize(kinds)); ++id) {
    Kind& kind = kinds[id % kinds.size()];
    const int round = id / static_cast<int>(kinds.size());
    const int32_t seed = 1 + (kind.known ? round % kLatencyWorkers : kLatencyWorkers + id);
    Job job = MakeJob(LatencyPrompt(kind.num_shared, seed), 100);

    const double start = ThreadMicroseconds();
    job.hashed_prompt.Hashes(scheme);
    const double hashed = ThreadMicroseconds();
    CHECK_OK(dispatcher.Reserve(kModel));
    dispatcher.Enqueue(id, kModel, std::move(job), {});
    Decisions decisions = dispatcher.Dispatch({});
    const double placed = ThreadMicroseconds();
    if (id >= kNumRunning) {
      kind.microseconds.push_back(placed - hashed);
      hashing.push_back(hashed - start);
      dispatcher.Cancel(id - kNumRunning);
    }

    CHECK_EQ(decisions.messages.size(), 1U);
    prefilling.push_back(std::move(decisions.messages[0]));
    if (prefilling.size() > kNumPrefilling) {
      Answer(dispatcher, prefilling.front());
      prefilling.pop_front();
    }
  }

  const auto print = [](std::string_view name, const std::vector<double>& microseconds) {
    absl::PrintF("%-40s %6.0f %6.0f\n", name, Percentile(microseconds, 50),
                 Percentile(microseconds, 99));
  };
  absl::PrintF("%-40s %6s %6s\n", "thread CPU time, from Reserve to Submit", "p50_us", "p99_us");
  for (const Kind& kind : kinds) print(kind.name, kind.microseconds);
  print("hashing, not included above", hashing);
}

void Run(std::span<const std::string_view> args) {
  if (args.size() == 1 && args[0] == "latency") {
    RunLatency();
    return;
  }
  QCHECK(args.size() >= 2 && args.size() != 3 && args[0] == "trace")
      << "usage: placement_bench latency | trace FILE [KV_TOKENS SPEEDUP [POLICY...]]";
  // The first is what an H100 has left beside an 8B model. The third evicts nothing.
  std::vector<Scenario> scenarios = {{400'000, 1}, {1'600'000, 1}, {6'400'000, 1}, {1'600'000, 3}};
  if (args.size() > 2) {
    scenarios.resize(1);
    QCHECK(absl::SimpleAtoi(args[2], &scenarios[0].kv_tokens)) << "KV_TOKENS must be an integer";
    QCHECK(absl::SimpleAtod(args[3], &scenarios[0].speedup) && scenarios[0].speedup > 0)
        << "SPEEDUP must be a positive number";
  }
  std::vector<RoutingPolicy> policies;
  for (size_t i = 4; i < args.size(); ++i) policies.push_back(OrDie(ParseRoutingPolicy(args[i])));
  if (policies.empty()) {
    policies = {RoutingPolicy::kRoundRobin, RoutingPolicy::kLeastLoad, RoutingPolicy::kCacheAware};
  }
  RunTrace(ReadTrace(args[1]), scenarios, policies);
}

}  // namespace
}  // namespace baton

int main(int argc, char** argv) {
  baton::Run(std::vector<std::string_view>(argv + 1, argv + argc));
  return 0;
}
