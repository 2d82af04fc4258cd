// Agents over real UCX on loopback: in one process, and against processes that die or freeze.
#include "worker/transfer/transfer_agent.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_matchers.h"
#include "kernels/cpu/cpu_backend.h"

namespace baton {
namespace {

using absl::StatusCode;
using absl_testing::IsOk;
using absl_testing::StatusIs;
using std::chrono::milliseconds;
using testing::HasSubstr;

constexpr int kLayers = 2;
constexpr size_t kLayerBlockBytes = 128 << 10;
// A worker's first blocks are its cache; fetches go to as many after.
constexpr int kCached = 64;
constexpr int kStagingBlocks = 16;
constexpr milliseconds kLongTimeout(60'000);

struct Peer {
  int id = 0;
  std::string address;
};

// A stand-in for an engine.
class Worker {
 public:
  explicit Worker(int id, milliseconds timeout = kLongTimeout, const std::string& model = "llama")
      : id_(id) {
    for (int block = 0; block < kCached; ++block) {
      for (int layer = 0; layer < kLayers; ++layer) {
        std::memset(Data(layer, block), Value(id, layer, block), kLayerBlockBytes);
      }
    }
    TransferOptions options = {.worker_id = std::to_string(id),
                               .timeout = timeout,
                               .pool = pool_,
                               .staging = staging_.get(),
                               .staging_bytes = kStagingBlocks * pool_.block_bytes(),
                               .copier = backend_->CreateBlockCopier(),
                               .on_event = [this](const TransferEvent& event) { OnEvent(event); }};
    options.identity.set_model(model);
    auto agent = TransferAgent::Create(std::move(options));
    CHECK_OK(agent);
    const std::lock_guard lock(mutex_);
    agent_ = agent->get();
    owner_ = *std::move(agent);
  }

  TransferAgent& agent() { return *agent_; }
  Peer peer() const { return {id_, agent_->address()}; }

  // Into the blocks from kCached + first.
  LeaseId Start(const Peer& from, int first, int count) {
    FetchOrder order = {NewLeaseId(), std::to_string(from.id), from.address};
    for (int block = first; block < first + count; ++block) {
      order.hashes.push_back({{static_cast<uint8_t>(block)}});
      order.blocks.push_back(kCached + block);
      for (int layer = 0; layer < kLayers; ++layer) *Data(layer, kCached + block) = 0;
    }
    const LeaseId lease = order.lease;
    orders_[lease] = {from.id, first};
    agent_->Fetch(std::move(order));
    return lease;
  }

  // Gives DataLoss if a block that is reported complete does not hold the peer's bytes.
  FetchDone Finish(LeaseId lease) {
    std::unique_lock lock(mutex_);
    CHECK(changed_.wait_for(lock, kLongTimeout, [&] { return done_.contains(lease); }));
    FetchDone done = done_.extract(lease).mapped();
    lock.unlock();
    const auto [peer_id, first] = orders_.extract(lease).mapped();
    for (int block = first; block < first + done.num_blocks; ++block) {
      for (int layer = 0; layer < kLayers; ++layer) {
        const uint8_t* data = Data(layer, kCached + block);
        const bool uniform = std::memcmp(data, data + 1, kLayerBlockBytes - 1) == 0;
        if (!uniform || *data != Value(peer_id, layer, block))
          done.status = absl::DataLossError("");
      }
    }
    return done;
  }
  FetchDone FetchAll(const Peer& from) { return Finish(Start(from, 0, kCached)); }

  bool WaitUntilUnpinned() {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kLongTimeout, [&] { return num_pins_ == 0; });
  }

 private:
  static int Value(int id, int layer, int block) { return 1 + (id * 37 + block * 2 + layer) % 251; }
  uint8_t* Data(int layer, int block) const {
    return static_cast<uint8_t*>(pool_.data) + pool_.Offset(layer, block);
  }

  void OnEvent(const TransferEvent& event) {
    const std::lock_guard lock(mutex_);
    if (const auto* pin = std::get_if<PinBlocks>(&event)) {
      ++num_pins_;
      std::vector<int32_t> blocks(pin->hashes.size());
      std::iota(blocks.begin(), blocks.end(), pin->hashes[0].bytes[0]);
      agent_->Pinned(pin->lease, blocks);
    } else if (const auto* done = std::get_if<FetchDone>(&event)) {
      done_[done->lease] = *done;
    } else {
      --num_pins_;
    }
    changed_.notify_all();
  }

  const int id_;
  std::unique_ptr<Backend> backend_ = CreateCpuBackend(1);
  Buffer cache_ = *backend_->Allocate(2 * kCached * kLayers * kLayerBlockBytes);
  Buffer staging_ = *backend_->Allocate(kStagingBlocks * kLayers * kLayerBlockBytes);
  const KvPool pool_ = {cache_.get(), kLayers, 2 * kCached, kLayerBlockBytes};
  // The peer's id and the first block.
  std::map<LeaseId, std::pair<int, int>> orders_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<LeaseId, FetchDone> done_;
  int num_pins_ = 0;

  // Stays set for the events that come while the agent is being destroyed.
  TransferAgent* agent_ = nullptr;
  std::unique_ptr<TransferAgent> owner_;
};

TEST(TransferAgentTest, ManyTransfersGoBothWaysAtOnce) {
  Worker a(1);
  Worker b(2);
  EXPECT_EQ(a.agent().transport(), "");
  std::vector<std::pair<Worker*, LeaseId>> fetches;
  for (int first = 0, count = 1; first + count <= kCached; first += count++) {
    fetches.emplace_back(&a, a.Start(b.peer(), first, count));
    fetches.emplace_back(&b, b.Start(a.peer(), first, count));
  }
  for (size_t i = 0; i < fetches.size(); ++i) {
    const FetchDone done = fetches[i].first->Finish(fetches[i].second);
    EXPECT_THAT(done.status, IsOk());
    EXPECT_EQ(done.num_blocks, i / 2 + 1);
  }
  EXPECT_TRUE(a.WaitUntilUnpinned() && b.WaitUntilUnpinned());
  EXPECT_THAT(a.agent().transport(), testing::AnyOf("cma", "tcp"));
}

TEST(TransferAgentTest, CancelReachesBothEnds) {
  Worker a(1);
  Worker b(2);
  for (int delay = 0; delay < 10; ++delay) {
    const LeaseId lease = b.Start(a.peer(), 0, kCached);
    std::this_thread::sleep_for(std::chrono::microseconds(500 * delay));
    b.agent().Cancel(lease);
    EXPECT_THAT(b.Finish(lease).status, testing::AnyOf(IsOk(), StatusIs(StatusCode::kCancelled)));
  }
  EXPECT_THAT(b.FetchAll(a.peer()).status, IsOk());
  EXPECT_TRUE(a.WaitUntilUnpinned());
}

TEST(TransferAgentTest, SaysWhyAPeerCannotServe) {
  Worker worker(1);
  const Worker other_model(2, kLongTimeout, "qwen");
  EXPECT_THAT(worker.FetchAll(other_model.peer()).status,
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("model")));

