// The links between ranks, and joining over TCP, on real sockets within one process.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <chrono>
#include <deque>
#include <future>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_matchers.h"
#include "worker/group/rank_group.h"
#include "worker/group/rendezvous.h"

namespace baton {
namespace {

using absl::StatusCode;
using absl_testing::IsOk;
using absl_testing::IsOkAndHolds;
using absl_testing::StatusIs;
using std::chrono::milliseconds;
using std::chrono::minutes;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

Deadline After(milliseconds time) { return std::chrono::steady_clock::now() + time; }

struct Rank {
  Rank(int rank, int size, milliseconds timeout = minutes(1))
      : group({.rank = rank,
               .size = size,
               .timeout = timeout,
               .on_end = [this](const absl::Status& status) { end.set_value(status); }}) {}

  absl::Status AwaitEnd() { return end.get_future().get(); }

  std::promise<absl::Status> end;
  RankGroup group;
};

std::deque<Rank> MakeGroup(int size) {
  std::deque<Rank> ranks;
  for (int rank = 0; rank < size; ++rank) ranks.emplace_back(rank, size);
  for (int rank = 1; rank < size; ++rank) {
    auto [near, far] = Socket::Pair().value();
    ranks[0].group.Attach(rank, std::move(near));
    ranks[rank].group.Attach(0, std::move(far));
  }
  return ranks;
}

TEST(RankGroupTest, EveryRankLearnsEveryValue) {
  std::deque<Rank> ranks = MakeGroup(3);
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  for (Rank& rank : ranks) {
    threads.emplace_back([&group = rank.group] {
      EXPECT_THAT(group.Exchange(std::string(group.rank(), '\xff')),
                  IsOkAndHolds(ElementsAre("", "\xff", "\xff\xff")));
      EXPECT_THAT(group.Least(group.rank() == 1 ? 7 : 100), IsOkAndHolds(7));
    });
  }
}

TEST(RankGroupTest, SendingNeverWaitsAndKeepsTheOrder) {
  Rank first(0, 2);
  auto [near, far] = Socket::Pair().value();
  first.group.Attach(1, std::move(near));
  // Far more than the socket holds, while nothing reads it.
  const std::vector<size_t> sizes = {5, 3 << 20, 0, 1 << 20, 1};
  for (const size_t size : sizes) {
    ranks::Message message;
    message.mutable_step()->set_inputs(std::string(size, 'x'));
    first.group.SendToAll(message);
  }
  Rank second(1, 2);
  second.group.Attach(0, std::move(far));
  for (const size_t size : sizes) {
    EXPECT_EQ(second.group.Receive().value().message.step().inputs().size(), size);
  }
}

TEST(RankGroupTest, OneRanksFailureReachesAllWithItsCause) {
  std::deque<Rank> ranks = MakeGroup(3);
  auto waiting = std::async(std::launch::async, [&] { return ranks[1].group.Exchange(""); });
  ranks[2].group.End(absl::ResourceExhaustedError("no room"));
  const auto is_cause = StatusIs(StatusCode::kResourceExhausted, "rank 2: no room");
  EXPECT_THAT(waiting.get(), is_cause);
  for (Rank& rank : ranks) {
    EXPECT_THAT(rank.AwaitEnd(), is_cause);
    EXPECT_FALSE(rank.group.Receive());
  }
}

TEST(RankGroupTest, AnOrderlyStopIsToldFromADeath) {
  std::deque<Rank> stopping = MakeGroup(2);
  stopping[0].group.End(absl::OkStatus());
  stopping.pop_front();
  EXPECT_THAT(stopping[0].AwaitEnd(), IsOk());

  std::deque<Rank> dying = MakeGroup(3);
  dying.pop_back();
  EXPECT_THAT(dying[1].AwaitEnd(), StatusIs(StatusCode::kUnavailable, "rank 2 has died"));
}

TEST(RankGroupTest, HeartbeatsKeepALinkAndSilenceEndsIt) {
  Rank rank(0, 2, milliseconds(500));
  auto [near, far] = Socket::Pair().value();
  rank.group.Attach(1, std::move(near));
  Connection peer(std::move(far));
  // Beats for longer than the timeout.
  for (int beat = 0; beat < 7; ++beat) {
    ASSERT_THAT(peer.Await(100, After(minutes(1))), IsOkAndHolds(""));
    peer.Send("");
  }
  EXPECT_THAT(rank.AwaitEnd(), StatusIs(StatusCode::kDeadlineExceeded,
                                        HasSubstr("rank 1 has not answered within the 0.5 s")));
}

class RendezvousTest : public testing::Test {
 protected:
  RendezvousTest() : listener_(ListenForRanks(options_).value()) {
    socklen_t size = sizeof(address_);
    PCHECK(getsockname(listener_.descriptor(), reinterpret_cast<sockaddr*>(&address_), &size) == 0);
    options_.master_port = ntohs(address_.sin_port);
  }

