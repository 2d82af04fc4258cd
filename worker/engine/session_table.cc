#include "worker/engine/session_table.h"

#include <algorithm>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "proto/sampler_chain.h"
#include "worker/engine/step_sampling.h"

namespace baton {
namespace {

void WriteLogprobs(const SampleResult& result, int num_top, v1::SampledLogprobs& logprobs) {
  logprobs.set_logprob(FiniteLogprob(result.logprob));
  for (int rank = 0; rank < num_top; ++rank) {
    logprobs.add_top_token_ids(result.top_tokens[rank]);
    logprobs.add_top_logprobs(FiniteLogprob(result.top_logprobs[rank]));
  }
}

// A run of changes of one kind makes one event.
void AddCacheChange(const CacheChange& change, v1::Report& report) {
  auto& events = *report.mutable_cache_events();
  if (events.empty() || events.rbegin()->stored() != change.stored) {
    events.Add()->set_stored(change.stored);
  }
  events.rbegin()->mutable_hashes()->append(change.hash.bytes.begin(), change.hash.bytes.end());
}

}  // namespace

void SessionTable::Apply(SessionId id, const v1::RouterMessage& message, Time now) {
  sessions_.try_emplace(id);
  if (message.drain()) Drain();
  if (message.has_vocabulary()) errands_->SetVocabulary(message.vocabulary());
  for (const v1::AdapterCommand& command : message.adapter_commands()) {
    adapters_.Command(id, command);
  }
  for (const v1::Fetch& fetch : message.fetches()) {
    if (draining_) {
      handoffs_.Refuse({id, fetch.fetch_id()}, absl::UnavailableError("the worker is draining"));
    } else {
      handoffs_.Fetch(id, fetch, now);
    }
  }
  for (const v1::Submit& submit : message.submits()) Park(id, submit, now);
  StartReady();
  for (const v1::Submit& submit : message.submits()) ConsumeLease(id, submit.fetch_id());
  for (const uint64_t router_id : message.cancels()) Cancel({id, router_id});
  for (const uint64_t fetch_id : message.releases()) handoffs_.Release({id, fetch_id});
}

void SessionTable::Close(SessionId id) {
  const auto node = sessions_.extract(id);
  if (!node) return;
  for (const auto& [router_id, sequence] : node.mapped().sequences) {
    scheduler_.Cancel(sequence);
    routes_.erase(sequence);
  }
  std::erase_if(parked_, [id](const Parked& parked) { return parked.key.first == id; });
  handoffs_.ReleaseAll(id);
}

void SessionTable::OnErrandDone(const MatcherMade& made) {
  if (const std::shared_ptr<MatcherSlot> slot = made.slot.lock()) *slot = made.matcher;
  StartReady();
}

void SessionTable::OnErrandDone(const AdapterLoaded& loaded) {
  adapters_.On(loaded);
  StartReady();
}

void SessionTable::Park(SessionId id, const v1::Submit& submit, Time now) {
  const SequenceKey key = {id, submit.sequence_id()};
  // An error is the last word on an id, so a duplicate also ends the sequence that had it.
  absl::StatusOr<SequenceRequest> request =
      Cancel(key)
          ? absl::InvalidArgumentError(absl::StrCat("sequence_id ", key.second, " is in use"))
          : ParseSubmit(submit, model_);
  if (!request.ok()) return ReportError(key, request.status());
  Parked& parked = parked_.emplace_back(key, *std::move(request), submit.fetch_id(), now);
  parked.adapter_digest = submit.adapter_digest();
  if (submit.sampler().grammar().empty()) return;
  parked.matcher = std::make_shared<MatcherSlot>();
  const auto& tokens = submit.token_ids();
  errands_->MakeMatcher({.slot = parked.matcher,
                         .grammar = submit.sampler().grammar(),
                         .output = {tokens.begin() + submit.num_prompt_tokens(), tokens.end()}});
}

bool SessionTable::IsReady(Parked& parked) const {
  std::shared_ptr<const Adapter>& adapter = parked.request.adapter;
  if (!parked.adapter_digest.empty() && adapter == nullptr) {
    adapter = adapters_.Find(parked.adapter_digest);
    if (adapter == nullptr && adapters_.loading()) return false;
  }
  return parked.matcher == nullptr || parked.matcher->has_value();
}

void SessionTable::StartReady() {
  for (auto next = parked_.begin(); next != parked_.end();) {
    const auto parked = next++;
    if (!IsReady(*parked)) continue;
    if (const absl::Status status = Start(*parked); !status.ok()) ReportError(parked->key, status);
    const SessionId session = parked->key.first;
    const uint64_t fetch_id = parked->fetch_id;
    parked_.erase(parked);
    ConsumeLease(session, fetch_id);
  }
}

// The choices of one request may all start from one lease, so it ends after the last of them.
void SessionTable::ConsumeLease(SessionId id, uint64_t fetch_id) {
  const auto names_it = [&](const Parked& parked) {
    return parked.key.first == id && parked.fetch_id == fetch_id;
  };
  if (fetch_id != 0 && std::ranges::none_of(parked_, names_it)) handoffs_.Consume({id, fetch_id});
}

absl::Status SessionTable::Start(Parked& parked) {
  if (!parked.adapter_digest.empty() && parked.request.adapter == nullptr) {
    return absl::NotFoundError("the adapter has been unloaded, or this worker could not load it");
  }
  const auto [session_id, router_id] = parked.key;
  Session& session = sessions_.at(session_id);
  Route route = {.key = parked.key,
                 .session = &session,
                 .num_logprobs = parked.request.sampling.num_logprobs,
                 .num_prompt_logprobs = parked.request.num_prompt_logprobs,
                 .chain = parked.request.chain,
                 .queued_since = parked.since};
  if (parked.matcher != nullptr) {
    ABSL_ASSIGN_OR_RETURN(route.matcher, parked.matcher->value());
  }
  const SequenceId id = scheduler_.Submit(std::move(parked.request),
                                          handoffs_.FindHold({session_id, parked.fetch_id}));
  session.sequences[router_id] = id;
  routes_[id] = std::move(route);
  return absl::OkStatus();
}

bool SessionTable::Cancel(SequenceKey key) {
  const auto node = sessions_.at(key.first).sequences.extract(key.second);
  if (!node) {
    return std::erase_if(parked_, [&](const Parked& parked) { return parked.key == key; }) > 0;
  }
  scheduler_.Cancel(node.mapped());
  routes_.erase(node.mapped());
  return true;
}

void SessionTable::ReportError(SequenceKey key, const absl::Status& status) {
  v1::SequenceOutput& output = *sessions_.at(key.first).report.add_outputs();
  output.set_sequence_id(key.second);
  *output.mutable_error() = ToSequenceError(status);
}

// A matcher that fails here says so again when it is given the token.
void SessionTable::FillMasks(const StepPlan& plan, std::span<uint32_t> masks) {
  const auto write = [&](const StepEntry& entry, std::span<uint32_t> own) {
    const auto route = routes_.find(entry.sequence->id);
    if (route == routes_.end()) return;
    route->second.matcher->FillMasks(plan.DraftOf(entry), own).IgnoreError();
  };
  PackMasks(plan, model_.vocab_size, write, masks);
}

void SessionTable::OnPlanned(const StepPlan& plan, Time now) {
  for (const StepEntry& entry : plan.entries) {
    if (!entry.admitted) continue;
    Route& route = routes_.at(entry.sequence->id);
    if (!route.queued_since) continue;
    const std::chrono::duration<double> queued = now - *route.queued_since;
    route.queued_since.reset();
    route.admission = v1::Admission();
    route.admission->set_cached_tokens(entry.sequence->num_cached_tokens);
    route.admission->set_queue_seconds(queued.count());
  }
}

void SessionTable::OnCommitted(std::span<const TokenOutput> outputs,
                               std::span<const SampleResult> results) {
  handoffs_.StartReady();
  std::optional<SequenceId> previous;
  for (const TokenOutput& token : outputs) {
    const auto found = routes_.find(token.id);
    // Its grammar has refused an earlier token of this step.
    if (found == routes_.end()) continue;
    Route& route = found->second;
    const SampleResult& result = results[token.sample_index];
    if (token.is_of_prompt) {
      WriteLogprobs(result, route.num_prompt_logprobs, *route.prompt_logprobs.Add());
      continue;
    }
    if (route.matcher != nullptr) {
      if (const absl::Status status = route.matcher->Accept(result.token); !status.ok()) {
        ReportError(route.key, status);
        Cancel(route.key);
        continue;
      }
    }
    auto& reported = *route.session->report.mutable_outputs();
    if (std::exchange(previous, token.id) != token.id) reported.Add();
    v1::SequenceOutput& output = *reported.rbegin();
    output.set_sequence_id(route.key.second);
    output.add_token_ids(result.token);
    if (route.num_logprobs >= 0) WriteLogprobs(result, route.num_logprobs, *output.add_logprobs());
    if (route.admission) {
      *output.mutable_admission() = *std::exchange(route.admission, {});
      output.mutable_prompt_logprobs()->Swap(&route.prompt_logprobs);
    }
    if (route.chain != nullptr && route.chain->params.mirostat) {
      route.chain->params.mirostat_mu = result.mirostat_mu;
      output.set_mirostat_mu(result.mirostat_mu);
    }
    if (token.finish == Finish::kNone) continue;
    output.set_finish_reason(token.finish == Finish::kStop ? v1::FINISH_REASON_STOP
                                                           : v1::FINISH_REASON_LENGTH);
    route.session->sequences.erase(route.key.second);
    routes_.erase(token.id);
  }
}

std::vector<std::pair<SessionId, v1::Report>> SessionTable::TakeReports() {
  for (auto& [id, result] : handoffs_.TakeResults()) {
    const auto session = sessions_.find(id);
    if (session != sessions_.end()) *session->second.report.add_fetch_results() = std::move(result);
  }
  for (auto& [id, result] : adapters_.TakeResults()) {
    const auto session = sessions_.find(id);
    if (session == sessions_.end()) continue;
    *session->second.report.add_adapter_results() = std::move(result);
  }
  const int64_t adapter_changes = adapters_.num_changes() + scheduler_.adapter_slots().num_fills();
  const std::vector<CacheChange> changes = scheduler_.TakeCacheChanges();
  const Condition condition = {.num_running = scheduler_.num_running(),
                               .num_waiting = num_waiting(),
                               .num_used_blocks = scheduler_.num_used_blocks(),
                               .num_prefill_tokens = scheduler_.num_prefill_tokens(),
                               .draining = draining_};

  std::vector<std::pair<SessionId, v1::Report>> reports;
  for (auto& [id, session] : sessions_) {
    v1::Report& report = session.report;
    if (session.reported_condition) {
      for (const CacheChange& change : changes) AddCacheChange(change, report);
    } else {
      for (const BlockHash& hash : scheduler_.CacheSnapshot()) AddCacheChange({hash, true}, report);
    }
    if (session.reported_transport != handoffs_.transport()) {
      session.reported_transport = handoffs_.transport();
      report.set_transport(session.reported_transport);
    }
    if (std::exchange(session.reported_adapter_changes, adapter_changes) != adapter_changes) {
      *report.mutable_adapters() = ListAdapters(adapters_.adapters(), scheduler_.adapter_slots());
    }
    const bool has_news = !report.outputs().empty() || !report.cache_events().empty() ||
                          !report.fetch_results().empty() || !report.transport().empty() ||
                          report.has_adapters() || !report.adapter_results().empty();
    if (!has_news && session.reported_condition == condition) continue;
    session.reported_condition = condition;
    v1::Load& load = *report.mutable_load();
    load.set_num_running(condition.num_running);
    load.set_num_waiting(condition.num_waiting);
    load.set_num_used_blocks(condition.num_used_blocks);
    load.set_num_prefill_tokens(condition.num_prefill_tokens);
    report.set_draining(condition.draining);
    reports.emplace_back(id, std::exchange(report, {}));
  }
  return reports;
}

void SessionTable::CheckInvariants() const {
  size_t num_sequences = 0;
  for (const auto& [id, session] : sessions_) {
    for (const auto& [router_id, sequence] : session.sequences) {
      CHECK(routes_.at(sequence).session == &session);
    }
    num_sequences += session.sequences.size();
  }
  CHECK_EQ(num_sequences, routes_.size());
  CHECK_EQ(std::ssize(routes_), scheduler_.num_running() + scheduler_.num_waiting());
  handoffs_.CheckInvariants();
}

}  // namespace baton
