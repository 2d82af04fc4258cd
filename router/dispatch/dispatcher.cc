#include "router/dispatch/dispatcher.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace baton {

absl::Status NoWorkerError(std::string_view model) {
  return absl::UnavailableError(absl::StrCat("model \"", model, "\" has no worker"));
}

int Dispatcher::Window(int max_num_seqs) { return max_num_seqs + std::max(1, max_num_seqs / 8); }

void Dispatcher::AddWorker(WorkerId id, const v1::Hello& hello) {
  CHECK_GT(hello.max_num_seqs(), 0);
  Pool& pool = pools_[hello.model().name()];
  Worker worker{
      .pool = &pool, .max_num_seqs = hello.max_num_seqs(), .num_blocks = hello.num_blocks()};
  CHECK(workers_.emplace(id, std::move(worker)).second);
  pool.workers.push_back(id);
  pool.num_blocks += hello.num_blocks();
}

void Dispatcher::RemoveWorker(WorkerId id, const absl::Status& status) {
  const auto node = workers_.extract(id);
  CHECK(!node.empty());
  const Worker& worker = node.mapped();
  Pool& pool = *worker.pool;
  std::erase(pool.workers, id);
  pool.num_blocks -= worker.num_blocks;
  pool.num_used_blocks -= worker.num_used_blocks;
  std::erase_if(decisions_.messages,
                [id](const Decisions::Message& message) { return message.worker == id; });

  // Sorted, since a hash map's order differs from run to run.
  std::set<RequestId> lost;
  for (const auto& [sequence_id, sequence] : worker.sequences) lost.insert(sequence.request);
  for (const RequestId request : lost) Fail(request, status);

  if (pool.workers.empty()) {
    for (const auto& [ticket, request] : pool.queue) Fail(request, status);
    pool.queue.clear();
  }
}

absl::Status Dispatcher::Reserve(std::string_view model) {
  const auto found = pools_.find(model);
  if (found == pools_.end() || found->second.workers.empty()) return NoWorkerError(model);
  Pool& pool = found->second;

  // Room in the workers counts too, or a burst would be refused while they stand idle.
  int64_t excess = pool.num_reserved + std::ssize(pool.queue) - max_queued_requests_;
  for (const WorkerId id : pool.workers) {
    if (excess < 0) break;
    const Worker& worker = workers_.at(id);
    excess -= std::max(0, Window(worker.max_num_seqs) - worker.num_own());
  }
  if (excess >= 0) {
    return absl::ResourceExhaustedError(absl::StrCat("the queue of model \"", model, "\" is full (",
                                                     max_queued_requests_,
                                                     " requests); try again later"));
  }
  ++pool.num_reserved;
  return absl::OkStatus();
}

void Dispatcher::Release(std::string_view model) {
  Pool& pool = PoolOf(model);
  CHECK_GT(pool.num_reserved, 0);
  --pool.num_reserved;
}

void Dispatcher::Enqueue(RequestId id, std::string_view model, Job job, TimePoint now) {
  CHECK_GT(job.num_choices, 0);
  Release(model);
  Pool& pool = PoolOf(model);
  if (pool.workers.empty()) {
    decisions_.failures.push_back({id, NoWorkerError(model)});
    return;
  }
  const uint64_t ticket = next_ticket_++;
  Request request{.pool = &pool,
                  .submit = std::move(job.submit),
                  .choices = std::vector<Choice>(job.num_choices),
                  .ticket = ticket,
                  .enqueue_time = now};
  CHECK(requests_.emplace(id, std::move(request)).second);
  pool.queue.emplace(ticket, id);
}

void Dispatcher::Cancel(RequestId id) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  const Request& request = found->second;
  if (request.worker.has_value()) {
    v1::RouterMessage message;
    for (const Choice& choice : request.choices) {
      if (!choice.sequence_id.has_value()) continue;
      message.add_cancels(*choice.sequence_id);
      workers_.at(*request.worker).sequences.erase(*choice.sequence_id);
    }
    decisions_.messages.push_back({*request.worker, std::move(message)});
  } else {
    request.pool->queue.erase(request.ticket);
  }
  requests_.erase(found);
}

void Dispatcher::CancelChoice(RequestId id, int choice) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  const Request& request = found->second;
  CHECK(request.worker.has_value());
  const std::optional<uint64_t> sequence_id = request.choices.at(choice).sequence_id;
  if (!sequence_id.has_value()) return;
  v1::RouterMessage message;
  message.add_cancels(*sequence_id);
  decisions_.messages.push_back({*request.worker, std::move(message)});
  EndChoice(id, choice);
}