  std::future<absl::Status> Admit(const std::set<int>& ranks) {
    return std::async(std::launch::async, [this, ranks, options = options_] {
      return AdmitRanks(listener_, options, ranks,
                        [this](int rank, Socket link) { joined_[rank] = std::move(link); });
    });
  }

  Socket Connect(const std::string& bytes) const {
    Socket stranger(socket(AF_INET, SOCK_STREAM, 0));
    PCHECK(connect(stranger.descriptor(), reinterpret_cast<const sockaddr*>(&address_),
                   sizeof(address_)) == 0);
    send(stranger.descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return stranger;
  }

  RendezvousOptions options_ = {.master_addr = "127.0.0.1",
                                .tokens = {"new", "old"},
                                .terms = {{"--dtype", "float16"}, {"the model", "llama"}},
                                .deadline = After(minutes(1))};
  const Socket listener_;
  sockaddr_in address_ = {};
  std::map<int, Socket> joined_;
};

TEST_F(RendezvousTest, RefusesByNameAndGoesOnWaiting) {
  std::future<absl::Status> admitted = Admit({1, 2});
  const auto is_refused = [](const auto& message) {
    return StatusIs(StatusCode::kFailedPrecondition, message);
  };
  RendezvousOptions other = options_;
  other.terms = {{"--dtype", "bfloat16"}};
  EXPECT_THAT(JoinAsRank(other, 1),
              is_refused(AllOf(HasSubstr("--dtype is bfloat16 but must be float16"),
                               HasSubstr("the model is unknown but must be llama"))));
  for (const std::vector<std::string>& tokens : {std::vector<std::string>(), {"wrong", "old"}}) {
    other.tokens = tokens;
    EXPECT_THAT(JoinAsRank(other, 1),
                is_refused(AllOf(HasSubstr("--worker-token"), testing::Not(HasSubstr("llama")))));
  }

  options_.tokens = {"old"};
  Connection link(JoinAsRank(options_, 1).value());
  for (const int rank : {1, 0, -1, 3}) {
    EXPECT_THAT(JoinAsRank(options_, rank), is_refused(HasSubstr("--node-rank")));
  }
  EXPECT_THAT(JoinAsRank(options_, 2), IsOk());
  ASSERT_THAT(admitted.get(), IsOk());
  link.Send("hello");
  EXPECT_THAT(Connection(std::move(joined_[1])).Await(5, options_.deadline), IsOkAndHolds("hello"));
}

TEST_F(RendezvousTest, IdleAndGarbledConnectionsKeepNobodyOut) {
  std::future<absl::Status> admitted = Admit({1});
  std::vector<Socket> strangers;
  for (int round = 0; round < 20; ++round) {
    for (const std::string& bytes : {std::string(), std::string(4, '\xff'), std::string(4, '\0'),
                                     std::string("\3\0\0\0\xff\xff\xff", 7), std::string("\1")}) {
      strangers.push_back(Connect(bytes));
      strangers.push_back(Connect(""));
    }
  }
  EXPECT_THAT(JoinAsRank(options_, 1), IsOk());
  EXPECT_THAT(admitted.get(), IsOk());
}

TEST_F(RendezvousTest, ARankDoesNotFollowAMasterWithoutTheToken) {
  auto joining = std::async(std::launch::async, [this] { return JoinAsRank(options_, 1); });
  int accepted = -1;
  while ((accepted = accept(listener_.descriptor(), nullptr, nullptr)) < 0) {
    std::this_thread::sleep_for(milliseconds(1));
  }
  Connection master{Socket(accepted)};
  ranks::Challenge challenge;
  challenge.set_nonce(std::string(32, 'n'));
  master.Send(challenge.SerializeAsString());
  ranks::Application application;
  ASSERT_TRUE(application.ParseFromString(master.Await(1000, options_.deadline).value()));
  ranks::Verdict verdict;
  verdict.set_proof(application.proof());
  master.Send(verdict.SerializeAsString());
  EXPECT_THAT(joining.get(), StatusIs(StatusCode::kPermissionDenied));
}

TEST_F(RendezvousTest, NamesWhatItWaitedForAndATakenPort) {
  EXPECT_THAT(ListenForRanks(options_).status().message(), HasSubstr("--master-port"));
  options_.deadline = After(milliseconds(20));
  EXPECT_THAT(Admit({2, 3}).get(),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("ranks 2, 3 did not join")));
  shutdown(listener_.descriptor(), SHUT_RDWR);
  EXPECT_THAT(JoinAsRank(options_, 2),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("rank 0 did not answer")));
}

}  // namespace
}  // namespace baton
