// Carries the hand-off protocol's messages and chunks over UCX active messages. Chunks go by
// rendezvous from one staging buffer to another, in host or device memory.
//
// For the one thread that created it, which must be able to use the staging memory; any thread may
// call Wake. No call waits for a peer. UCX's callbacks only record events, which Poll returns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/transfer/handoff.h"

namespace baton {

// Each is the argument list of the Handoff method of the like name.
struct MessageArrived {
  std::string bytes;
};
struct ChunkArrived {
  uint64_t ticket = 0;
  std::string header;
  size_t num_bytes = 0;
};
struct ChunkSent {
  int slot = 0;
  absl::Status status;
};
struct ChunkReceived {
  int slot = 0;
  absl::Status status;
};
struct PeerFailed {
  std::string peer;
  absl::Status status;
};
using NetworkEvent =
    std::variant<MessageArrived, ChunkArrived, ChunkSent, ChunkReceived, PeerFailed>;

struct UcxOptions {
  // On a loopback address, no other network device is used.
  std::string host;
  void* staging = nullptr;
  size_t block_bytes = 0;
  int staging_blocks = 0;
};

class UcxTransport {
 public:
  static absl::StatusOr<std::unique_ptr<UcxTransport>> Create(const UcxOptions& options);

  // Breaks off whatever is under way.
  virtual ~UcxTransport() = default;

  virtual const std::string& address() const = 0;
  // What carried the latest chunk, such as "cuda_ipc"; empty before the first.
  virtual const std::string& chunk_transport() const = 0;

  // The network actions of handoff.h.
  virtual void Perform(SendMessage action) = 0;
  virtual void Perform(SendChunk action) = 0;
  virtual void Perform(ReceiveChunk action) = 0;
  virtual void Perform(DropChunk action) = 0;
  virtual void Perform(Disconnect action) = 0;

  // Lets UCX work for a short while.
  virtual std::vector<NetworkEvent> Poll() = 0;
  // Sleeps until Poll may have work, Wake is called or the deadline comes. May return early.
  virtual void Wait(std::optional<HandoffTime> deadline) = 0;
  // Ends the current Wait, or else the next.
  virtual void Wake() = 0;
};

}  // namespace baton
