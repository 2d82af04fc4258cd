#include "worker/engine/session_table.h"

#include <cmath>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// Stands for a probability of zero, as in OpenAI's API. JSON has no infinity.
constexpr float kLowestLogprob = -9999;

float Finite(float logprob) { return std::isfinite(logprob) ? logprob : kLowestLogprob; }

void AddLogprobs(const SampleResult& result, int num_top, v1::SequenceOutput& output) {
  v1::SampledLogprobs& logprobs = *output.add_logprobs();
  logprobs.set_logprob(Finite(result.logprob));
  for (int rank = 0; rank < num_top; ++rank) {
    logprobs.add_top_token_ids(result.top_tokens[rank]);
    logprobs.add_top_logprobs(Finite(result.top_logprobs[rank]));
  }
}

}  // namespace

void SessionTable::Apply(const Mail& mail) {
  Session& session = sessions_[mail.sender];
  for (const v1::Submit& submit : mail.message.submits()) Submit(session, submit, mail.posted);
  for (const uint64_t router_id : mail.message.cancels()) Cancel(session, router_id);
  if (!mail.closes_session) return;
  for (const auto& [router_id, id] : session.sequences) {
    scheduler_.Cancel(id);
    routes_.erase(id);
  }
  sessions_.erase(mail.sender);
}

void SessionTable::Submit(Session& session, const v1::Submit& submit,
                          std::chrono::steady_clock::time_point posted) {
  const uint64_t router_id = submit.sequence_id();
  // An error is the last word on an id, so a duplicate also ends the sequence that had it.
  absl::StatusOr<SequenceRequest> request =
      Cancel(session, router_id)
          ? absl::InvalidArgumentError(absl::StrCat("sequence_id ", router_id, " is in use"))
          : ParseSubmit(submit, model_);
  if (!request.ok()) {
    v1::SequenceOutput& output = *session.report.add_outputs();
    output.set_sequence_id(router_id);
    output.mutable_error()->set_code(request.status().raw_code());
    output.mutable_error()->set_message(request.status().message());
    return;
  }
  const int num_logprobs = request->sampling.num_logprobs;
  const SequenceId id = scheduler_.Submit(*std::move(request));
  session.sequences[router_id] = id;
  routes_[id] = {.session = &session,
                 .router_id = router_id,
                 .num_logprobs = num_logprobs,
                 .queued_since = posted};
}

bool SessionTable::Cancel(Session& session, uint64_t router_id) {
  const auto node = session.sequences.extract(router_id);
  if (!node) return false;
  scheduler_.Cancel(node.mapped());
  routes_.erase(node.mapped());
  return true;
}

void SessionTable::OnPlanned(const StepPlan& plan) {
  for (const StepEntry& entry : plan.entries) {
    if (!entry.admitted) continue;
    Route& route = routes_.at(entry.sequence->id);
    if (!route.queued_since) continue;
    const std::chrono::duration<double> queued =
        std::chrono::steady_clock::now() - *route.queued_since;
    route.queued_since.reset();
    route.admission = v1::Admission();
    route.admission->set_cached_tokens(entry.sequence->num_cached_tokens);
    route.admission->set_queue_seconds(queued.count());
  }
}

void SessionTable::OnCommitted(std::span<const TokenOutput> outputs,
                               std::span<const SampleResult> results) {
  for (const TokenOutput& token : outputs) {
    Route& route = routes_.at(token.id);
    const SampleResult& result = results[token.sample_index];
    v1::SequenceOutput& output = *route.session->report.add_outputs();
    output.set_sequence_id(route.router_id);
    output.add_token_ids(result.token);
    if (route.num_logprobs >= 0) AddLogprobs(result, route.num_logprobs, output);
    if (route.admission) *output.mutable_admission() = *std::exchange(route.admission, {});
    if (token.finish == Finish::kNone) continue;
    output.set_finish_reason(token.finish == Finish::kStop ? v1::FINISH_REASON_STOP
                                                           : v1::FINISH_REASON_LENGTH);
    route.session->sequences.erase(route.router_id);
    routes_.erase(token.id);
  }
}

void SessionTable::SendReports() {
  const Load load = {scheduler_.num_running(), scheduler_.num_waiting(),
                     scheduler_.num_used_blocks()};
  for (auto& [sink, session] : sessions_) {
    if (session.report.outputs().empty() && session.reported_load == load) continue;
    session.reported_load = load;
    v1::Load& reported = *session.report.mutable_load();
    reported.set_num_running(load.num_running);
    reported.set_num_waiting(load.num_waiting);
    reported.set_num_used_blocks(load.num_used_blocks);
    sink->Send(std::exchange(session.report, {}));
  }
}

}  // namespace baton
