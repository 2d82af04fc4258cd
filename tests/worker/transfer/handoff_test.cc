// The hand-off protocol, with every message, copy and chunk carried by hand. A block is one number.
#include "worker/transfer/handoff.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/overload.h"
#include "absl/status/status_matchers.h"
#include "worker/transfer/handoff_wire.h"

namespace baton {
namespace {

using absl::StatusCode;
using absl_testing::IsOk;
using absl_testing::StatusIs;
using std::chrono::milliseconds;
using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr size_t kBlockBytes = 64;
constexpr int kStagingBlocks = 16;  // So a chunk is 4 blocks.
constexpr milliseconds kTimeout(1000);
// Each worker's first blocks are its cache; fetches go to the ones after.
constexpr int kCached = 100;
constexpr int kEmpty = -1;

BlockHash HashOf(int block) { return {{static_cast<uint8_t>(block)}}; }

HandoffConfig ConfigOf(const std::string& name) {
  HandoffConfig config = {.worker_id = name + "-1",
                          .address = name,
                          .block_bytes = kBlockBytes,
                          .staging_blocks = kStagingBlocks,
                          .timeout = kTimeout};
  config.identity.set_model("llama");
  config.identity.set_dtype("bfloat16");
  config.identity.set_layout("paged");
  return config;
}

struct Worker {
  Worker(const HandoffConfig& config, int first_value)
      : name(config.address), handoff(config), staging(config.staging_blocks, kEmpty) {
    std::iota(pool.begin(), pool.begin() + kCached, first_value);
  }

  std::string name;
  Handoff handoff;
  std::vector<int> pool = std::vector<int>(4000, kEmpty);
  std::vector<int> staging;
  int next_free = kCached;
  // What it has asked for and not yet been given.
  std::deque<HandoffAction> pending;
  std::set<LeaseId> pins;
  int num_blocks_sent = 0;
  std::map<LeaseId, FetchDone> done;
  bool frozen = false;
  std::vector<std::function<void()>> inbox;
};

class HandoffTest : public testing::Test {
 protected:
  struct Order {
    Worker* to;
    Worker* from;
    int first;
    int first_reserved;
  };
  struct Flight {
    Worker* from;
    SendChunk send;
    bool answered = false;
  };
  using Filter = std::function<bool(const HandoffAction&)>;

  template <typename Action>
  static bool Is(const HandoffAction& action) {
    return std::holds_alternative<Action>(action);
  }

  Worker& Add(const HandoffConfig& config) {
    return workers_.emplace_back(config, 1000 * static_cast<int>(workers_.size() + 1));
  }
  Worker& Find(const std::string& name) {
    return *std::ranges::find(workers_, name, &Worker::name);
  }

  LeaseId Fetch(Worker& to, Worker& from, int first, int count) {
    const LeaseId lease = orders_.size() + 1;
    orders_[lease] = {&to, &from, first, to.next_free};
    FetchOrder order = {lease, from.name + "-1", from.name};
    for (int i = 0; i < count; ++i) {
      order.hashes.push_back(HashOf(first + i));
      order.blocks.push_back(to.next_free++);
    }
    to.handoff.Fetch(std::move(order), now_);
    return lease;
  }

  // Carries out the first action of each worker that is not held back. False if there was none.
  bool Step(const Filter& hold = nullptr) {
    bool acted = false;
    for (Worker& worker : workers_) {
      if (worker.frozen) continue;
      for (const auto& deliver : std::exchange(worker.inbox, {})) deliver();
      std::ranges::move(worker.handoff.TakeActions(), std::back_inserter(worker.pending));
      const auto next = std::ranges::find_if(
          worker.pending, [&](const HandoffAction& action) { return !hold || !hold(action); });
      if (next == worker.pending.end()) continue;
      const HandoffAction action = std::move(*next);
      worker.pending.erase(next);
      Perform(worker, action);
      acted = true;
    }
    return acted;
  }
  void Run(const Filter& hold = nullptr) {
    while (Step(hold)) {
    }
  }

