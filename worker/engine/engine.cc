#include "worker/engine/engine.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/log/log.h"
#include "absl/log/log_sink_registry.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "kernels/kv_layout.h"
#include "worker/engine/errands.h"
#include "worker/engine/executor.h"
#include "worker/engine/inbox.h"
#include "worker/engine/leader.h"
#include "worker/engine/session_table.h"
#include "worker/engine/startup.h"
#include "worker/engine/step_watch.h"
#include "worker/group/rank_group.h"
#include "worker/scheduler/scheduler.h"
#include "worker/transfer/transfer_agent.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

// Asking a driver for its memory can take as long as planning a step.
constexpr std::chrono::seconds kMemoryReadPeriod{1};

v1::Role RoleOf(WorkerRole role) {
  if (role == WorkerRole::kPrefill) return v1::ROLE_PREFILL;
  return role == WorkerRole::kDecode ? v1::ROLE_DECODE : v1::ROLE_UNSPECIFIED;
}

// Takes the model's card.
v1::Hello MakeHello(const EngineOptions& options, LoadedModel& model, const Leader& leader) {
  const SchedulerConfig& config = model.scheduler_config;
  v1::Hello hello;
  hello.set_worker_id(leader.worker_id());
  hello.set_transfer_address(leader.transfer_address());
  *hello.mutable_model() = std::move(model.card);
  hello.set_max_num_seqs(config.max_num_seqs);
  hello.set_block_size(kBlockSize);
  hello.set_num_blocks(config.num_blocks);
  hello.set_role(RoleOf(options.role));
  *hello.mutable_kv_identity() = model.identity;
  hello.set_block_bytes(static_cast<int64_t>(model.block_bytes));
  hello.set_num_host_blocks(config.num_host_blocks);
  hello.set_deterministic(options.deterministic);
  hello.set_prefix_caching(config.enable_prefix_caching);
  const int size = options.tensor_parallel_size;
  hello.set_device((size > 1 ? absl::StrCat(size, " x ") : "") + model.backend->device().name);
  *hello.mutable_adapters() = ListAdapters(model.adapters, AdapterSlots(0));
  return hello;
}

// A stuck or failed device cannot be trusted to shut down, so nothing is destroyed.
[[noreturn]] void ExitFailed(RankGroup& group, const absl::Status& cause) {
  group.End(cause);
  LOG(ERROR) << cause.message();
  absl::FlushLogSinks();
  std::_Exit(EXIT_FAILURE);
}

absl::Status StuckStep(double step_timeout) {
  return absl::DeadlineExceededError(absl::StrCat(
      "A step has not finished within the ", step_timeout,
      " s of --step-timeout; the worker exits so that its requests continue elsewhere"));
}

class StepLoop final : public Engine {
 public:
  StepLoop(const EngineOptions& options, std::shared_ptr<RankGroup> group, LoadedModel model,
           std::shared_ptr<Inbox> inbox, std::unique_ptr<Leader> leader)
      : group_(std::move(group)),
        watchdog_(FromSeconds(options.step_timeout),
                  [this, cause = StuckStep(options.step_timeout)] { ExitFailed(*group_, cause); }),
        model_(std::move(model)),
        hello_(MakeHello(options, model_, *leader)),
        inbox_(std::move(inbox)),
        leader_(std::move(leader)),
        waiter_([this] { inbox_->Post(StepDone{}); }),
        errands_(*inbox_, hello_.model().vocab_size(), FromSeconds(options.grammar_timeout),
                 std::move(model_.adapter_source)),
        scheduler_(model_.scheduler_config),
        sessions_({.identity = model_.identity,
                   .vocab_size = hello_.model().vocab_size(),
                   .max_model_len = hello_.model().max_model_len()},
                  FromSeconds(options.handoff_timeout), scheduler_,
                  hello_.transfer_address().empty() ? nullptr : leader_.get(), &errands_,
                  std::move(model_.adapters)) {
    UpdateStats();
    thread_ = std::thread([this] { Run(); });
  }

  ~StepLoop() override {
    inbox_->Close();
    thread_.join();
    model_.backend->Synchronize();  // While the other ranks are still there.
  }

  const v1::Hello& hello() const override { return hello_; }

  std::unique_ptr<EngineSession> OpenSession(ReportCallback on_report) override {
    return ConnectSession(inbox_, next_session_++, std::move(on_report));
  }