std::vector<Progress> Dispatcher::ApplyReport(WorkerId id, const v1::Report& report) {
  Worker& worker = workers_.at(id);
  std::vector<Progress> progress;
  progress.reserve(report.outputs_size());
  for (const v1::SequenceOutput& output : report.outputs()) {
    const auto found = worker.sequences.find(output.sequence_id());
    if (found == worker.sequences.end()) continue;
    const Sequence sequence = found->second;
    progress.push_back({sequence.request, sequence.choice, &output});
    if (output.finish_reason() != v1::FINISH_REASON_UNSPECIFIED || output.has_error()) {
      EndChoice(sequence.request, sequence.choice);
    } else {
      auto& tokens = requests_.at(sequence.request).choices[sequence.choice].output_token_ids;
      tokens.insert(tokens.end(), output.token_ids().begin(), output.token_ids().end());
    }
  }

  if (report.has_load()) {
    // Messages still under way make this inexact until the next report, which they cause.
    const v1::Load& load = report.load();
    worker.num_foreign = std::max(0, load.num_running() + load.num_waiting() - worker.num_own());
    worker.pool->num_used_blocks += load.num_used_blocks() - worker.num_used_blocks;
    worker.num_used_blocks = load.num_used_blocks();
  }
  return progress;
}

Decisions Dispatcher::Dispatch(TimePoint now) {
  for (auto& [model, pool] : pools_) {
    while (!pool.queue.empty()) {
      const std::optional<WorkerId> worker = ChooseWorker(pool);
      if (!worker.has_value()) break;
      Place(pool.queue.begin()->second, *worker, now);
      pool.queue.erase(pool.queue.begin());
    }
  }
  return std::exchange(decisions_, {});
}

PoolStats Dispatcher::stats(std::string_view model) const {
  const auto found = pools_.find(model);
  if (found == pools_.end()) return {};
  const Pool& pool = found->second;
  return {.num_workers = static_cast<int>(pool.workers.size()),
          .num_blocks = pool.num_blocks,
          .num_used_blocks = pool.num_used_blocks};
}

Dispatcher::Pool& Dispatcher::PoolOf(std::string_view model) {
  const auto found = pools_.find(model);
  CHECK(found != pools_.end()) << model;
  return found->second;
}

// The least loaded worker for its size, or none if that one's window is full: every other is then
// busier still, so the request is better off waiting here.
//
// Only the router's own sequences fill a window, so a busy peer cannot starve it. Any room at all
// admits a request, whatever its number of choices, so a wide one neither waits for ever nor idles
// the worker while it holds up the queue.
std::optional<WorkerId> Dispatcher::ChooseWorker(const Pool& pool) const {
  const auto load = [this](WorkerId id) {
    const Worker& worker = workers_.at(id);
    return static_cast<double>(worker.num_own() + worker.num_foreign) / Window(worker.max_num_seqs);
  };
  const WorkerId best = *std::ranges::min_element(pool.workers, {}, load);
  const Worker& worker = workers_.at(best);
  if (worker.num_own() >= Window(worker.max_num_seqs)) return std::nullopt;
  return best;
}

void Dispatcher::Place(RequestId id, WorkerId worker_id, TimePoint now) {
  Request& request = requests_.at(id);
  Worker& worker = workers_.at(worker_id);
  v1::RouterMessage message;
  for (int index = 0; index < std::ssize(request.choices); ++index) {
    Choice& choice = request.choices[index];
    choice.sequence_id = next_sequence_id_++;
    worker.sequences.emplace(*choice.sequence_id, Sequence{id, index});
    ++request.num_running_choices;

    v1::Submit& submit = *message.add_submits();
    submit = request.submit;
    submit.set_sequence_id(*choice.sequence_id);
    submit.mutable_sampler()->set_choice(index);
    submit.mutable_token_ids()->Add(choice.output_token_ids.begin(), choice.output_token_ids.end());
  }
  request.worker = worker_id;
  decisions_.messages.push_back({worker_id, std::move(message)});
  decisions_.placements.push_back({id, now - request.enqueue_time});
}

void Dispatcher::EndChoice(RequestId id, int choice) {
  Request& request = requests_.at(id);
  std::optional<uint64_t>& sequence_id = request.choices[choice].sequence_id;
  workers_.at(*request.worker).sequences.erase(*sequence_id);
  sequence_id.reset();
  if (--request.num_running_choices == 0) requests_.erase(id);
}

void Dispatcher::Fail(RequestId id, const absl::Status& status) {
  requests_.erase(id);
  decisions_.failures.push_back({id, status});
}

}  // namespace baton
