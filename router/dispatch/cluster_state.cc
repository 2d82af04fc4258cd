#include "router/dispatch/cluster_state.h"

#include <algorithm>

#include "absl/log/check.h"
#include "router/dispatch/dispatcher.h"

namespace baton::dispatch {
namespace {

// For a sequence that starts, or leaves without having started.
void EndPrefill(Worker& worker, const Sequence& sequence) {
  --worker.num_unstarted;
  worker.unstarted_tokens -= sequence.prefill_tokens;
  if (worker.trial == sequence.request) worker.trial = nullptr;
  worker.pool->index.Settle(sequence.request->id);
}

void CheckWorker(const Worker& worker) {
  int num_unstarted = 0;
  int64_t unstarted_tokens = 0;
  bool has_trial = false;
  for (const auto& [id, sequence] : worker.sequences) {
    const Choice& choice = sequence.request->choices.at(sequence.choice);
    CHECK(choice.worker == &worker && choice.sequence_id == id && !choice.finished);
    if (sequence.started) continue;
    ++num_unstarted;
    unstarted_tokens += sequence.prefill_tokens;
    has_trial |= sequence.request == worker.trial;
  }
  CHECK_EQ(worker.num_unstarted, num_unstarted);
  CHECK_EQ(worker.unstarted_tokens, unstarted_tokens);
  CHECK_EQ(worker.trial != nullptr, has_trial);
}

void CheckRequest(const Request& request) {
  CHECK_GT(request.num_unfinished, 0);
  CHECK_EQ(request.num_unfinished, std::ranges::count(request.choices, false, &Choice::finished));
  for (const Choice& choice : request.choices) {
    if (choice.worker != nullptr) {
      CHECK(choice.worker->sequences.at(choice.sequence_id).request == &request);
    } else {
      CHECK_EQ(choice.handoff_id, 0);
    }
  }
  // Or nothing would ever place it.
  CHECK(request.num_unplaced() == 0 || request.waiting_since.has_value() ||
        request.handoff_id != 0);
}

}  // namespace

void Worker::SetAdapters(const v1::AdapterList& list) {
  *hello.mutable_adapters() = list;
  adapters.clear();
  for (const v1::AdapterInfo& info : list.adapters()) adapters[info.digest()] |= info.on_device();
}

bool Worker::MustFillSlot(const Request& request) const {
  if (request.submit.adapter_digest().empty()) return false;
  const auto found = adapters.find(request.submit.adapter_digest());
  return found == adapters.end() || !found->second;
}

bool Worker::Fits(const Request& request) const {
  const std::string& adapter = request.submit.adapter_digest();
  if (!adapter.empty() && !adapters.contains(adapter)) return false;
  return request.max_num_tokens() <= std::min<int64_t>(hello.model().max_model_len(), kv_tokens());
}

WorkerView Worker::View() const {
  // A report can cross a Submit, and then counts less than this router knows to be waiting.
  const int64_t prefill_tokens =
      std::max(load.num_prefill_tokens() + unreported_tokens, unstarted_tokens);
  const int64_t held_tokens = int64_t{load.num_used_blocks()} * hello.block_size();
  return {.hello = &hello,
          .role = hello.role(),
          .draining = draining,
          .num_own = num_own(),
          .num_foreign = num_foreign,
          .window = Dispatcher::Window(hello.max_num_seqs()),
          .prefill_tokens = prefill_tokens,
          .kv_tokens = kv_tokens(),
          .used_kv_tokens = held_tokens + unreported_tokens + incoming_tokens};
}

int Request::num_unplaced() const {
  return static_cast<int>(std::ranges::count_if(choices, &Choice::unplaced));
}

int Request::num_tokens(int choice) const {
  return submit.token_ids_size() + static_cast<int>(choices[choice].output_token_ids.size());
}

std::vector<WorkerView> Pool::Views() const {
  std::vector<WorkerView> views;
  views.reserve(workers.size());
  for (const Worker* worker : workers) views.push_back(worker->View());
  return views;
}

v1::RouterMessage& ClusterState::NewMessage(const Worker& worker) {
  decisions.messages.push_back({.worker = worker.id});
  return decisions.messages.back().message;
}

v1::RouterMessage& ClusterState::LastMessage(const Worker& worker) {
  const bool reuse = !decisions.messages.empty() && decisions.messages.back().worker == worker.id;
  return reuse ? decisions.messages.back().message : NewMessage(worker);
}

void ClusterState::SendPing(Worker& worker) {
  if (worker.pinged) return;
  worker.pinged = true;
  NewMessage(worker).set_ping(true);
}

void ClusterState::SendRelease(const Worker& worker, uint64_t fetch_id) {
  LastMessage(worker).add_releases(fetch_id);
}

void ClusterState::StartRequest(Request& request, Worker& worker, int cached_tokens,
                                uint64_t fetch_id) {
  v1::RouterMessage& message = NewMessage(worker);
  for (int choice = 0; choice < std::ssize(request.choices); ++choice) {
    if (!request.choices[choice].unplaced()) continue;
    Submit(request, choice, worker, cached_tokens, fetch_id, message);
    // The others share the first one's prompt.
    fetch_id = 0;
    if (worker.hello.prefix_caching()) cached_tokens = request.submit.token_ids_size();
  }
}

void ClusterState::MoveChoice(Request& request, int choice, Worker& destination, int cached_tokens,
                              uint64_t fetch_id) {
  CancelSequence(request, choice);
  Submit(request, choice, destination, cached_tokens, fetch_id, NewMessage(destination));
}

void ClusterState::Submit(Request& request, int choice, Worker& worker, int cached_tokens,
                          uint64_t fetch_id, v1::RouterMessage& message) {
  Choice& state = request.choices[choice];
  state.worker = &worker;
  state.sequence_id = next_sequence_id_++;
  const int prefill_tokens = std::max(0, request.num_tokens(choice) - cached_tokens);
  worker.sequences.emplace(state.sequence_id, Sequence{&request, choice, fetch_id, prefill_tokens});
  ++worker.num_unstarted;
  worker.unstarted_tokens += prefill_tokens;
  worker.unreported_tokens += prefill_tokens;

  v1::Submit& submit = *message.add_submits();
  submit = request.submit;
  submit.set_sequence_id(state.sequence_id);
  submit.set_fetch_id(fetch_id);
  submit.mutable_sampler()->set_choice(choice);
  if (state.mirostat_mu)
    submit.mutable_sampler()->mutable_chain()->set_mirostat_mu(*state.mirostat_mu);
  submit.mutable_token_ids()->Add(state.output_token_ids.begin(), state.output_token_ids.end());
}

void ClusterState::AddOutput(Worker& worker, Sequence& sequence, const v1::SequenceOutput& output) {
  if (output.token_ids().empty()) return;
  if (!sequence.started) EndPrefill(worker, sequence);
  sequence.started = true;

  Request& request = *sequence.request;
  request.has_output = true;
  request.suspect = false;
  request.strikes = 0;
  Choice& choice = request.choices[sequence.choice];
  if (output.has_mirostat_mu()) choice.mirostat_mu = output.mirostat_mu();
  std::vector<int32_t>& tokens = choice.output_token_ids;
  tokens.insert(tokens.end(), output.token_ids().begin(), output.token_ids().end());
  request.pool->queue.Charge(request.id, output.token_ids_size());
}

void ClusterState::CancelSequence(Request& request, int choice) {
  const Choice& state = request.choices[choice];
  LastMessage(*state.worker).add_cancels(state.sequence_id);
  const Sequence& sequence = state.worker->sequences.at(state.sequence_id);
  // It may still be waiting to take over its lease.
  if (!sequence.started && sequence.fetch_id != 0) SendRelease(*state.worker, sequence.fetch_id);
  ForgetSequence(request, choice);
}

void ClusterState::ForgetSequence(Request& request, int choice) {
  Choice& state = request.choices[choice];
  CHECK_EQ(state.handoff_id, 0);
  const auto node = state.worker->sequences.extract(state.sequence_id);
  if (!node.mapped().started) EndPrefill(*state.worker, node.mapped());
  state.worker = nullptr;
  state.sequence_id = 0;
}

void ClusterState::Requeue(Request& request, TimePoint now) {
  // The end of a prefix fetch starts or requeues every choice that is unplaced by then.
  if (request.waiting_since.has_value() || request.handoff_id != 0) return;
  request.waiting_since = now;
  request.pool->queue.Resume(request.id);
}

void ClusterState::CheckInvariants() const {
  std::map<const Pool*, int> num_waiting;
  for (const auto& [id, worker] : workers) CheckWorker(worker);
  for (const auto& [id, request] : requests) {
    CheckRequest(request);
    if (request.waiting_since.has_value()) ++num_waiting[request.pool];
  }
  for (const auto& [model, pool] : pools) {
    CHECK_EQ(pool.num_waiting(), num_waiting[&pool]);
    CHECK_EQ(pool.num_serving, std::ranges::count(pool.workers, false, &Worker::draining));
    CHECK(std::ranges::equal(pool.workers, pool.worker_ids, {}, &Worker::id));
  }
}

}  // namespace baton::dispatch
