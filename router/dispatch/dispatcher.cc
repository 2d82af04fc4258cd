#include "router/dispatch/dispatcher.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "router/dispatch/blame.h"
#include "router/dispatch/cluster_state.h"
#include "router/dispatch/handoffs.h"
#include "router/dispatch/health.h"
#include "router/dispatch/planner.h"

namespace baton {

using dispatch::Choice;
using dispatch::Loss;
using dispatch::Pool;
using dispatch::Request;
using dispatch::Worker;

// The parts, and the events that concern more than one of them.
class Dispatcher::Impl {
 public:
  explicit Impl(const DispatchOptions& dispatch_options)
      : options(dispatch_options),
        health(options.worker_timeout),
        handoffs(state, options),
        planner(state, handoffs, options) {
    CHECK_GT(options.handoff_timeout.count(), 0);
    CHECK_GT(options.max_handoffs_per_worker, 0);
  }

  Worker& Hear(WorkerId id, TimePoint now) {
    Worker& worker = state.workers.at(id);
    health.Hear(id, now);
    worker.pinged = false;
    worker.heard_before_id = state.next_sequence_id();
    return worker;
  }

  void BeginDrain(Worker& worker, TimePoint now) {
    if (std::exchange(worker.draining, true)) return;
    --worker.pool->num_serving;
    NoteOutage(*worker.pool, absl::StrCat("worker ", worker.address, " is draining"), now);
    handoffs.EndIncoming(worker, now);
    planner.Notice(worker);
  }

  void Lose(Worker& worker, Loss loss, const absl::Status& status, TimePoint now) {
    const WorkerId id = worker.id;
    Pool& pool = *worker.pool;
    handoffs.RemoveWorker(worker, now);
    const std::vector<Request*> requests = Blame(worker, loss);
    while (!worker.sequences.empty()) {
      const dispatch::Sequence& sequence = worker.sequences.begin()->second;
      state.ForgetSequence(*sequence.request, sequence.choice);
    }

    std::erase(pool.workers, &worker);
    std::erase(pool.worker_ids, id);
    if (!worker.draining) --pool.num_serving;
    pool.num_blocks -= worker.hello.num_blocks();
    pool.num_used_blocks -= worker.load.num_used_blocks();
    pool.index.RemoveWorker(id);
    NoteOutage(pool, status.message(), now);
    health.Remove(id);
    planner.RemoveWorker(id);
    state.workers.erase(id);
    std::erase_if(state.decisions.messages,
                  [id](const Decisions::Message& message) { return message.worker == id; });

    for (Request* request : requests) FailOver(*request, status, now);
  }

  void CheckHealth(TimePoint now) {
    const dispatch::Health::Findings findings = health.Check(now);
    for (const WorkerId id : findings.quiet) state.SendPing(state.workers.at(id));
    for (const WorkerId id : findings.dead) {
      Worker& worker = state.workers.at(id);
      const std::string cause =
          absl::StrCat("it was silent for ", options.worker_timeout.count(), " ms");
      state.decisions.drops.push_back({id, absl::UnavailableError(cause)});
      Lose(worker, Loss::kSilence,
           absl::UnavailableError(absl::StrCat("worker ", worker.address, " was lost: ", cause)),
           now);
    }
  }

  // Fails the waiting requests of a model that has been without a worker for too long.
  void CheckOutage(Pool& pool, TimePoint now) {
    if (pool.closing_time.has_value() && *pool.closing_time <= now) pool.closing_time.reset();
    if (pool.open()) return;
    while (pool.num_waiting() > 0) {
      const RequestId id = pool.suspects.empty() ? pool.queue.Front() : *pool.suspects.begin();
      Fail(state.requests.at(id), absl::UnavailableError(absl::StrCat(
                                      NoWorkerError(pool.model).message(), ": ", pool.outage)));
    }
  }

  // Forgets the request with its last choice. `tell_worker` is false if the worker ended it.
  void EndChoice(Request& request, int index, bool tell_worker) {
    Choice& choice = request.choices.at(index);
    if (choice.finished) return;
    handoffs.Abandon(choice.handoff_id);
    if (choice.worker != nullptr && tell_worker) {
      state.CancelSequence(request, index);
    } else if (choice.worker != nullptr) {
      state.ForgetSequence(request, index);
    }
    choice.finished = true;
    if (--request.num_unfinished > 0) return;

    const RequestId id = request.id;
    handoffs.Abandon(request.handoff_id);
    request.pool->index.Settle(id);
    request.pool->queue.Remove(id);
    request.pool->suspects.erase(id);
    state.requests.erase(id);
  }