  // Ticks only when asked to, as a driver does.
  void Pass(milliseconds duration) {
    now_ += duration;
    for (Worker& worker : workers_) {
      if (worker.frozen || worker.handoff.next_tick().value_or(HandoffTime::max()) > now_) continue;
      worker.handoff.Tick(now_);
      EXPECT_GT(worker.handoff.next_tick().value_or(HandoffTime::max()), now_);
    }
  }

  void Perform(Worker& self, const HandoffAction& action) {
    const absl::Overload perform{
        [&](const PinBlocks& pin) {
          std::vector<int32_t> blocks;
          for (const BlockHash& hash : pin.hashes) {
            if (hash.bytes[0] < kCached) blocks.push_back(hash.bytes[0]);
          }
          EXPECT_TRUE(self.pins.insert(pin.lease).second);
          self.handoff.OnPinned(pin.lease, blocks, now_);
        },
        [&](const UnpinBlocks& unpin) {
          EXPECT_EQ(self.pins.erase(unpin.lease), 1);
          self.num_blocks_sent += unpin.num_sent;
        },
        [&](const FetchDone& done) { EXPECT_TRUE(self.done.emplace(done.lease, done).second); },
        [&](const GatherBlocks& gather) {
          int slot = gather.slot;
          for (const int32_t block : gather.blocks) self.staging.at(slot++) = self.pool[block];
          self.handoff.OnGathered(gather.slot, now_);
        },
        [&](const ScatterBlocks& scatter) {
          int slot = scatter.slot;
          for (const int32_t block : scatter.blocks) self.pool[block] = self.staging.at(slot++);
          self.handoff.OnScattered(scatter.slot, now_);
        },
        [&](const SendMessage& send) {
          if (lose_ && lose_()) return;
          Worker& peer = Find(send.peer);
          peer.inbox.emplace_back(
              [this, &peer, send] { peer.handoff.OnMessage(send.bytes, now_); });
        },
        [&](const SendChunk& send) { Send(self, send); },
        [&](const ReceiveChunk& receive) {
          // Like cma and cuda_ipc, it reads whatever the sender's slot holds by now.
          Flight& flight = flights_.at(receive.ticket);
          std::copy_n(flight.from->staging.begin() + flight.send.slot, receive.num_blocks,
                      self.staging.begin() + receive.slot);
          self.handoff.OnChunkReceived(receive.slot, receive_status_, now_);
          Answer(flight, absl::OkStatus());
        },
        [&](const DropChunk& drop) {
          ++num_dropped_;
          Answer(flights_.at(drop.ticket), absl::OkStatus());
        },
        [&](const Disconnect& disconnect) {
          for (Flight& flight : flights_) {
            if (flight.from != &self || flight.send.peer != disconnect.peer) continue;
            Answer(flight, absl::CancelledError());
          }
        },
    };
    std::visit(perform, action);
  }

  void Send(Worker& self, const SendChunk& send) {
    Worker& peer = Find(send.peer);
    peer.inbox.emplace_back([this, &peer, send, ticket = flights_.size()] {
      peer.handoff.OnChunk(ticket, send.header, send.num_blocks * kBlockBytes, now_);
    });
    flights_.push_back({&self, send});
  }
  void Answer(Flight& flight, const absl::Status& status) {
    if (std::exchange(flight.answered, true)) return;
    flight.from->inbox.emplace_back([this, &flight, status] {
      flight.from->handoff.OnChunkSent(flight.send.slot, status, now_);
    });
  }

  // The fetch is over; it reported `num_blocks`, and those hold the source's values.
  void ExpectDone(LeaseId lease, int num_blocks, StatusCode code = StatusCode::kOk) {
    const Order& order = orders_.at(lease);
    ASSERT_TRUE(order.to->done.contains(lease)) << "lease " << lease;
    EXPECT_THAT(order.to->done[lease].status, StatusIs(code));
    ASSERT_EQ(order.to->done[lease].num_blocks, num_blocks);
    for (int i = 0; i < num_blocks; ++i) {
      EXPECT_EQ(order.to->pool[order.first_reserved + i], order.from->pool[order.first + i]);
    }
  }
  static std::vector<int> Reserved(const Worker& worker) {
    return {worker.pool.begin() + kCached, worker.pool.begin() + worker.next_free};
  }

