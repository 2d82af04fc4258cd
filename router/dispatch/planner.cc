#include "router/dispatch/planner.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ranges>
#include <vector>

#include "router/dispatch/blame.h"

namespace baton::dispatch {
namespace {

// Shares of a KV cache. Rebalancing starts above the first and fills no peer beyond the second; the
// gap between them keeps a sequence from being sent back.
constexpr double kFullShare = 0.85;
constexpr double kRoomyShare = 0.6;
// A round moves at most this many, and the next waits until reports show what that did.
constexpr int kMovesPerRebalance = 4;
constexpr std::chrono::seconds kRebalanceInterval(1);

// Its sequences wait for blocks, not for a free slot.
bool IsShortOfBlocks(const Worker& worker) {
  const v1::Load& load = worker.load;
  return load.num_waiting() > 0 && load.num_running() < worker.hello.max_num_seqs() &&
         load.num_used_blocks() >= kFullShare * worker.hello.num_blocks();
}

bool AnyServingWorkerFits(const Request& request) {
  return std::ranges::any_of(request.pool->workers, [&request](const Worker* worker) {
    return !worker->draining && worker->Fits(request);
  });
}

// Whether a sequence of the request that has `num_tokens` may move there, room aside.
bool Welcomes(const Worker& worker, HandoffKind kind, const Request& request, int num_tokens) {
  if (worker.trial != nullptr || !worker.Fits(request)) return false;
  if (kind == HandoffKind::kDrain) return true;
  if (worker.hello.role() == v1::ROLE_PREFILL) return false;
  return kind == HandoffKind::kSplit ||
         (worker.load.num_waiting() == 0 &&
          worker.View().used_kv_tokens + num_tokens <= kRoomyShare * worker.kv_tokens());
}

// Those that have started and are not moving yet, oldest first.
std::vector<Sequence> MovableSequences(const Worker& worker) {
  std::vector<Sequence> movable;
  for (const auto& [id, sequence] : worker.sequences) {
    if (sequence.started && sequence.request->choices[sequence.choice].handoff_id == 0) {
      movable.push_back(sequence);
    }
  }
  return movable;
}

// Of the workers that could take a suspect, the one with the fewest bystanders.
std::optional<size_t> ChooseTrial(std::span<const WorkerView> views) {
  std::optional<size_t> best;
  const auto bystanders = [views](size_t i) { return views[i].num_own + views[i].num_foreign; };
  for (size_t i = 0; i < views.size(); ++i) {
    if (!views[i].eligible || views[i].draining || views[i].num_own >= views[i].window) continue;
    if (!best.has_value() || bystanders(i) < bystanders(*best)) best = i;
  }
  return best;
}

}  // namespace

void Planner::Notice(const Worker& worker) {
  if (worker.draining || worker.hello.role() == v1::ROLE_PREFILL || IsShortOfBlocks(worker)) {
    sources_.insert(worker.id);
  } else {
    sources_.erase(worker.id);
  }
}

// Samples shorter than a prefix worth fetching would measure latency, not a rate.
void Planner::NoteFirstToken(const Request& request, const v1::Admission& admission,
                             TimePoint now) {
  const int computed = request.submit.token_ids_size() - admission.cached_tokens();
  if (request.has_output || computed < options_.min_prefix_fetch_tokens) return;
  const std::chrono::duration<double> elapsed = now - request.last_placed;
  request.pool->prefill_tokens.Add(computed, elapsed.count() - admission.queue_seconds(), now);
}

void Planner::NoteFetch(const Worker& worker, const v1::FetchResult& result, TimePoint now) {
  const double num_blocks = result.num_blocks_moved();
  if (num_blocks * worker.hello.block_size() < options_.min_prefix_fetch_tokens) return;
  worker.pool->transfer_bytes.Add(num_blocks * worker.hello.block_bytes(), result.seconds(), now);
}

void Planner::RemoveWorker(WorkerId id) {
  sources_.erase(id);
  last_rebalanced_.erase(id);
}

void Planner::Plan(TimePoint now) {
  for (const WorkerId id : sources_) {
    Worker& worker = state_.workers.at(id);
    if (worker.draining) {
      RecallUnstarted(worker, now);
      MoveAll(HandoffKind::kDrain, worker, now);
    } else if (worker.hello.role() == v1::ROLE_PREFILL) {
      MoveAll(HandoffKind::kSplit, worker, now);
    } else {
      Rebalance(worker, now);
    }
  }
  for (auto& [model, pool] : state_.pools) PlaceWaiting(pool, now);
}

void Planner::PlaceWaiting(Pool& pool, TimePoint now) {
  const auto front = [&]() -> Request& { return state_.requests.at(pool.queue.Front()); };
  while (!pool.queue.empty() && front().resumed) {
    Request& request = front();
    if (request.suspect) {
      pool.suspects.insert(request.id);
    } else if (!Place(request, now)) {
      return;
    }
    pool.queue.Pop();
  }
  // New requests wait meanwhile, or no worker might ever be free for a trial.
  while (!pool.suspects.empty()) {
    if (!Place(state_.requests.at(*pool.suspects.begin()), now)) return;
    pool.suspects.erase(pool.suspects.begin());
  }
  while (!pool.queue.empty()) {
    Request& request = front();
    if (!Place(request, now)) return;
    request.resumed = true;
    pool.queue.Pop();
    pool.queue.Charge(request.id, request.submit.token_ids_size());
  }
}

bool Planner::Place(Request& request, TimePoint now) {
  // The choices that waited have been cancelled.
  if (request.num_unplaced() == 0) {
    request.waiting_since.reset();
    return true;
  }
  Pool& pool = *request.pool;
  // If it fits nowhere, a worker's refusal ends it. Waiting would hold up the queue for ever.
  const bool must_fit = AnyServingWorkerFits(request);
  std::vector<WorkerView> views = pool.Views();
  // A draining worker's sequences move only to free slots, which a long queue would never leave.
  const bool any_draining = pool.num_serving < std::ssize(pool.workers);
  bool any_room = false;
  for (size_t i = 0; i < views.size(); ++i) {
    const Worker& worker = *pool.workers[i];
    if (any_draining) views[i].window = worker.hello.max_num_seqs();
    views[i].eligible = !worker.pinged && KeepsSuspectsApart(worker, request) &&
                        (!must_fit || worker.Fits(request));
    views[i].must_fill_slot = worker.MustFillSlot(request);
    any_room |= views[i].eligible && !worker.draining && views[i].num_own < views[i].window;
  }
  if (!any_room) return false;

  if (request.choices.size() == 1) {
    const int num_known = request.prompt.num_tokens() - request.submit.token_ids_size();
    request.prompt.Append(std::span(request.choices[0].output_token_ids).subspan(num_known));
  }
  const bool cache_aware = options_.routing == RoutingPolicy::kCacheAware;
  if (cache_aware) {
    const std::vector<CachedPrefix> cached = pool.index.Match(request.prompt, pool.worker_ids);
    for (size_t i = 0; i < views.size(); ++i) views[i].cached = cached[i];
  }
  const std::optional<size_t> chosen =
      request.suspect ? ChooseTrial(views) : pool.placer.Place(views, request.prompt.num_tokens());
  if (!chosen.has_value()) return false;

  Worker& worker = *pool.workers[*chosen];
  state_.decisions.placements.push_back({request.id, now - *request.waiting_since});
  request.waiting_since.reset();
  request.last_placed = now;
  if (cache_aware && worker.hello.prefix_caching()) {
    pool.index.Expect(request.id, worker.id, request.prompt);
  }
  if (request.suspect) {
    worker.trial = &request;
  } else if (cache_aware && FetchPrefix(request, views, *chosen, now)) {
    return true;
  }
  state_.StartRequest(request, worker, views[*chosen].cached.expected_tokens);
  return true;
}

bool Planner::FetchPrefix(Request& request, std::span<WorkerView> views, size_t destination,
                          TimePoint now) {
  const int min_tokens = options_.min_prefix_fetch_tokens;
  if (min_tokens == 0) return false;
  const std::vector<Worker*>& workers = request.pool->workers;
  const Worker* refused = nullptr;
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].cached.stored_tokens - views[destination].cached.expected_tokens < min_tokens) {
      continue;
    }
    const Passage passage = handoffs_.PassageBetween(*workers[i], *workers[destination], now);
    if (passage == Passage::kRefused) refused = workers[i];
    if (passage != Passage::kOpen) views[i].cached = {};
  }
  const std::optional<PrefixFetch> fetch =
      ChooseFetch(views, destination,
                  {.min_tokens = min_tokens,
                   .transfer_bytes_per_second = request.pool->transfer_bytes.PerSecond(now),
                   .prefill_tokens_per_second = request.pool->prefill_tokens.PerSecond(now)});
  if (fetch.has_value()) {
    Worker& source = *workers[fetch->source];
    if (handoffs_.PassageBetween(source, *workers[destination], now) != Passage::kOpen) {
      return false;
    }
    handoffs_.FetchPrefix(request, source, *workers[destination], fetch->num_tokens, now);
  } else if (refused != nullptr) {
    handoffs_.CountImpossible(HandoffKind::kPrefixFetch, *refused, *workers[destination]);
  }
  return fetch.has_value();
}

