#include "worker/engine/engine.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "kernels/kv_layout.h"
#include "worker/engine/executor.h"
#include "worker/engine/inbox.h"
#include "worker/engine/session_table.h"
#include "worker/engine/startup.h"
#include "worker/engine/step_watch.h"
#include "worker/scheduler/scheduler.h"
#include "worker/transfer/transfer_agent.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

// Asking a driver for its memory can take as long as planning a step.
constexpr std::chrono::seconds kMemoryReadPeriod{1};

std::chrono::nanoseconds FromSeconds(double seconds) {
  return std::chrono::round<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
}

v1::Role RoleOf(WorkerRole role) {
  if (role == WorkerRole::kPrefill) return v1::ROLE_PREFILL;
  return role == WorkerRole::kDecode ? v1::ROLE_DECODE : v1::ROLE_UNSPECIFIED;
}

// All but the transfer address. Takes the model's card.
v1::Hello MakeHello(const EngineOptions& options, LoadedModel& model) {
  const SchedulerConfig& config = model.scheduler_config;
  std::random_device random;
  v1::Hello hello;
  hello.set_worker_id(absl::StrFormat("%08x%08x", random(), random()));
  *hello.mutable_model() = std::move(model.card);
  hello.set_max_num_seqs(config.max_num_seqs);
  hello.set_block_size(kBlockSize);
  hello.set_num_blocks(config.num_blocks);
  hello.set_role(RoleOf(options.role));
  *hello.mutable_kv_identity() = model.identity;
  hello.set_block_bytes(static_cast<int64_t>(model.executor->kv_pool().block_bytes()));
  hello.set_num_host_blocks(config.num_host_blocks);
  hello.set_deterministic(options.deterministic);
  hello.set_prefix_caching(config.enable_prefix_caching);
  hello.set_device(model.backend->device().name);
  return hello;
}

class AgentPort final : public TransferPort {
 public:
  explicit AgentPort(std::unique_ptr<TransferAgent> agent) : agent_(std::move(agent)) {}

  const std::string& address() const { return agent_->address(); }
  LeaseId NewLease() override { return NewLeaseId(); }
  void Fetch(FetchOrder order) override { agent_->Fetch(std::move(order)); }
  void Cancel(LeaseId lease) override { agent_->Cancel(lease); }
  void Pinned(LeaseId lease, std::vector<int32_t> blocks) override {
    agent_->Pinned(lease, std::move(blocks));
  }
  std::string transport() const override { return agent_->transport(); }

 private:
  const std::unique_ptr<TransferAgent> agent_;
};

// Null if hand-off is off, or cannot start.
std::unique_ptr<AgentPort> StartTransport(const EngineOptions& options, const LoadedModel& model,
                                          const std::string& worker_id, Inbox& inbox) {
  if (model.staging == nullptr) return nullptr;
  absl::StatusOr<std::unique_ptr<TransferAgent>> agent = TransferAgent::Create(
      {.worker_id = worker_id,
       .identity = model.identity,
       .host = options.host,
       .timeout = FromSeconds(options.handoff_timeout),
       .pool = model.executor->kv_pool(),
       .staging = model.staging.get(),
       .staging_bytes = model.staging_bytes,
       .copier = model.backend->CreateBlockCopier(),
       .on_event = [&inbox](TransferEvent event) { inbox.Post(std::move(event)); }});
  if (agent.ok()) return std::make_unique<AgentPort>(*std::move(agent));
  LOG(WARNING) << "Serving without KV hand-off, so requests that move are recomputed: "
               << agent.status().message();
  return nullptr;
}

// A stuck device cannot be trusted to shut down, so nothing is destroyed.
[[noreturn]] void ExitStuck(double step_timeout) {
  LOG(ERROR) << "A step has not finished within the " << step_timeout
             << " s of --step-timeout; the worker exits so that its requests continue elsewhere";
  std::_Exit(EXIT_FAILURE);
}

class StepLoop final : public Engine {
 public:
  StepLoop(const EngineOptions& options, LoadedModel model)
      : watchdog_(FromSeconds(options.step_timeout),
                  [timeout = options.step_timeout] { ExitStuck(timeout); }),
        model_(std::move(model)),
        hello_(MakeHello(options, model_)),
        port_(StartTransport(options, model_, hello_.worker_id(), *inbox_)),
        waiter_([this] { inbox_->Post(StepDone{}); }),
        scheduler_(model_.scheduler_config),
        sessions_({.identity = model_.identity,
                   .vocab_size = hello_.model().vocab_size(),
                   .max_model_len = hello_.model().max_model_len()},
                  FromSeconds(options.handoff_timeout), scheduler_, port_.get()) {
    if (port_ != nullptr) hello_.set_transfer_address(port_->address());
    UpdateStats();
    thread_ = std::thread([this] { Run(); });
  }

  ~StepLoop() override {
    inbox_->Close();
    thread_.join();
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
  void LaunchSteps();
  void Publish();
  void UpdateStats();
  void AnnounceDrain(DrainState since) ABSL_EXCLUSIVE_LOCKS_REQUIRED(drain_mutex_);

  // First, so that it still watches while the other members wait for the device to shut down.
  Watchdog watchdog_;
  LoadedModel model_;
  v1::Hello hello_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  const std::unique_ptr<AgentPort> port_;
  StepWaiter waiter_;
  std::atomic<SessionId> next_session_ = 0;

  // These belong to the engine's thread.
  Scheduler scheduler_;
  SessionTable sessions_;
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
  while (scheduler_.num_steps_in_flight() < kMaxStepsInFlight) {
    const StepPlan* plan = scheduler_.Plan();
    if (plan == nullptr) break;
    sessions_.OnPlanned(*plan, Clock::now());
    model_.executor->Launch(*plan);
  }
  if (scheduler_.num_steps_in_flight() > 0 && !std::exchange(awaiting_step_, true)) {
    waiter_.Await(model_.executor->oldest_step());
  }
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
    device_memory_bytes_ = model_.backend->memory().used_bytes;
    next_memory_read_ = now + kMemoryReadPeriod;
  }
  const SchedulerCounters& counters = scheduler_.counters();
  const HandoffCounters& handoffs = sessions_.handoff_counters();
  const absl::MutexLock lock(stats_mutex_);
  stats_ = {.num_running = scheduler_.num_running(),
            .num_waiting = scheduler_.num_waiting(),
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
            .blocks_restored = counters.blocks_restored};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const EngineOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(options));
  return Create(options, std::move(backend));
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const EngineOptions& options,
                                                       std::unique_ptr<Backend> backend) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel model, LoadModel(options, std::move(backend)));
  return std::make_unique<StepLoop>(options, std::move(model));
}

}  // namespace baton