  EngineStats stats() const override {
    const absl::MutexLock lock(stats_mutex_);
    return stats_;
  }

  void Drain() override { inbox_->Post(DrainRequested{}); }

  void WatchDrain(DrainCallback on_change) override {
    const absl::MutexLock lock(drain_mutex_);
    on_drain_ = std::move(on_change);
    AnnounceDrain(DrainState::kServing);
  }

  std::chrono::nanoseconds step_age() const override { return watchdog_.age(); }

 private:
  void Run();
  void Handle(const SessionOpened& opened);
  void Handle(const SessionMessage& mail) {
    sessions_.Apply(mail.session, mail.message, Clock::now());
  }
  void Handle(const SessionClosed& closed);
  void Handle(const StepDone& done);
  void Handle(const DrainRequested& /*request*/) { sessions_.Drain(); }
  void Handle(const TransferEvent& event);
  void Handle(const MatcherMade& made) { sessions_.OnErrandDone(made); }
  void Handle(const AdapterLoaded& loaded) { sessions_.OnErrandDone(loaded); }
  void LaunchSteps();
  bool LaunchDueSampling();
  void Publish();
  void UpdateStats();
  void AnnounceDrain(DrainState since) ABSL_EXCLUSIVE_LOCKS_REQUIRED(drain_mutex_);

  const std::shared_ptr<RankGroup> group_;
  // Early, so that it still watches while the other members wait for the device to shut down.
  Watchdog watchdog_;
  LoadedModel model_;
  const v1::Hello hello_;
  const std::shared_ptr<Inbox> inbox_;
  const std::unique_ptr<Leader> leader_;
  StepWaiter waiter_;
  std::atomic<SessionId> next_session_ = 0;

  // These belong to the engine's thread.
  Errands errands_;
  Scheduler scheduler_;
  SessionTable sessions_;
  const StepPlan* last_plan_ = nullptr;
  absl::flat_hash_map<SessionId, std::shared_ptr<ReportSink>> sinks_;
  bool awaiting_step_ = false;
  size_t device_memory_bytes_ = 0;
  Clock::time_point next_memory_read_;

  absl::Mutex drain_mutex_;
  DrainState drain_state_ ABSL_GUARDED_BY(drain_mutex_) = DrainState::kServing;
  DrainCallback on_drain_ ABSL_GUARDED_BY(drain_mutex_);
  mutable absl::Mutex stats_mutex_;
  EngineStats stats_ ABSL_GUARDED_BY(stats_mutex_);
  std::thread thread_;
};

// The thread sleeps only on its inbox, where the end of a step is mail like any other.
void StepLoop::Run() {
  pthread_setname_np(pthread_self(), "baton-engine");
  while (const std::optional<std::vector<Mail>> mails = inbox_->Take(sessions_.next_tick())) {
    watchdog_.Arm();
    for (const Mail& mail : *mails) std::visit([this](const auto& kind) { Handle(kind); }, mail);
    sessions_.Tick(Clock::now());
    // Tokens go out before the next launch, which can take milliseconds. What the launch changes
    // can wait for the next step's report, unless that is far off or there is none.
    const bool was_idle = scheduler_.num_steps_in_flight() == 0;
    Publish();
    LaunchSteps();
    if (was_idle) Publish();
    if (scheduler_.num_steps_in_flight() == 0) watchdog_.Disarm();
  }
}

void StepLoop::Handle(const SessionOpened& opened) {
  sinks_[opened.session] = opened.sink;
  sessions_.Apply(opened.session, {}, Clock::now());
}

void StepLoop::Handle(const SessionClosed& closed) {
  sessions_.Close(closed.session);
  sinks_.erase(closed.session);
}

void StepLoop::Handle(const StepDone& /*done*/) {
  awaiting_step_ = false;
  watchdog_.Reset();
  // A collective that has failed gives garbage.
  if (model_.collective != nullptr && !model_.collective->status().ok()) {
    ExitFailed(*group_, model_.collective->status());
  }
  const std::span<const SampleResult> results = model_.executor->Finish();
  std::vector<int32_t> tokens;
  tokens.reserve(results.size());
  for (const SampleResult& result : results) tokens.push_back(result.token);
  sessions_.OnCommitted(scheduler_.Commit(tokens), results);
}

void StepLoop::Handle(const TransferEvent& event) {
  std::visit([this](const auto& kind) { sessions_.OnTransferEvent(kind, Clock::now()); }, event);
}

