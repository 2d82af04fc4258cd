#include "worker/engine/engine.h"

#include <pthread.h>

#include <chrono>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "kernels/kv_layout.h"
#include "worker/engine/executor.h"
#include "worker/engine/inbox.h"
#include "worker/engine/session_table.h"
#include "worker/engine/startup.h"
#include "worker/scheduler/scheduler.h"

namespace baton {
namespace {

// Asking a driver for its memory can take as long as planning a step.
constexpr std::chrono::seconds kMemoryReadPeriod{1};

v1::Hello MakeHello(v1::ModelCard card, const SchedulerConfig& config) {
  std::random_device random;
  v1::Hello hello;
  hello.set_worker_id(absl::StrFormat("%08x%08x", random(), random()));
  *hello.mutable_model() = std::move(card);
  hello.set_max_num_seqs(config.max_num_seqs);
  hello.set_block_size(kBlockSize);
  hello.set_num_blocks(config.num_blocks);
  return hello;
}

class StepLoop final : public Engine {
 public:
  explicit StepLoop(LoadedModel model)
      : model_(std::move(model)),
        hello_(MakeHello(std::move(model_.card), model_.scheduler_config)),
        scheduler_(model_.scheduler_config),
        sessions_({.name = hello_.model().name(),
                   .kv_dtype = model_.backend->activation_dtype(),
                   .vocab_size = hello_.model().vocab_size(),
                   .max_model_len = hello_.model().max_model_len()},
                  scheduler_) {
    UpdateStats();
    thread_ = std::thread([this] { Run(); });
  }

  ~StepLoop() override {
    inbox_->Close();
    thread_.join();
  }

  const v1::Hello& hello() const override { return hello_; }

  std::unique_ptr<EngineSession> OpenSession(ReportCallback on_report) override {
    return ConnectSession(inbox_, std::move(on_report));
  }

  EngineStats stats() const override {
    const absl::MutexLock lock(stats_mutex_);
    return stats_;
  }

 private:
  void Run();
  bool LaunchStep();
  void CommitStep();
  void UpdateStats();

  bool idle() const {
    return scheduler_.num_running() + scheduler_.num_waiting() == 0 &&
           scheduler_.num_steps_in_flight() == 0;
  }

  LoadedModel model_;
  const v1::Hello hello_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();

  // These belong to the engine's thread.
  Scheduler scheduler_;
  SessionTable sessions_;
  size_t device_memory_bytes_ = 0;
  std::chrono::steady_clock::time_point next_memory_read_;

  mutable absl::Mutex stats_mutex_;
  EngineStats stats_ ABSL_GUARDED_BY(stats_mutex_);
  std::thread thread_;
};

// Step n + 1 is launched before step n is waited for, so the device works through all that the
// host does between two steps.
void StepLoop::Run() {
  pthread_setname_np(pthread_self(), "baton-engine");
  while (const std::optional<std::vector<Mail>> mails = inbox_->Take(/*wait=*/idle())) {
    for (const Mail& mail : *mails) sessions_.Apply(mail);
    const bool launched = LaunchStep();
    const int num_in_flight = scheduler_.num_steps_in_flight();
    if (launched ? num_in_flight == kMaxStepsInFlight : num_in_flight > 0) CommitStep();
    // In this order, whoever hears of a token finds it counted.
    UpdateStats();
    sessions_.SendReports();
  }
}

bool StepLoop::LaunchStep() {
  const StepPlan* plan = scheduler_.Plan();
  if (plan == nullptr) return false;
  sessions_.OnPlanned(*plan);
  model_.executor->Launch(*plan);
  return true;
}

void StepLoop::CommitStep() {
  const std::span<const SampleResult> results = model_.executor->Wait();
  std::vector<int32_t> tokens;
  tokens.reserve(results.size());
  for (const SampleResult& result : results) tokens.push_back(result.token);
  sessions_.OnCommitted(scheduler_.Commit(tokens), results);
}

void StepLoop::UpdateStats() {
  if (const auto now = std::chrono::steady_clock::now(); now >= next_memory_read_) {
    device_memory_bytes_ = model_.backend->memory().used_bytes;
    next_memory_read_ = now + kMemoryReadPeriod;
  }
  const SchedulerCounters& counters = scheduler_.counters();
  const absl::MutexLock lock(stats_mutex_);
  stats_ = {.num_running = scheduler_.num_running(),
            .num_waiting = scheduler_.num_waiting(),
            .num_used_blocks = scheduler_.num_used_blocks(),
            .num_blocks = hello_.num_blocks(),
            .device_memory_bytes = device_memory_bytes_,
            .prompt_tokens = counters.prompt_tokens,
            .generation_tokens = counters.generation_tokens,
            .prefix_cache_queries = counters.prefix_cache_queries,
            .prefix_cache_hits = counters.prefix_cache_hits,
            .preemptions = counters.preemptions,
            .steps = counters.steps};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const EngineOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(options));
  return Create(options, std::move(backend));
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const EngineOptions& options,
                                                       std::unique_ptr<Backend> backend) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel model, LoadModel(options, std::move(backend)));
  return std::make_unique<StepLoop>(std::move(model));
}

}  // namespace baton