  // No test leaves a transfer, a pin or a slot behind.
  void TearDown() override {
    for (Worker& worker : workers_) {
      EXPECT_TRUE(worker.handoff.idle()) << worker.name;
      EXPECT_FALSE(worker.handoff.next_tick());
      EXPECT_THAT(worker.pins, IsEmpty()) << worker.name;
    }
    receive_status_ = absl::OkStatus();
    Fetch(b_, a_, 0, 40);
    Run(Is<ScatterBlocks>);
    EXPECT_EQ(std::ranges::count_if(b_.pending, Is<ScatterBlocks>), 3);
    EXPECT_EQ(std::ranges::count(flights_, false, &Flight::answered), 3);
  }

  HandoffTime now_;
  std::list<Worker> workers_;
  std::map<LeaseId, Order> orders_;
  std::deque<Flight> flights_;
  absl::Status receive_status_;
  // Whether to lose the next message.
  std::function<bool()> lose_;
  int num_dropped_ = 0;
  Worker& a_ = Add(ConfigOf("a"));
  Worker& b_ = Add(ConfigOf("b"));
};

TEST_F(HandoffTest, MovesBlocksInFewChunks) {
  const LeaseId lease = Fetch(b_, a_, 7, 30);
  Pass(milliseconds(40));
  Run();
  ExpectDone(lease, 30);
  EXPECT_DOUBLE_EQ(b_.done[lease].seconds, 0.04);
  EXPECT_EQ(flights_.size(), 8);
  EXPECT_EQ(a_.num_blocks_sent, 30);
}

TEST_F(HandoffTest, SendsAsManyAsTheSourceHas) {
  const LeaseId some = Fetch(b_, a_, kCached - 5, 20);
  const LeaseId none = Fetch(b_, a_, kCached, 20);
  const LeaseId empty = Fetch(b_, a_, 0, 0);
  Run();
  ExpectDone(some, 5);
  ExpectDone(none, 0);
  ExpectDone(empty, 0);
}

TEST_F(HandoffTest, ChunksFitTheSmallerBuffer) {
  HandoffConfig config = ConfigOf("small");
  config.staging_blocks = kMinStagingBlocks;
  Worker& small = Add(config);
  const LeaseId in = Fetch(small, a_, 0, 9);
  const LeaseId out = Fetch(a_, small, 0, 9);
  Run();
  ExpectDone(in, 9);
  ExpectDone(out, 9);
}

TEST_F(HandoffTest, RefusesByName) {
  const std::map<std::string, std::function<void(HandoffConfig&)>> changes = {
      {R"(model is "qwen", not "llama")", [](auto& config) { config.identity.set_model("qwen"); }},
      {R"(dtype is "fp8")", [](auto& config) { config.identity.set_dtype("fp8"); }},
      {R"(layout is "a\nb")", [](auto& config) { config.identity.set_layout("a\nb"); }},
      {R"(heads is "0 to 1", not "0 to 0")", [](auto& config) { config.heads = {0, 2}; }},
      {R"(block_bytes is "128")", [](auto& config) { config.block_bytes = 128; }},
      {R"(worker_id is "restarted")", [](auto& config) { config.worker_id = "restarted"; }},
  };
  for (const auto& [expected, change] : changes) {
    HandoffConfig config = ConfigOf(std::to_string(workers_.size()));
    change(config);
    const LeaseId lease = Fetch(b_, Add(config), 0, 8);
    Run(Is<PinBlocks>);
    ExpectDone(lease, 0, StatusCode::kFailedPrecondition);
    EXPECT_THAT(b_.done[lease].status.message(), HasSubstr(expected));
  }
}

TEST_F(HandoffTest, UnpinsOnlyOnceNoChunkIsOnItsWay) {
  const LeaseId lease = Fetch(b_, a_, 0, 12);
  Run(Is<ReceiveChunk>);
  EXPECT_THAT(a_.pins, testing::ElementsAre(lease));
  Run(Is<ScatterBlocks>);
  EXPECT_THAT(a_.pins, IsEmpty());
  Run();
  ExpectDone(lease, 12);
}

TEST_F(HandoffTest, MessagesMayComeAfterTheirChunksInAnyOrder) {
  const LeaseId lease = Fetch(b_, a_, 0, 10);
  Run(Is<PinBlocks>);
  Run(Is<SendMessage>);
  EXPECT_THAT(Reserved(b_), Each(kEmpty));
  std::ranges::reverse(a_.pending);
  Run();
  ExpectDone(lease, 10);
}

TEST_F(HandoffTest, CancelAtAnyMomentLeaksNothingAndEndsAllWrites) {
  for (int steps = 0; steps < 60; ++steps) {
    const LeaseId lease = Fetch(b_, a_, 0, 22);
    for (int i = 0; i < steps; ++i) Step();
    b_.handoff.Cancel(lease, now_);
    while (!b_.done.contains(lease)) ASSERT_TRUE(Step());
    const std::vector<int> when_done = Reserved(b_);
    Run();
    EXPECT_EQ(Reserved(b_), when_done);
    const FetchDone& done = b_.done[lease];
    ExpectDone(lease, done.num_blocks, done.status.ok() ? StatusCode::kOk : StatusCode::kCancelled);
    ASSERT_TRUE(a_.handoff.idle() && b_.handoff.idle()) << steps;
  }
  EXPECT_THAT(b_.done.rbegin()->second.status, IsOk());
}

TEST_F(HandoffTest, CancelStopsTheSource) {
  const LeaseId lease = Fetch(b_, a_, 0, 80);
  Run(Is<PinBlocks>);
  b_.handoff.Cancel(lease, now_);
  Run(Is<PinBlocks>);
  Run();
  ExpectDone(lease, 0, StatusCode::kCancelled);
  EXPECT_THAT(flights_, IsEmpty());
}

TEST_F(HandoffTest, CancelWaitsForScatters) {
  const LeaseId lease = Fetch(b_, a_, 0, 40);
  Run(Is<ScatterBlocks>);
  b_.handoff.Cancel(lease, now_);
  Run(Is<ScatterBlocks>);
  EXPECT_THAT(b_.done, IsEmpty());
  Run();
  ExpectDone(lease, 12, StatusCode::kCancelled);
}

TEST_F(HandoffTest, LateChunksCannotTouchReusedBlocks) {
  const LeaseId late = Fetch(b_, a_, 0, 12);
  Run(Is<SendChunk>);
  b_.handoff.Cancel(late, now_);
  Run(Is<SendChunk>);
  ExpectDone(late, 0, StatusCode::kCancelled);

  b_.next_free = kCached;
  const LeaseId next = Fetch(b_, Add(ConfigOf("c")), 50, 12);
  a_.frozen = true;
  Run();
  a_.frozen = false;
  Run();
  EXPECT_EQ(num_dropped_, 3);
  ExpectDone(next, 12);
}

TEST_F(HandoffTest, ASlotIsNotReusedWhileAReceiveIsUnanswered) {
  const LeaseId stuck = Fetch(b_, a_, 0, 12);
  Run(Is<ReceiveChunk>);
  const std::deque<HandoffAction> receives = std::exchange(b_.pending, {});
  b_.handoff.OnPeerError("a", absl::UnavailableError("reset"), now_);
  const LeaseId next = Fetch(b_, Add(ConfigOf("c")), 0, 4);
  Run();
  ExpectDone(stuck, 0, StatusCode::kUnavailable);
  EXPECT_FALSE(b_.done.contains(next));
  b_.pending = receives;
  Run();
  ExpectDone(next, 4);
}

TEST_F(HandoffTest, AFrozenPeerAtAnyMomentCostsOneTimeoutAndNoData) {
  Worker& c = Add(ConfigOf("c"));
  for (int round = 0; round < 80; ++round) {
    Worker& frozen = round % 2 == 0 ? a_ : b_;
    Worker& awake = round % 2 == 0 ? b_ : a_;
    const LeaseId lease = Fetch(b_, a_, 0, 22);
    for (int i = 0; i < round / 2; ++i) Step();
    frozen.frozen = true;
    Run();
    Pass(kTimeout);
    Run();
    ASSERT_TRUE(awake.handoff.idle()) << round;
    EXPECT_THAT(awake.pins, IsEmpty());

    // Other values pass through the slots that the frozen peer may still read.
    const LeaseId other = Fetch(c, awake, 60, 12);
    Run();
    ExpectDone(other, 12);
    frozen.frozen = false;
    Run();
    Pass(kTimeout);
    Run();
    ExpectDone(lease, b_.done[lease].num_blocks, b_.done[lease].status.code());
  }
}

TEST_F(HandoffTest, DataReadAfterTheSourceGaveUpIsNeverScattered) {
  const LeaseId lease = Fetch(b_, a_, 0, 12);
  Run(Is<ReceiveChunk>);
  b_.frozen = true;
  Pass(kTimeout);
  Fetch(Add(ConfigOf("c")), a_, 50, 12);
  Run();
  now_ -= kTimeout;  // Its clock stood still too, so its lease is alive.
  b_.frozen = false;
  Run();
  EXPECT_THAT(b_.staging, testing::Contains(a_.pool[50]));
  Pass(kTimeout);
  Run();
  ExpectDone(lease, 0, StatusCode::kDeadlineExceeded);
  EXPECT_THAT(Reserved(b_), Each(kEmpty));
}

TEST_F(HandoffTest, APeerErrorEndsThatPeersTransfersAlone) {
  Worker& c = Add(ConfigOf("c"));
  const LeaseId broken = Fetch(b_, a_, 0, 40);
  const LeaseId healthy = Fetch(b_, c, 0, 40);
  Run(Is<GatherBlocks>);
  b_.handoff.OnPeerError("a", absl::UnavailableError("reset by peer"), now_);
  a_.handoff.OnPeerError("b", absl::UnavailableError("reset by peer"), now_);
  Run(Is<GatherBlocks>);
  EXPECT_THAT(a_.pins, testing::ElementsAre(broken)) << "Gathers still read the blocks";
  Run();
  ExpectDone(broken, 0, StatusCode::kUnavailable);
  EXPECT_THAT(b_.done[broken].status.message(), HasSubstr("reset by peer"));
  ExpectDone(healthy, 40);
}

TEST_F(HandoffTest, AFailedReceiveIsNotScattered) {
  receive_status_ = absl::UnavailableError("I/O error");
  const LeaseId lease = Fetch(b_, a_, 0, 12);
  Run();
  ExpectDone(lease, 0, StatusCode::kUnavailable);
  EXPECT_THAT(Reserved(b_), Each(kEmpty));
}

TEST_F(HandoffTest, LosingAnyOneMessageEndsAtTheDeadline) {
  for (int lost = 0; lost < 8; ++lost) {
    const LeaseId lease = Fetch(b_, a_, 0, 24);  // A request, an offer and six seals.
    int seen = 0;
    lose_ = [&] { return seen++ == lost; };
    Run();
    Pass(kTimeout - milliseconds(1));
    Run();
    EXPECT_FALSE(b_.done.contains(lease));
    Pass(milliseconds(1));
    Run();
    ExpectDone(lease, lost == 1 ? 24 : std::max(0, 4 * (lost - 2)), StatusCode::kDeadlineExceeded);
  }
  lose_ = nullptr;
}

TEST_F(HandoffTest, QueuedTransfersOutliveTheTimeout) {
  // Queues form at a, which sends to many, and at b, which receives from many, and each of the two
  // also does the opposite.
  std::vector<LeaseId> leases;
  for (int i = 0; i < 16; ++i) {
    Worker& other = Add(ConfigOf(std::to_string(i)));
    for (const LeaseId lease : {Fetch(other, a_, i, 9), Fetch(b_, other, i, 9), Fetch(b_, a_, i, 9),
                                Fetch(a_, b_, i, 9)}) {
      leases.push_back(lease);
    }
  }
  const HandoffTime start = now_;
  for (int i = 0; i < 1000 && !(a_.handoff.idle() && b_.handoff.idle()); ++i) {
    Run(Is<ScatterBlocks>);
    Pass(kTimeout / 5);
    Step();
  }
  Run();
  EXPECT_GT(now_ - start, 10 * kTimeout);
  for (const LeaseId lease : leases) ExpectDone(lease, 9);
}

TEST_F(HandoffTest, AShortTransferDoesNotWaitForALongOne) {
  const LeaseId large = Fetch(b_, a_, 0, 100);
  const LeaseId small = Fetch(b_, a_, 0, 2);
  while (!b_.done.contains(small)) ASSERT_TRUE(Step());
  EXPECT_LT(flights_.size(), 12);
  Run();
  ExpectDone(large, 100);
}

TEST_F(HandoffTest, DropsChunksThatDoNotFitTheLease) {
  const LeaseId lease = Fetch(b_, a_, 0, 10);
  Run(Is<ReceiveChunk>);
  const LeaseId untouched = Fetch(b_, a_, 0, 10);
  std::ranges::move(b_.handoff.TakeActions(), std::back_inserter(b_.pending));
  const std::pair<std::string, int> chunks[] = {
      {EncodeWire({99, WireChunk{0, 1}}), 1},
      {EncodeWire({lease, WireChunk{3, 2}}), 2},  // Those have come.
      {EncodeWire({untouched, WireChunk{8, 3}}), 3},
      {EncodeWire({untouched, WireChunk{0x7fffffff, 4}}), 4},
      {EncodeWire({untouched, WireChunk{-1, 2}}), 2},
      {EncodeWire({untouched, WireChunk{0, 0}}), 0},
      {EncodeWire({untouched, WireChunk{0, 5}}), 5},
      {EncodeWire({untouched, WireChunk{0, 2}}), 3},
      {EncodeWire({untouched, WireSeal{0}}), 1},
      {"", 1},
  };
  for (const auto& [header, num_blocks] : chunks) {
    b_.handoff.OnChunk(77, header, num_blocks * kBlockBytes, now_);
    EXPECT_THAT(b_.handoff.TakeActions(), testing::ElementsAre(testing::Truly(Is<DropChunk>)));
  }
  b_.handoff.OnMessage(EncodeWire({untouched, WireOffer{11}}), now_);
  b_.handoff.OnMessage(EncodeWire({untouched, WireSeal{10}}), now_);
  Run();
  ExpectDone(lease, 10);
  ExpectDone(untouched, 10);
}

TEST(HandoffWireTest, HasTheDocumentedBytes) {
  EXPECT_EQ(EncodeWire({0x0807060504030201, WireChunk{0x0102, 3}}),
            std::string("\2\5\1\2\3\4\5\6\7\10\2\1\0\0\3\0\0\0", 18));
}

TEST(HandoffWireTest, ReadsWholeMessagesOfItsVersionAndNothingElse) {
  const WireRequest request = {"address",         "id", ConfigOf("a").identity,
                               uint64_t{1} << 40, 64,   {HashOf(200), HashOf(1)}};
  const WireBody bodies[] = {request,           WireCancel{},      WireDestinationQueued{},
                             WireOffer{70'000}, WireRefusal{"x"},  WireChunk{1, 2},
                             WireSeal{3},       WireSourceQueued{}};
  for (const WireBody& body : bodies) {
    const std::string bytes = EncodeWire({~LeaseId{5}, body});
    const std::optional<WireMessage> decoded = DecodeWire(bytes);
    ASSERT_TRUE(decoded);
    EXPECT_EQ(EncodeWire(*decoded), bytes);
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_FALSE(DecodeWire(bytes.substr(0, size)));
    }
    EXPECT_FALSE(DecodeWire(bytes + '\0'));
    EXPECT_FALSE(DecodeWire('\1' + bytes.substr(1)));
    // Whatever a damaged message is taken for, it is exactly that.
    for (size_t i = 0; i < bytes.size(); ++i) {
      std::string damaged = bytes;
      damaged[i] ^= 0x7f;
      if (const auto message = DecodeWire(damaged)) {
        EXPECT_EQ(EncodeWire(*message), damaged);
      }
    }
  }
}

}  // namespace
}  // namespace baton
