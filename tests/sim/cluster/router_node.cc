#include "tests/sim/cluster/router_node.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "baton/v1/admin.pb.h"
#include "proto/block_hash.h"

namespace baton::sim {
namespace {

// A request that has brought down this many workers is not tried on another.
constexpr int kMaxWorkersLost = 2;

bool IsPoison(const RequestSpec& request) {
  return *request.submit.token_ids().rbegin() == kPoisonToken;
}

std::string NameOf(const HandoffStats& stats) {
  constexpr std::array kKinds = {"split", "drain", "rebalance", "prefix fetch"};
  constexpr std::array kResults = {"moved", "failed", "refused", "abandoned"};
  const bool empty = stats.result == HandoffResult::kMoved && stats.blocks == 0;
  return absl::StrCat("hand-off: ", kKinds.at(static_cast<size_t>(stats.kind)), " ",
                      empty ? "needed no block" : kResults.at(static_cast<size_t>(stats.result)));
}

}  // namespace

RouterNode::RouterNode(World& world, Host host, const DispatchOptions& options,
                       const std::vector<WorkerNode*>& workers)
    : world_(world),
      options_(options),
      workers_(workers),
      process_(world, host),
      dispatcher_(options),
      alarm_(process_, [this] { Dispatch(); }) {
  for (Host worker = 0; worker < std::ssize(workers); ++worker) Dial(worker);
}

void RouterNode::Serve(const RequestSpec& request) {
  const RequestId id = request.submit.sampler().seed();
  if (const absl::Status status = dispatcher_.Reserve(kModelName); !status.ok()) {
    return OnRefusal(status);
  }
  Client& client = clients_[id] = {.spec = &request};
  Job job = {.submit = request.submit,
             .num_choices = static_cast<int>(request.choices.size()),
             .caller = request.caller};
  for (int choice = 0; choice < job.num_choices; ++choice) client.num_delivered[choice] = 0;

  const Duration tokenizing = world_.random().Skewed(0ms, 5ms);
  process_.After(tokenizing, [this, id, job] {
    if (clients_.contains(id)) {
      dispatcher_.Enqueue(id, kModelName, job, world_.now());
    } else {
      dispatcher_.Release(kModelName);
    }
    --num_tokenizing_;
    Dispatch();
  });
  ++num_tokenizing_;
  if (!request.patience) return;
  process_.After(*request.patience, [this, id] {
    if (clients_.contains(id)) End(id, "cancelled");
    dispatcher_.Cancel(id);
    Dispatch();
  });
}

void RouterNode::Drain(Host worker) {
  for (Link& link : links_) {
    if (!link.open || link.worker.process().host() != worker) continue;
    link.draining = true;
    UpdateOutage();
    dispatcher_.Drain(link.id, world_.now());
    return Dispatch();
  }
}

void RouterNode::Die() {
  process_.Die();
  while (!clients_.empty()) End(clients_.begin()->first, "lost with their router");
  for (Link& link : links_) {
    if (!link.ended) Hangup(link);
  }
}

void RouterNode::RequireIdle() {
  world_.Require(dispatcher_.num_requests() == 0, "the dispatcher has kept a request");
  world_.Require(dispatcher_.num_handoffs() == 0, "the dispatcher has kept a hand-off");
  world_.Require(dispatcher_.stats(kModelName).num_used_blocks == 0, "a load is out of date");
  const v1::ClusterStatus status = dispatcher_.status();
  world_.Require(status.workers_size() == std::ssize(workers_), "the router lacks a worker");
  for (const Link& link : links_) {
    if (!link.open) continue;
    const std::string& id = link.worker.worker_id();
    world_.Require(link.sequences.empty(), "a sequence on ", id, " was never ended");
    world_.Require(link.fetches.empty(), "a lease on ", id, " was neither used nor released");
    world_.Require(link.cached == link.worker.CachedHashes(), "the cache events of ", id,
                   " do not add up to its cache");
    const auto row = std::ranges::find(status.workers(), id, &v1::WorkerStatus::worker_id);
    world_.Require(
        row != status.workers().end() && row->num_cached_blocks() == std::ssize(link.cached),
        "the prefix index differs from the cache of ", id);
  }
}

void RouterNode::Dial(Host host) {
  WorkerNode& worker = *workers_[host];
  if (worker.exit()) return process_.After(100ms, [this, host] { Dial(host); });

  links_.push_back({.id = links_.size(),
                    .worker = worker,
                    .to_worker = Pipe(world_, process_.host(), worker.process()),
                    .to_router = Pipe(world_, host, process_)});
  Link& link = links_.back();
  const auto power_lost = [&worker] { return worker.exit() == WorkerNode::Exit::kPowerLost; };
  const auto send = [this, &link, power_lost](v1::WorkerMessage message) {
    link.to_router.Send([this, &link, power_lost, message = std::move(message)] {
      if (!link.ended && !power_lost()) OnMessage(link, message);
    });
  };
  const auto end = [this, &link, power_lost] {
    // Only when the host is back does it say that it knows nothing of the connection.
    const Duration delay = power_lost() ? world_.random().Between(0s, 2s) : Duration();
    link.to_router.Send([this, &link] { OnStreamEnd(link); }, delay);
  };
  link.session = worker.Accept({send, end});
}

void RouterNode::OnMessage(Link& link, const v1::WorkerMessage& message) {
  world_.Trace(process_.host(), absl::StrCat("from ", link.worker.worker_id()), message);
  link.last_heard = world_.now();
  if (message.has_hello()) {
    link.open = true;
    dispatcher_.AddWorker(link.id, absl::StrCat("host ", link.worker.process().host()),
                          message.hello(), world_.now());
  } else if (message.has_pong()) {
    dispatcher_.ApplyPong(link.id, world_.now());
  } else {
    OnReport(link, message.report());
  }
  UpdateOutage();
  Dispatch();
}

void RouterNode::OnReport(Link& link, const v1::Report& report) {
  link.draining = link.draining || report.draining();
  for (const v1::CacheEvent& event : report.cache_events()) {
    for (size_t offset = 0; offset < event.hashes().size(); offset += sizeof(BlockHash)) {
      const std::string hash = event.hashes().substr(offset, sizeof(BlockHash));
      const bool changed =
          event.stored() ? link.cached.insert(hash).second : link.cached.erase(hash) > 0;
      world_.Require(changed, link.worker.worker_id(), " sent a cache event that changes nothing");
    }
  }
  for (const v1::SequenceOutput& output : report.outputs()) {
    world_.Require(!output.has_error(), "a worker refused a sequence: ", output.error().message());
    if (output.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
      link.sequences.erase(output.sequence_id());
    }
  }
  // A report may cover two steps, and so go on past a stop that the dispatcher has yet to hear of.
  std::set<std::pair<RequestId, int>> stopped;
  for (const Progress& progress : dispatcher_.ApplyReport(link.id, report, world_.now())) {
    const std::pair key = {progress.request, progress.choice};
    if (!stopped.contains(key) && Deliver(progress)) stopped.insert(key);
  }
  for (const auto& [id, choice] : stopped) dispatcher_.CancelChoice(id, choice);
}

bool RouterNode::Deliver(const Progress& progress) {
  const RequestId id = progress.request;
  const bool wanted = clients_.contains(id) && clients_[id].num_delivered.contains(progress.choice);
  if (!world_.Require(wanted, "request ", id, " has output after its end")) return false;
  Client& client = clients_[id];
  client.num_workers_lost_in_a_row = 0;

  const ChoiceSpec& choice = client.spec->choices[progress.choice];
  int& num_delivered = client.num_delivered[progress.choice];
  const bool reaches_end =
      num_delivered + progress.output->token_ids_size() == std::ssize(choice.output);
  for (const int32_t token : progress.output->token_ids()) {
    world_.Require(
        num_delivered < std::ssize(choice.output) && token == choice.output[num_delivered],
        "wrong token ", num_delivered, " in choice ", progress.choice, " of request ", id);
    ++num_delivered;
    world_.Count("tokens delivered");
    if (num_delivered == choice.stop_after) break;
  }
  const bool complete = num_delivered == std::ssize(choice.output);
  const bool stopped = num_delivered == choice.stop_after;
  world_.Require(progress.output->finish_reason() ==
                     (reaches_end ? choice.finish_reason : v1::FINISH_REASON_UNSPECIFIED),
                 "wrong finish reason for request ", id);

  if (complete || stopped) client.num_delivered.erase(progress.choice);
  if (client.num_delivered.empty()) {
    if (client.num_workers_lost > 0) {
      world_.Count(client.spec->choices.size() > 1 ? "finished after a failover, n > 1"
                                                   : "finished after a failover, n = 1");
    }
    End(id, "finished");
  }
  return stopped;
}

void RouterNode::OnStreamEnd(Link& link) {
  if (link.ended) return;
  world_.Trace(process_.host(), absl::StrCat("the stream of ", link.worker.worker_id(), " ends"));
  if (link.worker.exit() == WorkerNode::Exit::kPoisoned && !link.draining) {
    for (Client* client : ClientsOn(link)) client->num_workers_killed += IsPoison(*client->spec);
  }
  if (link.open) {
    dispatcher_.RemoveWorker(link.id, absl::UnavailableError("the stream ended"), world_.now());
  }
  Hangup(link);
  Dispatch();
}

void RouterNode::Hangup(Link& link) {
  link.open = false;
  link.ended = true;
  UpdateOutage();
  for (Client* client : ClientsOn(link)) {
    ++client->num_workers_lost;
    ++client->num_workers_lost_in_a_row;
  }
  link.to_worker.Send([&link] { link.worker.Close(link.session); });
  process_.After(world_.random().Between(10ms, 200ms),
                 [this, host = link.worker.process().host()] { Dial(host); });
}

std::set<RouterNode::Client*> RouterNode::ClientsOn(const Link& link) {
  std::set<Client*> clients;
  for (const auto& [sequence_id, id] : link.sequences) {
    if (clients_.contains(id)) clients.insert(&clients_.at(id));
  }
  return clients;
}

void RouterNode::Dispatch() {
  const Decisions decisions = dispatcher_.Dispatch(world_.now());
  dispatcher_.CheckInvariants();
  for (const Decisions::Drop& drop : decisions.drops) OnDrop(links_.at(drop.worker));
  for (const auto& [worker, message] : decisions.messages) Send(links_.at(worker), message);
  for (const auto& [request, status] : decisions.failures) OnFailure(request, status);
  for (const Decisions::Handoff& handoff : decisions.handoffs) world_.Count(NameOf(handoff.stats));
  for (const std::string& warning : decisions.warnings) world_.Trace(process_.host(), warning);
  if (!decisions.failovers.empty()) world_.Count("failovers", std::ssize(decisions.failovers));

  const std::optional<TimePoint> deadline = dispatcher_.next_deadline();
  world_.Require(!deadline || *deadline > world_.now(), "the dispatcher's deadline has passed");
  alarm_.Set(deadline);
}

void RouterNode::Send(Link& link, const v1::RouterMessage& message) {
  world_.Trace(process_.host(), absl::StrCat("to ", link.worker.worker_id()), message);
  if (!world_.Require(link.open, "a message for a worker that has gone")) return;
  for (const v1::Fetch& fetch : message.fetches()) {
    if (!link.fetches.insert(fetch.fetch_id()).second) world_.Count("leases extended");
  }
  for (const v1::Submit& submit : message.submits()) {
    CheckSubmit(submit);
    link.sequences[submit.sequence_id()] = submit.sampler().seed();
    link.fetches.erase(submit.fetch_id());
  }
  for (const uint64_t sequence_id : message.cancels()) link.sequences.erase(sequence_id);
  for (const uint64_t fetch_id : message.releases()) link.fetches.erase(fetch_id);
  link.to_worker.Send([&link, message] { link.worker.Receive(link.session, message); });
}

void RouterNode::CheckSubmit(const v1::Submit& submit) {
  const auto found = clients_.find(submit.sampler().seed());
  // It may have been cancelled since this was decided, and then a cancel follows.
  if (found == clients_.end()) return;
  const auto& [id, client] = *found;
  world_.Require(client.num_workers_killed < kMaxWorkersLost, "request ", id,
                 " is tried on a third worker");
}

void RouterNode::OnDrop(Link& link) {
  WorkerNode& worker = link.worker;
  world_.Trace(process_.host(), absl::StrCat("drops ", worker.worker_id()));
  world_.Count("silent workers dropped");
  const TimePoint troubled_until = std::max(
      worker.process().frozen_until(), world_.cut_until(process_.host(), worker.process().host()));
  world_.Require(worker.exit() || troubled_until > link.last_heard, "the healthy ",
                 worker.worker_id(), " was dropped");
  world_.Require(world_.now() - link.last_heard >= options_.worker_timeout, worker.worker_id(),
                 " was dropped early");
  Hangup(link);
}

void RouterNode::OnFailure(RequestId id, const absl::Status& status) {
  const auto found = clients_.find(id);
  if (!world_.Require(found != clients_.end(), "request ", id, " has ended twice")) return;
  const Client& client = found->second;
  if (client.num_workers_killed >= kMaxWorkersLost) return End(id, "failed: poison");
  if (client.num_workers_lost_in_a_row >= kMaxWorkersLost)
    return End(id, "failed: lost two workers");
  if (client.num_workers_lost > 0 && !options_.failover) return End(id, "failed: failover is off");
  world_.Require(HasWaitedForAWorker(), "request ", id, " failed for no good reason: ", status);
  End(id, "failed: no worker");
}

void RouterNode::OnRefusal(const absl::Status& status) {
  if (absl::IsResourceExhausted(status)) {
    world_.Require(num_clients() + num_tokenizing_ >= options_.max_queued_requests,
                   "a request was refused while the queue had room");
    return world_.Count("requests refused: queue full");
  }
  world_.Require(HasWaitedForAWorker(), "a request was refused for no good reason: ", status);
  world_.Count("requests refused: no worker");
}

void RouterNode::UpdateOutage() {
  if (std::ranges::any_of(links_, [](const Link& link) { return link.open && !link.draining; })) {
    outage_since_.reset();
  } else if (!outage_since_) {
    outage_since_ = world_.now();
  }
}

bool RouterNode::HasWaitedForAWorker() const {
  return outage_since_ && world_.now() - *outage_since_ >= options_.no_worker_timeout;
}

void RouterNode::End(RequestId id, std::string_view how) {
  world_.Trace(process_.host(), absl::StrCat("request ", id, " ", how));
  world_.Count(absl::StrCat("requests ", how));
  clients_.erase(id);
}

}  // namespace baton::sim