  void Cancel(Request& request) {
    for (int index = 0, remaining = request.num_unfinished; remaining > 0; ++index) {
      if (request.choices[index].finished) continue;
      --remaining;
      EndChoice(request, index, /*tell_worker=*/true);
    }
  }

  void Fail(Request& request, absl::Status status) {
    state.decisions.failures.push_back({request.id, std::move(status)});
    Cancel(request);
  }

  Pool& PoolOf(std::string_view model) {
    const auto found = state.pools.find(model);
    CHECK(found != state.pools.end()) << model;
    return found->second;
  }

  const DispatchOptions options;
  dispatch::ClusterState state;
  dispatch::Health health;
  dispatch::Handoffs handoffs;
  dispatch::Planner planner;

 private:
  void NoteOutage(Pool& pool, std::string_view cause, TimePoint now) const {
    if (pool.num_serving > 0) return;
    pool.closing_time = now + options.no_worker_timeout;
    pool.outage = cause;
  }

  void FailOver(Request& request, const absl::Status& status, TimePoint now) {
    if (!options.failover) return Fail(request, status);
    if (request.strikes >= dispatch::kMaxStrikes) {
      const std::string message =
          absl::StrCat("the request is not tried again, since ", dispatch::kMaxStrikes,
                       " workers in a row went down as they started it; last, ", status.message());
      return Fail(request, absl::UnavailableError(message));
    }
    // Workers often go down together, and one that already has must not count against it.
    if (request.suspect) {
      for (Worker* worker : request.pool->workers) state.SendPing(*worker);
    }
    state.decisions.failovers.push_back(request.pool->model);
    state.Requeue(request, now);
  }
};

absl::Status NoWorkerError(std::string_view model) {
  return absl::UnavailableError(absl::StrCat("model \"", model, "\" has no worker"));
}

Dispatcher::Dispatcher(const DispatchOptions& options) : impl_(std::make_unique<Impl>(options)) {}

Dispatcher::~Dispatcher() = default;

int Dispatcher::Window(int max_num_seqs) { return max_num_seqs + std::max(1, max_num_seqs / 8); }

void Dispatcher::AddWorker(WorkerId id, std::string address, const v1::Hello& hello,
                           TimePoint now) {
  CHECK(hello.max_num_seqs() > 0 && hello.block_size() > 0 && hello.num_blocks() > 0);
  const auto [entry, is_new_model] = impl_->state.pools.try_emplace(hello.model().name());
  Pool& pool = entry->second;
  if (is_new_model) {
    pool.model = entry->first;
    pool.placer = Placer(impl_->options.routing);
  }
  CHECK(!impl_->state.workers.contains(id));
  Worker& worker = impl_->state.workers[id];
  worker = {.id = id, .address = std::move(address), .hello = hello, .pool = &pool};
  // Clearing would keep the megabytes allocated.
  delete worker.hello.mutable_model()->release_text();
  worker.SetAdapters(hello.adapters());

  pool.workers.push_back(&worker);
  pool.worker_ids.push_back(id);
  ++pool.num_serving;
  pool.closing_time.reset();
  pool.num_blocks += hello.num_blocks();
  pool.index.AddWorker(id, HashScheme::Of(hello));
  impl_->Hear(id, now);
  impl_->planner.Notice(worker);
}

void Dispatcher::RemoveWorker(WorkerId id, const absl::Status& status, TimePoint now) {
  impl_->Lose(impl_->state.workers.at(id), Loss::kStreamEnded, status, now);
}

std::vector<Progress> Dispatcher::ApplyReport(WorkerId id, const v1::Report& report,
                                              TimePoint now) {
  Worker& worker = impl_->Hear(id, now);
  std::vector<Progress> progress;
  progress.reserve(report.outputs_size());
  for (const v1::SequenceOutput& output : report.outputs()) {
    const auto found = worker.sequences.find(output.sequence_id());
    if (found == worker.sequences.end()) continue;
    Request& request = *found->second.request;
    const int choice = found->second.choice;
    progress.push_back({request.id, choice, &output});
    if (output.has_admission()) impl_->planner.NoteFirstToken(request, output.admission(), now);
    impl_->state.AddOutput(worker, found->second, output);
    if (output.finish_reason() != v1::FINISH_REASON_UNSPECIFIED || output.has_error()) {
      impl_->EndChoice(request, choice, /*tell_worker=*/false);
    }
  }

  if (report.has_load()) {
    // Messages still under way make this inexact until the next report, which they cause.
    const v1::Load& load = report.load();
    const int num_own = static_cast<int>(worker.sequences.size());
    worker.num_foreign = std::max(0, load.num_running() + load.num_waiting() - num_own);
    worker.pool->num_used_blocks += load.num_used_blocks() - worker.load.num_used_blocks();
    worker.load = load;
    worker.unreported_tokens = 0;
  }
  for (const v1::CacheEvent& event : report.cache_events()) {
    if (const absl::Status status = worker.pool->index.Apply(id, event); !status.ok()) {
      impl_->state.decisions.warnings.push_back(
          absl::StrCat("Worker ", worker.address, " sent a bad cache event: ", status.message()));
    }
  }
  if (!report.transport().empty()) worker.transport = report.transport();
  if (report.has_adapters()) worker.SetAdapters(report.adapters());
  if (report.draining()) impl_->BeginDrain(worker, now);
  for (const v1::FetchResult& result : report.fetch_results()) {
    impl_->planner.NoteFetch(worker, result, now);
    impl_->handoffs.ApplyResult(worker, result, now);
  }
  impl_->planner.Notice(worker);
  return progress;
}

void Dispatcher::ApplyPong(WorkerId id, TimePoint now) { impl_->Hear(id, now); }

void Dispatcher::Drain(WorkerId id, TimePoint now) {
  Worker& worker = impl_->state.workers.at(id);
  impl_->state.NewMessage(worker).set_drain(true);
  impl_->BeginDrain(worker, now);
}

absl::Status Dispatcher::Reserve(std::string_view model) {
  const auto found = impl_->state.pools.find(model);
  if (found == impl_->state.pools.end() || !found->second.open()) return NoWorkerError(model);
  Pool& pool = found->second;

  // Room in the workers counts too, or a burst would be refused while they stand idle.
  const int limit = impl_->options.max_queued_requests;
  int64_t excess = int64_t{pool.num_reserved} + pool.num_waiting() - limit;
  for (const Worker* worker : pool.workers) {
    if (excess < 0) break;
    if (worker->draining) continue;
    excess -= std::max(0, Window(worker->hello.max_num_seqs()) - worker->num_own());
  }
  if (excess >= 0) {
    return absl::ResourceExhaustedError(absl::StrCat("the queue of model \"", model, "\" is full (",
                                                     limit, " requests); try again later"));
  }
  ++pool.num_reserved;
  return absl::OkStatus();
}

void Dispatcher::Release(std::string_view model) {
  Pool& pool = impl_->PoolOf(model);
  CHECK_GT(pool.num_reserved, 0);
  --pool.num_reserved;
}

void Dispatcher::Enqueue(RequestId id, std::string_view model, Job job, TimePoint now) {
  CHECK_GT(job.num_choices, 0);
  Release(model);
  Pool& pool = impl_->PoolOf(model);
  if (job.hashed_prompt.num_tokens() == 0) {
    job.hashed_prompt =
        HashedPrompt(job.submit.token_ids(), job.submit.cache_salt(), job.submit.adapter_digest());
  }
  CHECK_EQ(job.hashed_prompt.num_tokens(), job.submit.token_ids_size());
  pool.queue.Push(id, job.submit.priority(), job.caller);
  Request request{.id = id,
                  .pool = &pool,
                  .submit = std::move(job.submit),
                  .prompt = std::move(job.hashed_prompt),
                  .choices = std::vector<Choice>(job.num_choices),
                  .num_unfinished = job.num_choices,
                  .waiting_since = now};
  CHECK(impl_->state.requests.emplace(id, std::move(request)).second);
}

void Dispatcher::Cancel(RequestId id) {
  const auto found = impl_->state.requests.find(id);
  if (found != impl_->state.requests.end()) impl_->Cancel(found->second);
}

void Dispatcher::CancelChoice(RequestId id, int choice) {
  const auto found = impl_->state.requests.find(id);
  if (found == impl_->state.requests.end()) return;
  impl_->EndChoice(found->second, choice, /*tell_worker=*/true);
}

void Dispatcher::FailRequests(std::string_view model, const absl::Status& status) {
  // Sorted, since a hash map's order differs from run to run.
  std::set<RequestId> ids;
  for (const auto& [id, request] : impl_->state.requests) {
    if (request.pool->model == model) ids.insert(id);
  }
  for (const RequestId id : ids) impl_->Fail(impl_->state.requests.at(id), status);
}

Decisions Dispatcher::Dispatch(TimePoint now) {
  // First, or a ping that is only now due would make a destination look unresponsive.
  impl_->handoffs.Expire(now);
  impl_->CheckHealth(now);
  for (auto& [model, pool] : impl_->state.pools) impl_->CheckOutage(pool, now);
  impl_->planner.Plan(now);
  return std::exchange(impl_->state.decisions, {});
}

std::optional<TimePoint> Dispatcher::next_deadline() const {
  std::optional<TimePoint> earliest = impl_->health.next_deadline();
  const auto consider = [&earliest](std::optional<TimePoint> time) {
    if (time.has_value() && (!earliest.has_value() || *time < *earliest)) earliest = time;
  };
  consider(impl_->handoffs.next_deadline());
  for (const auto& [model, pool] : impl_->state.pools) consider(pool.closing_time);
  return earliest;
}

std::vector<HashScheme> Dispatcher::HashSchemes(std::string_view model) const {
  std::vector<HashScheme> schemes;
  const auto found = impl_->state.pools.find(model);
  if (found == impl_->state.pools.end() || impl_->options.routing != RoutingPolicy::kCacheAware) {
    return schemes;
  }
  for (const auto& [scheme, num_workers] : found->second.index.schemes()) schemes.push_back(scheme);
  return schemes;
}

PoolStats Dispatcher::stats(std::string_view model) const {
  const auto found = impl_->state.pools.find(model);
  if (found == impl_->state.pools.end()) return {};
  const Pool& pool = found->second;
  return {.num_workers = static_cast<int>(pool.workers.size()),
          .num_blocks = pool.num_blocks,
          .num_used_blocks = pool.num_used_blocks,
          .num_serving = pool.num_serving,
          .open = pool.open()};
}

v1::ClusterStatus Dispatcher::status() const {
  v1::ClusterStatus status;
  for (const auto& [model, pool] : impl_->state.pools) {
    status.set_num_queued_requests(status.num_queued_requests() + pool.num_waiting());
    std::vector<Worker*> workers = pool.workers;
    std::ranges::sort(workers, {},
                      [](const Worker* worker) { return std::tie(worker->address, worker->id); });
    for (const Worker* worker : workers) {
      const v1::Hello& hello = worker->hello;
      v1::WorkerStatus& entry = *status.add_workers();
      entry.set_worker_id(hello.worker_id());
      entry.set_address(worker->address);
      entry.set_model(model);
      entry.set_role(hello.role());
      entry.set_device(hello.device());
      entry.set_draining(worker->draining);
      entry.set_deterministic(hello.deterministic());
      *entry.mutable_load() = worker->load;
      entry.set_max_num_seqs(hello.max_num_seqs());
      entry.set_block_size(hello.block_size());
      entry.set_num_blocks(hello.num_blocks());
      entry.set_num_host_blocks(hello.num_host_blocks());
      entry.set_num_cached_blocks(pool.index.num_blocks(worker->id));
      entry.set_transport(worker->transport);
      *entry.mutable_adapters() = hello.adapters().adapters();
    }
  }
  return status;
}

int Dispatcher::num_requests() const { return static_cast<int>(impl_->state.requests.size()); }

int Dispatcher::num_handoffs() const { return impl_->handoffs.size(); }

void Dispatcher::CheckInvariants() const {
  impl_->state.CheckInvariants();
  impl_->handoffs.CheckInvariants();
}

}  // namespace baton
