#include "router/coordinator.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"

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

absl::Status ToStatus(const v1::SequenceError& error) {
  const auto code = static_cast<absl::StatusCode>(error.code());
  return {code == absl::StatusCode::kOk ? absl::StatusCode::kInternal : code, error.message()};
}

absl::Status CallerLeft() { return absl::CancelledError("the request was cancelled"); }

}  // namespace

Coordinator::Coordinator(const RouterOptions& options)
    : observer_(ObserverOf(options)),
      on_request_end_(options.on_request_end),
      max_stream_buffer_bytes_(options.max_stream_buffer_bytes),
      dispatcher_(options.dispatch) {}

void Coordinator::AddWorker(WorkerId id, std::string address, const v1::Hello& hello,
                            std::shared_ptr<WorkerChannel> channel, TimePoint now) {
  dispatcher_.AddWorker(id, std::move(address), hello, now);
  workers_.emplace(id, Worker{hello.model().name(), std::move(channel)});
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
  for (const Progress& progress : advanced) Advance(progress, now, step);
  if (step.generated_tokens > 0) {
    observer_.OnStep(workers_.at(id).model, step.generated_tokens, step.output_gaps);
  }
  // A second pass, so that a client is woken once a step however many choices it has.
  for (const Progress& progress : advanced) Publish(progress.request, now);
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
  const auto& prompt = prepared->job.submit.token_ids();
  arrival.buffer->Open(std::move(prepared->id), name, {prompt.begin(), prompt.end()});
  requests_.emplace(id, std::make_unique<ActiveRequest>(std::move(arrival), model, prepared->job,
                                                        std::move(prepared->output)));
  dispatcher_.Enqueue(id, name, std::move(prepared->job), now);
}

void Coordinator::Cancel(RequestId id, TimePoint now) {
  if (requests_.contains(id)) End(id, Outcome::kAbort, CallerLeft(), now);
}

std::vector<Decisions::Drop> Coordinator::Decide(TimePoint now) {
  Decisions decisions = dispatcher_.Dispatch(now);
  for (auto& [worker, message] : decisions.messages) {
    workers_.at(worker).channel->Send(std::move(message));
  }
  for (const auto& [id, time_in_queue] : decisions.placements) {
    requests_.at(id)->AddQueueTime(time_in_queue);
  }
  for (const auto& [id, status] : decisions.failures) End(id, Outcome::kError, status, now);
  for (const std::string& model : decisions.failovers) observer_.OnFailover(model);
  for (const auto& [model, stats] : decisions.handoffs) observer_.OnHandoff(model, stats);
  for (const std::string& warning : decisions.warnings) LOG(WARNING) << warning;
  for (const Decisions::Drop& drop : decisions.drops) workers_.erase(drop.worker);
  return std::move(decisions.drops);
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

void Coordinator::Advance(const Progress& progress, TimePoint now, StepStats& step) {
  const auto found = requests_.find(progress.request);
  // Another of its choices failed earlier in this report.
  if (found == requests_.end()) return;
  if (progress.output->has_error()) {
    End(progress.request, Outcome::kError, ToStatus(progress.output->error()), now);
    return;
  }

  ActiveRequest& request = *found->second;
  const bool was_waiting = !request.first_token().has_value();
  if (request.Advance(progress.choice, *progress.output, now, step)) {
    dispatcher_.CancelChoice(progress.request, progress.choice);
  }
  if (was_waiting) {
    ModelGauges& gauges = gauges_.at(request.model().name()).current;
    --gauges.num_waiting;
    ++gauges.num_running;
    observer_.OnFirstToken(request.model().name(), *request.first_token());
  }
}

void Coordinator::Publish(RequestId id, TimePoint now) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  ActiveRequest& request = *found->second;
  if (request.finished()) {
    End(id, request.outcome(), request.TakeDelta(), now);
    return;
  }
  if (request.arrival().delivery == Delivery::kWhole || !request.has_delta()) return;
  if (request.arrival().buffer->Push(request.TakeDelta())) return;
  End(id, Outcome::kAbort,
      absl::ResourceExhaustedError(absl::StrCat(
          "the client left more than ", max_stream_buffer_bytes_, " bytes of the stream unread")),
      now);
}

void Coordinator::End(RequestId id, Outcome outcome, absl::StatusOr<v1::Completion> last_output,
                      TimePoint now) {
  const auto node = requests_.extract(id);
  const ActiveRequest& request = *node.mapped();
  dispatcher_.Cancel(id);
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