  const Peer gone = Worker(3).peer();
  EXPECT_THAT(worker.FetchAll(gone).status, StatusIs(StatusCode::kUnavailable, HasSubstr("UCX")));
  for (const std::string& address :
       {std::string(), std::string("garbage!!"), gone.address.substr(1)}) {
    EXPECT_THAT(worker.FetchAll({3, address}).status,
                StatusIs(StatusCode::kUnavailable, HasSubstr("Address not valid")));
  }
}

TEST(TransferAgentTest, RefusesATinyBuffer) {
  EXPECT_THAT(TransferAgent::Create({.pool = {nullptr, 2, 8, 512}, .staging_bytes = 2047}),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("2 KV blocks of 1024 bytes")));
}

TEST(TransferAgentTest, SleepsWhenIdleAndTakesNoSignals) {
  Worker a(1);
  Worker b(2);
  EXPECT_THAT(b.FetchAll(a.peer()).status, IsOk());
  const std::clock_t start = std::clock();
  std::this_thread::sleep_for(milliseconds(300));
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 100);

#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
  GTEST_SKIP() << "the sanitizer takes signals for itself";
#endif
  for (const int signal : {SIGHUP, SIGSEGV, SIGBUS, SIGILL, SIGFPE}) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    EXPECT_THAT(action.sa_handler, testing::AnyOf(SIG_DFL, SIG_IGN)) << signal;
  }
}

// Short, because each freeze lasts longer. A loaded machine may miss it, so the tests try again.
constexpr milliseconds kShortTimeout(250);

