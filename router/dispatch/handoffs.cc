#include "router/dispatch/handoffs.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "router/dispatch/placement.h"

namespace baton::dispatch {
namespace {

// A tail of at most this many blocks is computed again, which is quicker than another round trip.
constexpr int kMaxTailBlocks = 2;
// Ends the chase after a source that decodes as fast as its blocks move.
constexpr int kMaxFetches = 4;
// Doubles with each failure in a row.
constexpr std::chrono::milliseconds kFirstBackoff(100);
constexpr int kMaxDoublings = 8;
constexpr int kFailuresToBreak = 2;

// The whole blocks that the choice's worker has computed. Its last token has no KV yet.
int MovableTokens(const Request& request, int choice, const Worker& worker) {
  const int block_size = worker.hello.block_size();
  return (request.num_tokens(choice) - 1) / block_size * block_size;
}

std::string Obstacle(const Worker& a, const Worker& b) {
  for (const Worker* worker : {&a, &b}) {
    if (worker->hello.transfer_address().empty()) {
      return absl::StrCat(worker->address, " has no transfer_address");
    }
  }
  const v1::KvIdentity& x = a.hello.kv_identity();
  const v1::KvIdentity& y = b.hello.kv_identity();
  using Field = std::tuple<std::string_view, std::string_view, std::string_view>;
  for (const auto& [name, left, right] :
       {Field{"model", x.model(), y.model()}, Field{"dtype", x.dtype(), y.dtype()},
        Field{"layout", x.layout(), y.layout()}}) {
    if (left == right) continue;
    return absl::StrCat("they differ in KV ", name, " (\"", left, "\" and \"", right, "\")");
  }
  return absl::StrCat("they differ in block_size (", a.hello.block_size(), " and ",
                      b.hello.block_size(), ")");
}

}  // namespace

Passage Handoffs::PassageBetween(const Worker& source, const Worker& destination,
                                 TimePoint now) const {
  if (!CanTransfer(source.hello, destination.hello)) return Passage::kRefused;
  const auto route = routes_.find({source.id, destination.id});
  if (route != routes_.end() && now < route->second.retry_time) {
    return route->second.num_failures >= kFailuresToBreak ? Passage::kBroken : Passage::kBusy;
  }
  const auto is_busy = [this](const Worker& worker) {
    return worker.pinged || worker.num_handoffs >= options_.max_handoffs_per_worker;
  };
  return is_busy(source) || is_busy(destination) ? Passage::kBusy : Passage::kOpen;
}

void Handoffs::Migrate(HandoffKind kind, Request& request, int choice, Worker& destination,
                       TimePoint now) {
  Worker& source = *request.choices[choice].worker;
  const int num_tokens = MovableTokens(request, choice, source);
  if (num_tokens == 0) {
    state_.MoveChoice(request, choice, destination, /*cached_tokens=*/0);
    state_.decisions.handoffs.push_back({request.pool->model, {kind, HandoffResult::kMoved}});
    return;
  }
  request.choices[choice].handoff_id = next_id_++;
  Begin({.id = request.choices[choice].handoff_id,
         .stats = {.kind = kind},
         .request = &request,
         .choice = choice,
         .source = &source,
         .destination = &destination,
         .num_sequences = 1},
        num_tokens, now);
}

void Handoffs::FetchPrefix(Request& request, Worker& source, Worker& destination, int num_tokens,
                           TimePoint now) {
  const auto first = std::ranges::find_if(request.choices, &Choice::unplaced);
  request.handoff_id = next_id_++;
  Begin({.id = request.handoff_id,
         .stats = {.kind = HandoffKind::kPrefixFetch},
         .request = &request,
         .choice = static_cast<int>(first - request.choices.begin()),
         .source = &source,
         .destination = &destination,
         .num_sequences = request.num_unplaced()},
        num_tokens, now);
}

void Handoffs::CountImpossible(HandoffKind kind, const Worker& source, const Worker& destination) {
  const bool refused = !CanTransfer(source.hello, destination.hello);
  state_.decisions.handoffs.push_back(
      {source.pool->model, {kind, refused ? HandoffResult::kRefused : HandoffResult::kFailed}});
  if (!refused || std::exchange(routes_[{source.id, destination.id}].refusal_logged, true)) return;
  state_.decisions.warnings.push_back(absl::StrCat("KV blocks cannot move from worker ",
                                                   source.address, " to ", destination.address,
                                                   ": ", Obstacle(source, destination)));
}

void Handoffs::ApplyResult(const Worker& worker, const v1::FetchResult& result, TimePoint now) {
  const auto found = handoffs_.find(result.fetch_id());
  // It crossed a release.
  if (found == handoffs_.end() || found->second.destination != &worker) return;
  Handoff& handoff = found->second;
  handoff.stats.blocks += result.num_blocks_moved();
  handoff.stats.bytes += result.num_blocks_moved() * worker.hello.block_bytes();
  handoff.stats.seconds += result.seconds();
  const bool grew = result.num_tokens() > handoff.held_tokens;
  handoff.held_tokens = std::max(0, result.num_tokens());

  if (result.has_error()) {
    const auto code = static_cast<absl::StatusCode>(result.error().code());
    Fail(handoff.id, absl::Status(code, result.error().message()), Sequel::kSubmitWithLease, now);
    return;
  }
  routes_.erase({handoff.source->id, worker.id});
  const int movable_tokens = MovableTokens(*handoff.request, handoff.choice, worker);
  const int tail_blocks = (movable_tokens - handoff.held_tokens) / worker.hello.block_size();
  if (!handoff.is_prefix_fetch() && tail_blocks > kMaxTailBlocks && grew &&
      handoff.num_fetches < kMaxFetches) {
    SendFetch(handoff, movable_tokens, now);
    return;
  }
  Finish(handoff.id, HandoffResult::kMoved, Sequel::kSubmitWithLease, now);
}

void Handoffs::Abandon(uint64_t id) {
  if (id == 0) return;
  state_.SendRelease(*Take(id, HandoffResult::kAbandoned).destination, id);
}

void Handoffs::EndIncoming(const Worker& worker, TimePoint now) {
  std::vector<uint64_t> ids;
  for (const auto& [id, handoff] : handoffs_) {
    if (handoff.destination == &worker) ids.push_back(id);
  }
  for (const uint64_t id : ids) Finish(id, HandoffResult::kFailed, Sequel::kStay, now);
}

void Handoffs::RemoveWorker(const Worker& worker, TimePoint now) {
  EndIncoming(worker, now);
  std::vector<uint64_t> ids;
  for (const auto& [id, handoff] : handoffs_) {
    if (handoff.source == &worker) ids.push_back(id);
  }
  // Nothing is submitted to the destinations: what was leaving is placed like the worker's others.
  for (const uint64_t id : ids) Finish(id, HandoffResult::kFailed, Sequel::kStay, now);
  std::erase_if(routes_, [&worker](const auto& entry) {
    return entry.first.first == worker.id || entry.first.second == worker.id;
  });
}

void Handoffs::Expire(TimePoint now) {
  while (!timers_.empty() && timers_.begin()->first <= now) {
    const uint64_t id = timers_.extract(timers_.begin()).value().second;
    if (id == 0) continue;
    const absl::Status cause = absl::DeadlineExceededError(
        absl::StrCat("no result within ", options_.handoff_timeout.count(), " ms"));
    Fail(id, cause, Sequel::kSubmitWithoutLease, now);
  }
}

std::optional<TimePoint> Handoffs::next_deadline() const {
  if (timers_.empty()) return std::nullopt;
  return timers_.begin()->first;
}

void Handoffs::CheckInvariants() const {
  using Counts = std::tuple<int, int, int64_t>;
  std::map<const Worker*, Counts> counts;
  for (const auto& [id, handoff] : handoffs_) {
    const Choice& choice = handoff.request->choices.at(handoff.choice);
    CHECK_EQ(handoff.is_prefix_fetch() ? handoff.request->handoff_id : choice.handoff_id, id);
    CHECK(handoff.is_prefix_fetch() || choice.worker == handoff.source);
    CHECK(timers_.contains({handoff.deadline, id}));
    CHECK(!handoff.destination->draining);
    ++std::get<0>(counts[handoff.source]);
    auto& [num_handoffs, num_incoming, incoming_tokens] = counts[handoff.destination];
    ++num_handoffs;
    num_incoming += handoff.num_sequences;
    incoming_tokens += handoff.num_tokens;
  }
  for (const auto& [id, worker] : state_.workers) {
    CHECK(counts[&worker] ==
          Counts(worker.num_handoffs, worker.num_incoming, worker.incoming_tokens));
    CHECK_LE(worker.num_handoffs, options_.max_handoffs_per_worker);
  }
}

void Handoffs::Begin(Handoff handoff, int num_tokens, TimePoint now) {
  handoff.num_tokens = handoff.request->num_tokens(handoff.choice);
  ++handoff.source->num_handoffs;
  ++handoff.destination->num_handoffs;
  handoff.destination->num_incoming += handoff.num_sequences;
  handoff.destination->incoming_tokens += handoff.num_tokens;
  SendFetch(handoffs_.emplace(handoff.id, handoff).first->second, num_tokens, now);
}

void Handoffs::SendFetch(Handoff& handoff, int num_tokens, TimePoint now) {
  ++handoff.num_fetches;
  timers_.erase({handoff.deadline, handoff.id});
  handoff.deadline = now + options_.handoff_timeout;
  timers_.emplace(handoff.deadline, handoff.id);

  const Request& request = *handoff.request;
  const std::vector<int32_t>& output = request.choices[handoff.choice].output_token_ids;
  const v1::Hello& peer = handoff.source->hello;
  v1::Fetch& fetch = *state_.NewMessage(*handoff.destination).add_fetches();
  fetch.set_fetch_id(handoff.id);
  *fetch.mutable_token_ids() = request.submit.token_ids();
  fetch.mutable_token_ids()->Add(output.begin(), output.end());
  fetch.mutable_token_ids()->Truncate(num_tokens);
  fetch.set_cache_salt(request.submit.cache_salt());
  fetch.set_adapter_digest(request.submit.adapter_digest());
  fetch.set_peer_worker_id(peer.worker_id());
  fetch.set_peer_address(peer.transfer_address());
  *fetch.mutable_peer_identity() = peer.kv_identity();
}

void Handoffs::Fail(uint64_t id, const absl::Status& cause, Sequel fallback, TimePoint now) {
  const Handoff& handoff = handoffs_.at(id);
  // A full destination says nothing about the route, and is no place to recompute.
  const bool no_room = absl::IsResourceExhausted(cause);
  Route& route = routes_[{handoff.source->id, handoff.destination->id}];
  if (now >= route.retry_time) {
    route.retry_time = now + kFirstBackoff * (1 << std::min(route.num_failures, kMaxDoublings));
    timers_.emplace(route.retry_time, 0);
    if (!no_room) {
      ++route.num_failures;
      state_.decisions.warnings.push_back(
          absl::StrCat("A hand-off from worker ", handoff.source->address, " to ",
                       handoff.destination->address, " failed: ", cause.message()));
    }
  }
  const bool stays = handoff.destination->pinged || handoff.stats.kind == HandoffKind::kRebalance ||
                     (no_room && !handoff.is_prefix_fetch());
  Finish(id, HandoffResult::kFailed, stays ? Sequel::kStay : fallback, now);
}

void Handoffs::Finish(uint64_t id, HandoffResult result, Sequel sequel, TimePoint now) {
  const Handoff handoff = Take(id, result);
  Request& request = *handoff.request;
  Worker& destination = *handoff.destination;
  // A choice that was lost during the fetch may have made the request a suspect, to be tried alone.
  if (handoff.is_prefix_fetch() && (request.suspect || request.num_unplaced() == 0)) {
    sequel = Sequel::kStay;
  }
  const uint64_t lease = sequel == Sequel::kSubmitWithLease ? id : 0;
  if (lease == 0) state_.SendRelease(destination, id);

  if (sequel == Sequel::kStay) {
    if (!handoff.is_prefix_fetch()) return;
    request.pool->index.Settle(request.id);
    state_.Requeue(request, now);
  } else if (handoff.is_prefix_fetch()) {
    state_.StartRequest(request, destination, handoff.held_tokens, lease);
  } else {
    state_.MoveChoice(request, handoff.choice, destination, handoff.held_tokens, lease);
  }
}

Handoffs::Handoff Handoffs::Take(uint64_t id, HandoffResult result) {
  Handoff handoff = handoffs_.extract(id).mapped();
  timers_.erase({handoff.deadline, id});
  --handoff.source->num_handoffs;
  --handoff.destination->num_handoffs;
  handoff.destination->num_incoming -= handoff.num_sequences;
  handoff.destination->incoming_tokens -= handoff.num_tokens;
  Request& request = *handoff.request;
  (handoff.is_prefix_fetch() ? request.handoff_id : request.choices[handoff.choice].handoff_id) = 0;

  handoff.stats.result = result;
  state_.decisions.handoffs.push_back({request.pool->model, handoff.stats});
  return handoff;
}

}  // namespace baton::dispatch