// Step n + 1 is launched before step n is waited for, so the device works through all that the
// host does between two steps.
void StepLoop::LaunchSteps() {
  while (LaunchDueSampling() && scheduler_.num_steps_in_flight() < kMaxStepsInFlight) {
    last_plan_ = scheduler_.Plan();
    if (last_plan_ == nullptr) break;
    sessions_.OnPlanned(*last_plan_, Clock::now());
    leader_->Launch(*last_plan_);
  }
  if (scheduler_.num_steps_in_flight() > 0 && !std::exchange(awaiting_step_, true)) {
    waiter_.Await(model_.executor->oldest_step());
  }
}

// A step's masks need the tokens of the step before. Its forward pass does not, and runs while they
// are made. Returns false if a step still waits for them.
bool StepLoop::LaunchDueSampling() {
  const std::span<uint32_t> masks = model_.executor->due_masks();
  if (masks.empty()) return true;
  if (scheduler_.num_steps_in_flight() > 1) return false;
  sessions_.FillMasks(*last_plan_, masks);
  leader_->LaunchSampling();
  return true;
}

// In this order, whoever hears of a token finds it counted, and the routers hear of a drain before
// the process does.
void StepLoop::Publish() {
  UpdateStats();
  for (auto& [session, report] : sessions_.TakeReports()) {
    sinks_.at(session)->Send(std::move(report));
  }
  if (!sessions_.draining()) return;
  const DrainState state = sessions_.drained() ? DrainState::kDrained : DrainState::kDraining;
  const absl::MutexLock lock(drain_mutex_);
  if (state > drain_state_) AnnounceDrain(std::exchange(drain_state_, state));
}

void StepLoop::AnnounceDrain(DrainState since) {
  for (const DrainState state : {DrainState::kDraining, DrainState::kDrained}) {
    if (on_drain_ && state > since && state <= drain_state_) on_drain_(state);
  }
}

void StepLoop::UpdateStats() {
  if (const auto now = Clock::now(); now >= next_memory_read_) {
    device_memory_bytes_ = model_.memory().used_bytes;
    next_memory_read_ = now + kMemoryReadPeriod;
  }
  const SchedulerCounters& counters = scheduler_.counters();
  const HandoffCounters& handoffs = sessions_.handoff_counters();
  const absl::MutexLock lock(stats_mutex_);
  stats_ = {.num_running = scheduler_.num_running(),
            .num_waiting = sessions_.num_waiting(),
            .num_used_blocks = scheduler_.num_used_blocks(),
            .num_blocks = hello_.num_blocks(),
            .num_used_host_blocks = scheduler_.num_used_host_blocks(),
            .num_host_blocks = hello_.num_host_blocks(),
            .num_handoffs = scheduler_.num_holds(),
            .draining = sessions_.draining(),
            .device_memory_bytes = device_memory_bytes_,
            .prompt_tokens = counters.prompt_tokens,
            .generation_tokens = counters.generation_tokens,
            .prefix_cache_queries = counters.prefix_cache_queries,
            .prefix_cache_hits = counters.prefix_cache_hits,
            .preemptions = counters.preemptions,
            .steps = counters.steps,
            .prefill_tokens = counters.prefill_tokens,
            .blocks_sent = handoffs.blocks_sent,
            .blocks_received = handoffs.blocks_received,
            .fetches_failed = handoffs.fetches_failed,
            .fetch_seconds = handoffs.fetch_seconds,
            .blocks_spilled = counters.blocks_spilled,
            .blocks_restored = counters.blocks_restored,
            .drafts = counters.drafts,
            .draft_tokens = counters.draft_tokens,
            .accepted_by_position = counters.accepted_by_position};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const EngineOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(options));
  return Create(options, std::move(backend));
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const EngineOptions& options,
                                                       std::unique_ptr<Backend> backend) {
  return Create(options, std::move(backend), std::make_shared<RankGroup>());
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const EngineOptions& options,
                                                       std::unique_ptr<Backend> backend,
                                                       std::shared_ptr<RankGroup> group) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel model, LoadModel(options, std::move(backend), *group));
  auto inbox = std::make_shared<Inbox>();
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Leader> leader,
                        Leader::Create(options, model, *group, *inbox));
  return std::make_unique<StepLoop>(options, std::move(group), std::move(model), std::move(inbox),
                                    std::move(leader));
}

}  // namespace baton
