#include "tests/sim/cluster/worker_node.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/status/status.h"
#include "kernels/kv_layout.h"
#include "kernels/ops.h"

namespace baton::sim {
namespace {

constexpr int kStepsInFlight = 2;
constexpr Duration kTimePerToken = 50us;

v1::Hello MakeHello(const std::string& worker_id, const WorkerSpec& spec) {
  v1::Hello hello;
  hello.set_worker_id(worker_id);
  hello.mutable_model()->set_name(kModelName);
  hello.mutable_model()->set_max_model_len(spec.max_model_len);
  hello.mutable_model()->set_vocab_size(kPoisonToken + 1);
  hello.set_max_num_seqs(spec.scheduler.max_num_seqs);
  hello.set_block_size(kBlockSize);
  hello.set_num_blocks(spec.scheduler.num_blocks);
  hello.set_role(spec.role);
  *hello.mutable_kv_identity() = spec.identity;
  if (spec.staging_blocks > 0) hello.set_transfer_address(worker_id);
  hello.set_block_bytes(sizeof(FakeBlock));
  hello.set_num_host_blocks(spec.scheduler.num_host_blocks);
  hello.set_deterministic(true);
  hello.set_prefix_caching(spec.scheduler.enable_prefix_caching);
  return hello;
}

bool IsPoison(const StepEntry& entry) {
  return entry.sequence->tokens[entry.sequence->num_prompt_tokens - 1] == kPoisonToken;
}

}  // namespace

WorkerNode::WorkerNode(World& world, Host host, const std::string& worker_id,
                       const WorkerSpec& spec, Transport::Directory& directory, Event on_exit)
    : world_(world),
      spec_(spec),
      hello_(MakeHello(worker_id, spec)),
      on_exit_(std::move(on_exit)),
      process_(world, host),
      device_(spec.scheduler, std::hash<std::string>()(spec.identity.SerializeAsString())),
      transport_(spec.staging_blocks == 0
                     ? nullptr
                     : std::make_unique<Transport>(
                           world, process_, directory, worker_id, spec, device_,
                           [this](const TransferEvent& event) { OnTransferEvent(event); })),
      scheduler_(drafter_.Attach(spec.scheduler)),
      sessions_({.identity = spec.identity,
                 .vocab_size = hello_.model().vocab_size(),
                 .max_model_len = spec.max_model_len},
                spec.handoff_timeout, scheduler_, transport_.get()),
      lease_alarm_(process_, [this] { Post([] {}); }) {}

SessionId WorkerNode::Accept(Stream stream) {
  const SessionId session = next_session_++;
  streams_[session] = std::move(stream);
  process_.After({}, [this, session] {
    if (!streams_.contains(session)) return;
    v1::WorkerMessage message;
    *message.mutable_hello() = hello_;
    streams_[session].send(std::move(message));
    Receive(session, {});
  });
  return session;
}

void WorkerNode::Receive(SessionId session, const v1::RouterMessage& message) {
  if (message.ping()) {
    v1::WorkerMessage pong;
    pong.mutable_pong();
    streams_.at(session).send(std::move(pong));
  }
  Post([this, session, message] { sessions_.Apply(session, message, world_.now()); });
}

void WorkerNode::Close(SessionId session) {
  streams_.erase(session);
  Post([this, session] { sessions_.Close(session); });
}

void WorkerNode::Sigterm() {
  process_.After({}, [this] { Post([this] { sessions_.Drain(); }); });
}

void WorkerNode::Die(Exit exit) {
  if (exit_) return;
  exit_ = exit;
  process_.Die();
  world_.Trace(process_.host(), "the worker exits");
  if (transport_ && !transport_->idle()) world_.Count("workers lost in mid-transfer");
  for (const auto& [session, stream] : streams_) stream.end();
  on_exit_();
}

std::set<std::string> WorkerNode::CachedHashes() const {
  std::set<std::string> hashes;
  for (const BlockHash& hash : scheduler_.CacheSnapshot()) {
    hashes.emplace(hash.bytes.begin(), hash.bytes.end());
  }
  return hashes;
}

void WorkerNode::RequireIdle() {
  const std::string& id = worker_id();
  world_.Require(scheduler_.num_running() + scheduler_.num_waiting() == 0, id, " has a sequence");
  world_.Require(scheduler_.num_steps_in_flight() == 0, id, " has a step in flight");
  world_.Require(scheduler_.num_holds() == 0, id, " has a lease or a pin");
  world_.Require(scheduler_.num_used_blocks() == 0, id, " has leaked blocks");
  world_.Require(scheduler_.num_prefill_tokens() == 0, id, " reports tokens to prefill");
  world_.Require(!transport_ || transport_->idle(), id, " has a transfer or a staging slot");
  world_.Require(!draining(), id, " is still draining");
}

void WorkerNode::CountTotals() {
  const SchedulerCounters& counters = scheduler_.counters();
  world_.Count("steps", counters.steps);
  world_.Count("preemptions", counters.preemptions);
  world_.Count("prefix cache hits", counters.prefix_cache_hits);
  world_.Count("drafts", counters.drafts);
  world_.Count("blocks spilled", counters.blocks_spilled);
  world_.Count("blocks restored", counters.blocks_restored);
  world_.Count("blocks transferred", sessions_.handoff_counters().blocks_received);
}

void WorkerNode::OnTransferEvent(const TransferEvent& event) {
  Post([this, event] {
    std::visit([this](const auto& kind) { sessions_.OnTransferEvent(kind, world_.now()); }, event);
  });
}

void WorkerNode::Post(Event mail) {
  inbox_.push_back(std::move(mail));
  if (inbox_.size() == 1) process_.After(world_.random().Skewed(5us, 300us), [this] { Iterate(); });
}

void WorkerNode::Iterate() {
  for (const Event& mail : std::exchange(inbox_, {})) mail();
  const std::optional<TimePoint> expiry = sessions_.next_tick();
  if (expiry && *expiry <= world_.now()) world_.Count("leases expired");
  sessions_.Tick(world_.now());

  const bool was_idle = scheduler_.num_steps_in_flight() == 0;
  Publish();
  while (scheduler_.num_steps_in_flight() < kStepsInFlight) {
    const StepPlan* plan = scheduler_.Plan();
    if (plan == nullptr) break;
    Launch(*plan);
  }
  if (was_idle) Publish();

  scheduler_.CheckInvariants();
  sessions_.CheckInvariants();
  lease_alarm_.Set(sessions_.next_tick());
}

void WorkerNode::Launch(const StepPlan& plan) {
  sessions_.OnPlanned(plan, world_.now());
  const absl::Status status = device_.Launch(plan);
  world_.Require(status.ok(), worker_id(), ": ", status.message());

  device_busy_until_ = std::max(device_busy_until_, world_.now()) + spec_.step_time +
                       plan.num_tokens * kTimePerToken + std::exchange(next_step_delay_, {});
  const bool poisoned = std::ranges::any_of(plan.entries, IsPoison);
  process_.At(device_busy_until_, [this, poisoned] {
    if (poisoned) return Die(Exit::kPoisoned);
    Post([this, tokens = device_.RunOldestStep()] { Commit(tokens); });
  });
}

void WorkerNode::Commit(const std::vector<int32_t>& tokens) {
  std::vector<SampleResult> samples(tokens.size());
  for (size_t index = 0; index < tokens.size(); ++index) samples[index].token = tokens[index];
  sessions_.OnCommitted(scheduler_.Commit(tokens), samples);
}

void WorkerNode::Publish() {
  for (auto& [session, report] : sessions_.TakeReports()) {
    const auto stream = streams_.find(session);
    if (stream == streams_.end()) continue;
    v1::WorkerMessage message;
    *message.mutable_report() = std::move(report);
    stream->second.send(std::move(message));
  }
  if (sessions_.drained()) {
    process_.After(world_.random().Skewed(0ms, 20ms), [this] { Die(Exit::kDrained); });
  }
}

}  // namespace baton::sim