void Planner::RecallUnstarted(Worker& worker, TimePoint now) {
  if (worker.num_unstarted == 0 || worker.pool->num_serving == 0) return;
  std::vector<Sequence> recalled;
  for (const auto& [id, sequence] : worker.sequences) {
    // One that came with its KV is about to start, and can then take that along.
    if (!sequence.started && sequence.fetch_id == 0 && AnyServingWorkerFits(*sequence.request)) {
      recalled.push_back(sequence);
    }
  }
  for (const Sequence& sequence : recalled) {
    state_.CancelSequence(*sequence.request, sequence.choice);
    state_.Requeue(*sequence.request, now);
  }
}

void Planner::MoveAll(HandoffKind kind, Worker& source, TimePoint now) {
  if (source.num_handoffs >= options_.max_handoffs_per_worker) return;
  std::optional<Sequence> stuck;
  for (const Sequence& sequence : MovableSequences(source)) {
    Request& request = *sequence.request;
    // Only a smaller one can find room where another found none.
    if (stuck.has_value() &&
        request.num_tokens(sequence.choice) >= stuck->request->num_tokens(stuck->choice) &&
        request.max_num_tokens() >= stuck->request->max_num_tokens()) {
      continue;
    }
    if (!Move(kind, request, sequence.choice, now)) stuck = sequence;
    if (source.num_handoffs >= options_.max_handoffs_per_worker) return;
  }
}

