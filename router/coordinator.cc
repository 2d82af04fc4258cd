#include "router/coordinator.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "router/output_grammar.h"

namespace baton {
namespace {

class NullObserver final : public Observer {
 public:
  void OnFirstToken(std::string_view, const FirstTokenStats&) override {}
  void OnStep(std::string_view, int, std::span<const double>) override {}
  void OnRequestEnd(std::string_view, const RequestStats&) override {}
  void OnGauges(std::string_view, const ModelGauges&) override {}
  void OnFailover(std::string_view) override {}
  void OnHandoff(std::string_view, const HandoffStats&) override {}
};

Observer& ObserverOf(const RouterOptions& options) {
  static absl::NoDestructor<NullObserver> nobody;
  return options.observer != nullptr ? *options.observer : *nobody;
}

bool HasGrammar(const v1::RouterMessage& message) {
  return std::ranges::any_of(message.submits(), [](const v1::Submit& submit) {
    return !submit.sampler().grammar().empty();
  });
}

absl::Status CallerLeft() { return absl::CancelledError("the request was cancelled"); }

}  // namespace

Coordinator::Coordinator(const RouterOptions& options)
    : observer_(ObserverOf(options)),
      on_request_end_(options.on_request_end),
      max_stream_buffer_bytes_(options.max_stream_buffer_bytes),
      dispatcher_(options.dispatch) {}

void Coordinator::AddWorker(WorkerId id, std::string address, const v1::Hello& hello,
                            std::shared_ptr<const ServedModel> model,
                            std::shared_ptr<WorkerChannel> channel, TimePoint now) {
  dispatcher_.AddWorker(id, std::move(address), hello, now);
  workers_.emplace(id, Worker{std::move(model), std::move(channel)});
  gauges_.try_emplace(hello.model().name());
}

void Coordinator::RemoveWorker(WorkerId id, const absl::Status& status, TimePoint now) {
  dispatcher_.RemoveWorker(id, status, now);
  workers_.erase(id);
}

void Coordinator::ApplyReport(WorkerId id, const v1::Report& report, TimePoint now) {
  const std::vector<Progress> advanced = dispatcher_.ApplyReport(id, report, now);
  StepStats step;
  step.output_gaps.reserve(advanced.size());
  std::vector<RequestId> requests;
  requests.reserve(advanced.size());
  for (const Progress& progress : advanced) {
    if (const auto request = Advance(progress, now, step)) requests.push_back(*request);
  }
  if (step.generated_tokens > 0) {
    observer_.OnStep(workers_.at(id).model->name(), step.generated_tokens, step.output_gaps);
  }
  // A second pass, since a request may have several choices in one step.
  for (const RequestId request : requests) {
    const auto found = requests_.find(request);
    if (found == requests_.end()) continue;
    if (ActiveRequest& active = *found->second.active; active.finished()) {
      End(request, active.outcome(), active.TakeDelta(), now);
    } else {
      advanced_.push_back(request);
    }
  }
}

void Coordinator::PublishDeltas(TimePoint now) {
  for (const RequestId id : advanced_) {
    const auto found = requests_.find(id);
    if (found == requests_.end() || PushDelta(*found->second.active)) continue;
    End(id, Outcome::kAbort,
        absl::ResourceExhaustedError(absl::StrCat(
            "the client left more than ", max_stream_buffer_bytes_, " bytes of the stream unread")),
        now);
  }
  advanced_.clear();
}

void Coordinator::Reject(const Arrival& arrival, std::string_view model, absl::Status status,
                         TimePoint now) {
  EndUnstarted(arrival, model, Outcome::kRejected, std::move(status), now);
}

void Coordinator::CountRejection(absl::StatusCode code, std::string request_id) {
  ReportEnd("", {.outcome = Outcome::kRejected, .code = code, .request_id = std::move(request_id)});
}

bool Coordinator::Admit(const Arrival& arrival, const ServedModel& model, TimePoint now) {
  if (absl::Status status = dispatcher_.Reserve(model.name()); !status.ok()) {
    EndUnstarted(arrival, model.name(), Outcome::kRejected, std::move(status), now);
    return false;
  }
  ++gauges_.at(model.name()).current.num_waiting;
  return true;
}

void Coordinator::Start(Arrival arrival, std::shared_ptr<const ServedModel> model,
                        absl::StatusOr<PreparedRequest> prepared, TimePoint now) {
  const std::string& name = model->name();
  const bool cancelled = arrival.buffer->cancelled();
  if (cancelled || !prepared.ok()) {
    dispatcher_.Release(name);
    --gauges_.at(name).current.num_waiting;
    EndUnstarted(arrival, name, cancelled ? Outcome::kAbort : Outcome::kRejected,
                 cancelled ? CallerLeft() : prepared.status(), now);
    return;
  }

  const RequestId id = arrival.id;
  std::vector<TokenizedPrompt> prompts;
  for (const PreparedPrompt& prompt : prepared->prompts) {
    const auto& ids = prompt.job.submit.token_ids();
    prompts.push_back(
        {{ids.begin(), ids.end()}, std::string(model->tokenizer().TokenBytes(ids[0]))});
  }
  const std::string& adapter = prepared->adapter_name;
  arrival.buffer->Open(std::move(prepared->id), adapter.empty() ? name : adapter,
                       std::move(prompts));
  requests_[id].active = std::make_unique<ActiveRequest>(
      std::move(arrival), model, std::move(prepared->prompts), std::move(prepared->reply));
  EnqueueDueJob(id, now);
}

void Coordinator::Cancel(RequestId id, TimePoint now) {
  if (requests_.contains(id)) End(id, Outcome::kAbort, CallerLeft(), now);
}

void Coordinator::FailRequests(std::string_view model, const absl::Status& status, TimePoint now) {
  dispatcher_.FailRequests(model, status);
  // The dispatcher may have no job of these.
  for (const RequestId id : std::set(backlog_)) {
    if (requests_.at(id).active->model().name() == model) End(id, Outcome::kError, status, now);
  }
}

std::vector<Decisions::Drop> Coordinator::Decide(TimePoint now) {
  std::vector<Decisions::Drop> drops;
  EnqueueBacklog(now);
  for (bool again = true; again;) {
    Decisions decisions = dispatcher_.Dispatch(now);
    CarryOut(decisions, now);
    drops.insert(drops.end(), decisions.drops.begin(), decisions.drops.end());
    // A job's failure has cancelled the other jobs of its request, and workers must be told.
    again = EnqueueBacklog(now) || !decisions.failures.empty();
  }
  return drops;
}

void Coordinator::Announce() {
  ReportGauges();
  for (auto& [buffer, last_output] : endings_) {
    if (last_output.ok()) {
      buffer->Finish(*std::move(last_output));
    } else {
      buffer->Fail(last_output.status());
    }
  }
  endings_.clear();
}

bool Coordinator::idle() const {
  return std::ranges::all_of(gauges_, [](const auto& entry) {
    return entry.second.current.num_waiting + entry.second.current.num_running == 0;
  });
}

void Coordinator::EnqueueDueJob(RequestId id, TimePoint now) {
  OpenRequest& request = requests_.at(id);
  DueJob due = request.active->TakeDueJob();
  const JobId job = next_job_id_++;
  request.jobs.insert(job);
  jobs_[job] = {.request = id, .first = due.first, .num_unfinished = due.job.num_choices};
  dispatcher_.Enqueue(job, request.active->model().name(), std::move(due.job), now);
  if (request.active->has_due_job()) {
    backlog_.insert(id);
  } else {
    backlog_.erase(id);
  }
}

bool Coordinator::EnqueueBacklog(TimePoint now) {
  bool changed = false;
  // Of the models whose queues are full.
  std::set<std::string_view> full;
  for (auto next = backlog_.begin(); next != backlog_.end();) {
    const RequestId id = *next++;
    const ActiveRequest& request = *requests_.at(id).active;
    const std::string& model = request.model().name();
    if (full.contains(model)) continue;
    absl::Status status;
    while (request.has_due_job() && (status = dispatcher_.Reserve(model)).ok()) {
      EnqueueDueJob(id, now);
      changed = true;
    }
    if (absl::IsResourceExhausted(status)) {
      full.insert(model);
    } else if (!status.ok()) {
      End(id, Outcome::kError, status, now);
      changed = true;
    }
  }
  return changed;
}

void Coordinator::CarryOut(Decisions& decisions, TimePoint now) {
  for (auto& [id, message] : decisions.messages) {
    Worker& worker = workers_.at(id);
    if (HasGrammar(message) && !std::exchange(worker.has_vocabulary, true)) {
      *message.mutable_vocabulary() = MakeVocabulary(*worker.model);
    }
    worker.channel->Send(std::move(message));
  }
  for (const auto& [job, time_in_queue] : decisions.placements) {
    jobs_.at(job).queue_seconds += ToSeconds(time_in_queue);
  }
  for (const auto& [job, status] : decisions.failures) {
    const auto found = jobs_.find(job);
    if (found != jobs_.end()) End(found->second.request, Outcome::kError, status, now);
  }
  for (const std::string& model : decisions.failovers) observer_.OnFailover(model);
  for (const auto& [model, stats] : decisions.handoffs) observer_.OnHandoff(model, stats);
  for (const std::string& warning : decisions.warnings) LOG(WARNING) << warning;
  for (const Decisions::Drop& drop : decisions.drops) workers_.erase(drop.worker);
}

std::optional<RequestId> Coordinator::Advance(const Progress& progress, TimePoint now,
                                              StepStats& step) {
  const auto found = jobs_.find(progress.request);
  // Another of the request's sequences failed earlier in this report.
  if (found == jobs_.end()) return std::nullopt;
  OpenJob& job = found->second;
  const RequestId id = job.request;
  OpenRequest& open = requests_.at(id);
  ActiveRequest& request = *open.active;
  const SequenceIndex index{job.first.prompt, job.first.candidate + progress.choice};
  if (absl::Status status = request.CheckOutput(index, *progress.output); !status.ok()) {
    End(id, Outcome::kError, std::move(status), now);
    return std::nullopt;
  }

  const bool was_waiting = !request.first_token().has_value();
  const bool had_started = request.all_prompts_started();
  if (request.Advance(index, *progress.output, job.queue_seconds, now, step)) {
    dispatcher_.CancelChoice(progress.request, progress.choice);
    if (--job.num_unfinished == 0) {
      open.jobs.erase(progress.request);
      jobs_.erase(found);
    }
    if (request.has_due_job()) backlog_.insert(id);
  }
  if (was_waiting) {
    ModelGauges& gauges = gauges_.at(request.model().name()).current;
    --gauges.num_waiting;
    ++gauges.num_running;
  }
  if (!had_started && request.all_prompts_started()) {
    observer_.OnFirstToken(request.model().name(), *request.first_token());
  }
  return id;
}

bool Coordinator::PushDelta(ActiveRequest& request) {
  if (request.arrival().delivery == Delivery::kWhole || !request.has_delta()) return true;
  return request.arrival().buffer->Push(request.TakeDelta());
}

void Coordinator::End(RequestId id, Outcome outcome, absl::StatusOr<v1::Completion> last_output,
                      TimePoint now) {
  const auto node = requests_.extract(id);
  ActiveRequest& request = *node.mapped().active;
  // What came before an error is still the client's.
  if (!last_output.ok() && !request.finished()) PushDelta(request);
  for (const JobId job : node.mapped().jobs) {
    dispatcher_.Cancel(job);
    jobs_.erase(job);
  }
  backlog_.erase(id);
  if (request.first_token().has_value() && !request.all_prompts_started()) {
    observer_.OnFirstToken(request.model().name(), *request.first_token());
  }
  ModelGauges& gauges = gauges_.at(request.model().name()).current;
  --(request.first_token().has_value() ? gauges.num_running : gauges.num_waiting);
  ReportEnd(request.model().name(), request.Stats(outcome, last_output.status().code(), now));
  endings_.push_back({request.arrival().buffer, std::move(last_output)});
}

void Coordinator::EndUnstarted(const Arrival& arrival, std::string_view model, Outcome outcome,
                               absl::Status status, TimePoint now) {
  ReportEnd(model, {.outcome = outcome,
                    .end_to_end_time = ToSeconds(now - arrival.time),
                    .code = status.code(),
                    .request_id = arrival.request_id});
  endings_.push_back({arrival.buffer, std::move(status)});
}

void Coordinator::ReportEnd(std::string_view model, const RequestStats& stats) {
  observer_.OnRequestEnd(model, stats);
  if (on_request_end_) on_request_end_(model, stats);
}

void Coordinator::ReportGauges() {
  for (auto& [model, gauges] : gauges_) {
    const PoolStats pool = dispatcher_.stats(model);
    gauges.current.num_workers = pool.num_workers;
    gauges.current.kv_cache_usage =
        pool.num_blocks > 0 ? static_cast<double>(pool.num_used_blocks) / pool.num_blocks : 0;
    if (gauges.current == gauges.reported) continue;
    gauges.reported = gauges.current;
    observer_.OnGauges(model, gauges.current);
  }
}

}  // namespace baton