// A worker in a process of its own, which fetches from its parent again and again, and exits if
// it is ever given wrong bytes. Make it while the parent has no threads.
class Child {
 public:
  explicit Child(int id, milliseconds pause = milliseconds(2)) : id_(id), pause_(pause) {
    int sockets[2];
    PCHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    pid_ = fork();
    PCHECK(pid_ >= 0);
    socket_ = sockets[pid_ == 0 ? 0 : 1];
    close(sockets[pid_ == 0 ? 1 : 0]);
    if (pid_ == 0) Serve();
  }
  ~Child() {
    kill(pid_, SIGKILL);
    int status = 0;
    waitpid(pid_, &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << "Child ended: " << status;
    close(socket_);
  }

  Peer Start(const Peer& parent) {
    Send(parent.address);
    return {id_, Receive()};
  }
  void Signal(int signal) const { kill(pid_, signal); }

 private:
  [[noreturn]] void Serve() {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const Peer parent = {0, Receive()};
    Worker worker(id_, kShortTimeout);
    Send(worker.peer().address);
    while (!absl::IsDataLoss(worker.FetchAll(parent).status)) {
      std::this_thread::sleep_for(pause_);
    }
    _exit(1);
  }

  void Send(const std::string& bytes) const {
    PCHECK(send(socket_, bytes.data(), bytes.size(), 0) > 0);
  }
  std::string Receive() const {
    std::string bytes(1 << 16, '\0');
    const ssize_t size = recv(socket_, bytes.data(), bytes.size(), 0);
    PCHECK(size > 0);
    bytes.resize(size);
    return bytes;
  }

  const int id_;
  const milliseconds pause_;
  pid_t pid_ = 0;
  int socket_ = -1;
};

// The parameter is UCX_TLS, or empty for Baton's own choice.
class TransferFaultTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (!GetParam().empty()) setenv("UCX_TLS", GetParam().c_str(), 1);
  }
  void TearDown() override { unsetenv("UCX_TLS"); }

  void SleepIntoATransfer() {
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % 20'000));
  }

  static void ExpectToFetch(Worker& worker, const Peer& from) {
    FetchDone done;
    for (int attempt = 0; attempt < 20 && done.num_blocks < kCached; ++attempt) {
      done = worker.FetchAll(from);
      ASSERT_FALSE(absl::IsDataLoss(done.status));
    }
    EXPECT_EQ(done.num_blocks, kCached) << done.status;
  }

  std::mt19937 random_{static_cast<unsigned>(testing::UnitTest::GetInstance()->random_seed())};
};

TEST_P(TransferFaultTest, SurvivesPeersKilledInMidTransfer) {
  std::list<Child> children;
  for (int id = 1; id <= 6; ++id) children.emplace_back(id);
  Worker worker(0, kShortTimeout);
  for (Child& child : children) {
    const Peer peer = child.Start(worker.peer());
    if (&child != &children.front()) ExpectToFetch(worker, peer);
    const LeaseId lease = worker.Start(peer, 0, kCached);
    SleepIntoATransfer();
    child.Signal(SIGKILL);
    EXPECT_FALSE(absl::IsDataLoss(worker.Finish(lease).status));
    EXPECT_FALSE(worker.FetchAll(peer).status.ok());
    EXPECT_TRUE(worker.WaitUntilUnpinned());
  }
  if (!GetParam().empty()) {
    EXPECT_EQ(worker.agent().transport(), GetParam());
  }
}

TEST_P(TransferFaultTest, SurvivesAPeerThatFreezesAndWakes) {
  Child sleeper(1);
  Child bystander(2);
  Worker worker(0, kShortTimeout);
  const Peer frozen = sleeper.Start(worker.peer());
  const Peer healthy = bystander.Start(worker.peer());
  for (int round = 0; round < 3; ++round) {
    ExpectToFetch(worker, frozen);
    const LeaseId lease = worker.Start(frozen, 0, kCached);
    SleepIntoATransfer();
    sleeper.Signal(SIGSTOP);
    EXPECT_FALSE(absl::IsDataLoss(worker.Finish(lease).status));
    EXPECT_FALSE(worker.FetchAll(frozen).status.ok());

    // The slots serve others while it sleeps, and as it wakes.
    ExpectToFetch(worker, healthy);
    sleeper.Signal(SIGCONT);
    ExpectToFetch(worker, healthy);
  }
  ExpectToFetch(worker, frozen);
}

// Only one side has given up on the connection, and the other must not go on using it.
TEST_P(TransferFaultTest, APeerThatWasIdleWhileFrozenServesTheNextFetch) {
  Child child(1, /*pause=*/kLongTimeout);
  Worker worker(0, 4 * kShortTimeout);
  const Peer peer = child.Start(worker.peer());
  ExpectToFetch(worker, peer);
  std::this_thread::sleep_for(milliseconds(100));
  child.Signal(SIGSTOP);
  std::this_thread::sleep_for(milliseconds(20));
  EXPECT_THAT(worker.FetchAll(peer).status, StatusIs(StatusCode::kDeadlineExceeded));
  child.Signal(SIGCONT);
  std::this_thread::sleep_for(milliseconds(100));
  EXPECT_THAT(worker.FetchAll(peer).status, IsOk());
}

INSTANTIATE_TEST_SUITE_P(Transports, TransferFaultTest, testing::Values("", "tcp"),
                         [](const auto& info) { return info.param.empty() ? "Default" : "Tcp"; });

}  // namespace
}  // namespace baton
