// Moves KV blocks to and from other workers: a thread that runs the protocol of handoff.h over UCX
// and a BlockCopier. The engine deals only in block ids; chunks never pass through its thread.
//
// Any thread may call the methods, and none of them waits. The thread sleeps when there is no work.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "kernels/backend.h"
#include "kernels/kv_layout.h"
#include "worker/transfer/handoff.h"

namespace baton {

// What the engine must act on; handoff.h gives the rules of each.
using TransferEvent = std::variant<PinBlocks, UnpinBlocks, FetchDone>;

struct TransferOptions {
  std::string worker_id;
  v1::KvIdentity identity;
  // On a loopback address, the transport uses no other network device.
  std::string host = "127.0.0.1";
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);

  // The pool and the staging buffer must outlive the agent. The buffer comes from a
  // Backend::Allocate of its own, and holds at least kMinStagingBlocks blocks.
  KvPool pool;
  HeadRange heads;  // Those that the pool holds.
  void* staging = nullptr;
  size_t staging_bytes = 0;
  std::unique_ptr<BlockCopier> copier;

  // Called on the agent's thread, so it must not block. It may call the agent.
  std::function<void(TransferEvent)> on_event;
};

// From the operating system's random source. Never 0.
LeaseId NewLeaseId();

// The commands that an agent takes, in this process or another. Each returns at once, and never
// delivers an event from inside the call.
class TransferCommands {
 public:
  virtual ~TransferCommands() = default;

  // Answered by one FetchDone.
  virtual void Fetch(FetchOrder order) = 0;
  // Hastens the FetchDone. The blocks stay the transfer's until then.
  virtual void Cancel(LeaseId lease) = 0;
  // The answer to a PinBlocks. No step may still be writing `blocks`.
  virtual void Pinned(LeaseId lease, std::vector<int32_t> blocks) = 0;
};

// Its destructor abandons the transfers under way, without their events, and joins the thread.
class TransferAgent : public TransferCommands {
 public:
  // Fails if UCX cannot start, or the staging buffer is too small.
  static absl::StatusOr<std::unique_ptr<TransferAgent>> Create(TransferOptions options);

  // How peers reach it.
  virtual const std::string& address() const = 0;
  // What UCX chose for the latest chunk in either direction, such as "cuda_ipc", "cma" or "tcp".
  // Empty before the first.
  virtual std::string transport() const = 0;
};

}  // namespace baton