void Planner::Rebalance(Worker& source, TimePoint now) {
  const auto last = last_rebalanced_.find(source.id);
  if (last != last_rebalanced_.end() && now < last->second + kRebalanceInterval) return;
  // The newest, since the worker would preempt those first.
  const std::vector<Sequence> movable = MovableSequences(source);
  int64_t used_tokens = source.View().used_kv_tokens;
  for (const Sequence& sequence :
       movable | std::views::reverse | std::views::take(kMovesPerRebalance)) {
    if (used_tokens <= kRoomyShare * source.kv_tokens()) return;
    if (!Move(HandoffKind::kRebalance, *sequence.request, sequence.choice, now)) continue;
    used_tokens -= sequence.request->num_tokens(sequence.choice);
    last_rebalanced_[source.id] = now;
  }
}

bool Planner::Move(HandoffKind kind, Request& request, int choice, TimePoint now) {
  const Worker& source = *request.choices[choice].worker;
  const std::vector<Worker*>& workers = request.pool->workers;
  const int num_tokens = request.num_tokens(choice);
  std::vector<WorkerView> views = request.pool->Views();
  std::vector<std::optional<Passage>> passages(views.size());
  for (size_t i = 0; i < views.size(); ++i) {
    // It must run there at once, or its client would be better off with it staying.
    views[i].window = workers[i]->hello.max_num_seqs() - workers[i]->num_foreign;
    if (workers[i] != &source && Welcomes(*workers[i], kind, request, num_tokens)) {
      passages[i] = handoffs_.PassageBetween(source, *workers[i], now);
    }
  }
  const auto choose = [&](std::initializer_list<Passage> wanted) -> Worker* {
    for (size_t i = 0; i < views.size(); ++i) {
      views[i].eligible = passages[i].has_value() && std::ranges::count(wanted, *passages[i]) > 0;
    }
    const std::optional<size_t> chosen = ChooseDestination(views, num_tokens);
    return chosen.has_value() ? workers[*chosen] : nullptr;
  };

  if (Worker* destination = choose({Passage::kOpen})) {
    handoffs_.Migrate(kind, request, choice, *destination, now);
    return true;
  }
  // Decoding a little longer here is better than recomputing there.
  if (choose({Passage::kBusy}) != nullptr) return false;
  Worker* destination = choose({Passage::kBroken, Passage::kRefused});
  if (destination == nullptr || destination->pinged) return false;
  handoffs_.CountImpossible(kind, source, *destination);
  if (kind != HandoffKind::kRebalance) {
    state_.MoveChoice(request, choice, *destination, /*cached_tokens=*/0);
  }
  return true;
}

}  // namespace baton::dispatch
