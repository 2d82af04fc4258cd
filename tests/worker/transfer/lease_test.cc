// A real agent against a UCX peer that ignores the rules of the protocol.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/log/check.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/transfer/handoff_wire.h"
#include "worker/transfer/transfer_agent.h"
#include "worker/transfer/ucx_transport.h"

namespace baton {
namespace {

constexpr int kLayers = 2;
constexpr int kBlocks = 8;
constexpr HeadRange kHeld = {4, 3};
constexpr size_t kTileBytes = 64;
constexpr size_t kHeadBytes = kLayers * 2 * kTileBytes;
constexpr size_t kBlockBytes = kHeld.count * kHeadBytes;
constexpr int kStagingBlocks = 8;  // So a chunk is up to 2 blocks.

class UnrulyPeer {
 public:
  const std::string& address() const { return network_->address(); }

  template <typename Event>
  Event Await() {
    const HandoffTime deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (std::chrono::steady_clock::now() < deadline) {
      for (NetworkEvent& event : network_->Poll()) {
        if (auto* wanted = std::get_if<Event>(&event)) return std::move(*wanted);
      }
      network_->Wait(deadline);
    }
    CHECK(false) << "The agent is silent";
  }

  void Send(const std::string& to, LeaseId lease, WireBody body) {
    network_->Perform(SendMessage{to, EncodeWire({lease, std::move(body)})});
  }

  // Returns once the agent has taken or dropped the chunk.
  void Push(const std::string& to, LeaseId lease, WireChunk range, size_t num_bytes, char fill) {
    std::ranges::fill(staging_, fill);
    Send(to, lease, WireSeal{range.first_block});
    network_->Perform(
        SendChunk{to, EncodeWire({lease, range}), /*slot=*/0, range.num_blocks, num_bytes});
    Await<ChunkSent>();
  }

 private:
  std::vector<char> staging_ = std::vector<char>(kStagingBlocks * kBlockBytes);
  const std::unique_ptr<UcxTransport> network_ =
      UcxTransport::Create({"127.0.0.1", staging_.data(), kBlockBytes, kStagingBlocks}).value();
};

TEST(LeaseTest, APeerCanWriteOnlyTheBlocksAndHeadsLeasedToIt) {
  std::string cache(kBlocks * kBlockBytes, '.');
  std::vector<char> staging(kStagingBlocks * kBlockBytes);
  const KvPool pool = {cache.data(), kLayers, kBlocks, kBlockBytes / kLayers};
  std::promise<FetchDone> done;
  const std::unique_ptr<Backend> backend = CreateCpuBackend(1);
  std::unique_ptr<TransferAgent> agent =
      TransferAgent::Create(
          {.timeout = std::chrono::minutes(1),
           .pool = pool,
           .heads = kHeld,
           .staging = staging.data(),
           .staging_bytes = staging.size(),
           .copier = backend->CreateBlockCopier(),
           .on_event =
               [&](const TransferEvent& event) { done.set_value(std::get<FetchDone>(event)); }})
          .value();
  const std::string to = agent->address();
  UnrulyPeer peer;
  peer.Push(to, NewLeaseId(), {0, 1}, kBlockBytes, 'x');

  agent->Fetch({.lease = NewLeaseId(),
                .peer_address = peer.address(),
                .hashes = std::vector<BlockHash>(2),
                .blocks = {5, 2},
                .heads = HeadRange{5, 1}});
  const LeaseId lease = DecodeWire(peer.Await<MessageArrived>().bytes).value().lease;
  peer.Send(to, lease, WireOffer{kBlocks});
  peer.Push(to, lease + 1, {0, 1}, kHeadBytes, 'x');
  peer.Push(to, lease, {1, 2}, 2 * kHeadBytes, 'x');
  peer.Push(to, lease, {2, 1}, kHeadBytes, 'x');
  peer.Push(to, lease, {-1, 1}, kHeadBytes, 'x');
  peer.Push(to, lease, {0, 1}, kBlockBytes, 'x');
  peer.Push(to, lease, {0, 2}, 2 * kHeadBytes, 'o');
  peer.Push(to, lease, {0, 1}, kHeadBytes, 'x');
  peer.Send(to, lease, WireOffer{2});
  peer.Push(to, lease, {1, 1}, kHeadBytes, 'x');
  EXPECT_EQ(done.get_future().get().num_blocks, 2);
  // The lease has ended.
  peer.Push(to, lease, {0, 2}, 2 * kHeadBytes, 'x');
  agent.reset();

  std::string expected(cache.size(), '.');
  for (const int block : {5, 2}) {
    for (int layer = 0; layer < kLayers; ++layer) {
      // The middle one of three heads, among the keys and among the values.
      for (const int tile : {1, 4}) {
        expected.replace(pool.Offset(layer, block) + tile * kTileBytes, kTileBytes, kTileBytes,
                         'o');
      }
    }
  }
  EXPECT_EQ(cache, expected);
}

}  // namespace
}  // namespace baton
