// Split, drain, rebalancing and prefix fetch, through the dispatcher.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iterator>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/block_hash.h"
#include "router/dispatch/dispatcher.h"
#include "tests/router/dispatch/dispatcher_fixture.h"

namespace baton {
namespace {

using ::std::chrono::milliseconds;
using ::std::chrono::seconds;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::SizeIs;
using enum HandoffKind;
using enum HandoffResult;

constexpr char kUnreachable[] = "error { code: 14 message: 'unreachable' }";
constexpr char kNoRoom[] = "error { code: 8 message: 'no room' }";

class HandoffsTest : public DispatcherFixture {
 protected:
  void TearDown() override {
    EXPECT_EQ(leases_.size(), dispatcher().num_handoffs());
    EXPECT_THAT(failures_, IsEmpty());
  }

  SentFetch TakeFetch() {
    SentFetch first = fetches_.at(0);
    fetches_.erase(fetches_.begin());
    return first;
  }

  // Answers the oldest Fetch: with all of its blocks, unless `error` is given.
  void AnswerFetch(const std::string& error = "") {
    const auto [worker, fetch] = TakeFetch();
    const int num_tokens = error.empty() ? fetch.token_ids_size() : 0;
    Report(worker, absl::StrCat("fetch_results { fetch_id: ", fetch.fetch_id(),
                                " num_tokens: ", num_tokens, " seconds: 0.5 num_blocks_moved: ",
                                num_tokens / kBlockSize, " ", error, "}"));
  }

  // Leaves request 10 moving from worker 1 to worker 2, with a prompt of 10 tokens.
  void BeginSplit(const std::string& decode_hello = "") {
    AddWorker(1, 8, "role: ROLE_PREFILL");
    AddWorker(2, 8, "role: ROLE_DECODE " + decode_hello);
    ASSERT_EQ(Place(10, 1, 10), 1);
    Decode(10);
  }

  // Requests 100 and up decode on worker 1.
  void FillWorker(int num_requests, int max_num_seqs, int num_tokens = 10) {
    AddWorker(1, max_num_seqs);
    for (int i = 0; i < num_requests; ++i) {
      Place(100 + i, 1, num_tokens);
      Decode(100 + i);
    }
  }

  // The worker reports the first blocks of the request's prompt.
  void Cache(WorkerId worker, RequestId id, int num_blocks) {
    const std::vector<int32_t> block(kBlockSize, static_cast<int32_t>(id));
    BlockHash hash = RootHash("digest", "bfloat16", "");
    std::string hashes;
    for (int i = 0; i < num_blocks; ++i) {
      hash = ChainHash(hash, block);
      hashes.append(hash.bytes.begin(), hash.bytes.end());
    }
    Report(worker, "cache_events { stored: true hashes: '" + absl::CEscape(hashes) + "' }");
  }

  // Worker 1 has 300 of the 320 tokens of request 10, but is too busy to run it.
  void BeginPrefixFetch(const std::string& second_hello = "") {
    options_.routing = RoutingPolicy::kCacheAware;
    AddWorker(1, 64);
    AddWorker(2, 64, second_hello);
    Cache(1, 10, 75);
    Report(1, "load { num_running: 30 }");
    Place(10, 2, 320);
  }

  int NumOn(WorkerId worker) const {
    return static_cast<int>(std::ranges::count_if(
        attempts_, [worker](const auto& entry) { return entry.second.worker == worker; }));
  }

  std::vector<std::pair<HandoffKind, HandoffResult>> Results() const {
    std::vector<std::pair<HandoffKind, HandoffResult>> results;
    results.reserve(log_.handoffs.size());
    for (const auto& [model, stats] : log_.handoffs) results.emplace_back(stats.kind, stats.result);
    return results;
  }
};

TEST_F(HandoffsTest, ASplitFetchesWhileTheSourceDecodesAndThenSwitches) {
  BeginSplit();
  const v1::Fetch fetch = fetches_.at(0).fetch;
  EXPECT_THAT(fetch.token_ids(), SizeIs(8));
  EXPECT_EQ(fetch.peer_worker_id(), "w1");
  EXPECT_EQ(fetch.peer_address(), "ucx1");
  EXPECT_EQ(fetch.peer_identity().layout(), "plain");
  Decode(10, 2);
  EXPECT_EQ(WorkerOf(10), 1);

  AnswerFetch();
  EXPECT_EQ(WorkerOf(10), 2);
  EXPECT_EQ(SubmitOf(10).fetch_id(), fetch.fetch_id());
  EXPECT_THAT(SubmitOf(10).token_ids(), SizeIs(13));
  EXPECT_EQ(Report(1, "outputs { sequence_id: 1 token_ids: 13 }"), 0);
  ASSERT_THAT(Results(), ElementsAre(Pair(kSplit, kMoved)));
  EXPECT_EQ(log_.handoffs[0].stats.blocks, 2);
  EXPECT_EQ(log_.handoffs[0].stats.bytes, 200);
  EXPECT_EQ(log_.handoffs[0].stats.seconds, 0.5);
}

TEST_F(HandoffsTest, ALongTailIsFetchedTooButNotChasedForEver) {
  BeginSplit();
  const uint64_t fetch_id = fetches_.at(0).fetch.fetch_id();
  for (int round = 0; round < 4; ++round) {
    EXPECT_EQ(fetches_.at(0).fetch.fetch_id(), fetch_id);
    EXPECT_THAT(fetches_.at(0).fetch.token_ids(), SizeIs(8 + 12 * round));
    Decode(10, 12);
    AnswerFetch();
  }
  EXPECT_EQ(WorkerOf(10), 2);
}

TEST_F(HandoffsTest, ASequenceShorterThanABlockMovesWithoutAFetch) {
  FillWorker(1, 8, 2);
  AddWorker(2);
  Report(1, "draining: true");
  EXPECT_EQ(WorkerOf(100), 2);
  EXPECT_THAT(fetches_, IsEmpty());
}

TEST_F(HandoffsTest, ASplitWaitsForRoom) {
  AddWorker(1, 8, "role: ROLE_PREFILL");
  AddWorker(2, 8, "role: ROLE_DECODE");
  AddWorker(3, 8, "role: ROLE_DECODE num_blocks: 20");
  AddWorker(4, 8, "role: ROLE_DECODE model { max_model_len: 100 }");
  Report(2, "load { num_running: 8 }");
  Place(10, 1, 10);
  Decode(10);
  Report(2, "load { num_running: 7 num_used_blocks: 999 }");
  EXPECT_THAT(fetches_, IsEmpty());
  Report(2, "load { num_running: 7 num_used_blocks: 900 }");
  EXPECT_EQ(fetches_.at(0).worker, 2);

  AnswerFetch(kNoRoom);
  EXPECT_EQ(WorkerOf(10), 1);
  Wait(milliseconds(99));
  EXPECT_THAT(fetches_, IsEmpty());
  Wait(milliseconds(1));
  AnswerFetch();
  EXPECT_EQ(WorkerOf(10), 2);
}

TEST_F(HandoffsTest, ACancelReleasesTheLease) {
  BeginSplit();
  Cancel(10);
  EXPECT_THAT(leases_, IsEmpty());
  AnswerFetch();
  EXPECT_THAT(attempts_, IsEmpty());
  EXPECT_THAT(Results(), ElementsAre(Pair(kSplit, kAbandoned)));
}

TEST_F(HandoffsTest, FinishingReleasesTheLease) {
  BeginSplit();
  Finish(10);
  EXPECT_THAT(leases_, IsEmpty());
}

TEST_F(HandoffsTest, LosingTheSourceReleasesTheLeaseAndFailsOver) {
  BeginSplit();
  Kill(1);
  EXPECT_THAT(leases_, IsEmpty());
  EXPECT_EQ(WorkerOf(10), 2);
  EXPECT_THAT(Results(), ElementsAre(Pair(kSplit, kFailed)));
}

TEST_F(HandoffsTest, TheSequenceStaysIfItsDestinationDrainsOrIsLost) {
  BeginSplit();
  AddWorker(3);
  Report(2, "draining: true");
  EXPECT_THAT(leases_, ElementsAre(Pair(2, 3)));
  Kill(3);
  EXPECT_EQ(SubmitOf(10).sequence_id(), 1);
  EXPECT_EQ(dispatcher().num_handoffs(), 0);
}

TEST_F(HandoffsTest, RecomputesWhenNoResultComesInTime) {
  BeginSplit();
  Wait(options_.handoff_timeout);
  EXPECT_EQ(WorkerOf(10), 2);
  EXPECT_EQ(SubmitOf(10).fetch_id(), 0);
  EXPECT_THAT(leases_, IsEmpty());
  EXPECT_THAT(log_.warnings, ElementsAre(HasSubstr("no result within 10000 ms")));
}

TEST_F(HandoffsTest, FailuresBackOffAndABrokenRouteIsNotAsked) {
  BeginSplit();
  AnswerFetch(kUnreachable);
  EXPECT_EQ(WorkerOf(10), 2);
  const auto split = [this](RequestId id) {
    Place(id, 1, 10);
    Decode(id);
  };
  split(11);
  EXPECT_THAT(fetches_, IsEmpty());
  Wait(milliseconds(100));
  AnswerFetch(kUnreachable);

  split(12);
  EXPECT_THAT(fetches_, IsEmpty());
  EXPECT_EQ(WorkerOf(12), 2);
  Wait(milliseconds(200));
  split(13);
  AnswerFetch();
  EXPECT_THAT(Results(), ElementsAre(Pair(kSplit, kFailed), Pair(kSplit, kFailed),
                                     Pair(kSplit, kFailed), Pair(kSplit, kMoved)));
}

class RefusalTest : public HandoffsTest,
                    public testing::WithParamInterface<std::pair<const char*, const char*>> {};

TEST_P(RefusalTest, AnUnlikePeerIsNeverAskedAndTheCauseIsLoggedOnce) {
  BeginSplit(GetParam().first);
  Place(11, 1, 10);
  Decode(11);
  EXPECT_THAT(fetches_, IsEmpty());
  EXPECT_EQ(NumOn(2), 2);
  EXPECT_THAT(Results(), ElementsAre(Pair(kSplit, kRefused), Pair(kSplit, kRefused)));
  EXPECT_THAT(log_.warnings, ElementsAre(AllOf(HasSubstr("node:2"), HasSubstr(GetParam().second))));
}

INSTANTIATE_TEST_SUITE_P(EachField, RefusalTest,
                         testing::Values(std::pair("kv_identity { model: 'x' }", "KV model"),
                                         std::pair("kv_identity { dtype: 'x' }", "KV dtype"),
                                         std::pair("kv_identity { layout: 'x' }", "KV layout"),
                                         std::pair("block_size: 8", "block_size"),
                                         std::pair("transfer_address: ''", "transfer_address")));

TEST_F(HandoffsTest, ADrainMovesEverySequenceWithItsKvAFewAtATime) {
  FillWorker(256, 256);
  AddWorker(2, 256, "kv_identity { layout: 'other' }");
  AddWorker(3, 256);
  dispatcher().Drain(1, now_);
  Dispatch();
  EXPECT_THAT(fetches_, SizeIs(options_.max_handoffs_per_worker));
  while (!fetches_.empty()) AnswerFetch();
  EXPECT_EQ(NumOn(3), 256);
  EXPECT_EQ(std::ranges::count(Results(), std::pair(kDrain, kMoved)), 256);
}

TEST_F(HandoffsTest, ADrainPlacesUnstartedSequencesAnewAndTakesNothing) {
  AddWorker(1);
  Place(10, 2, 10);
  Decode(10, 1, 1);
  AddWorker(2);
  Report(1, "draining: true");
  EXPECT_EQ(WorkerOf(10, 0), 2);
  EXPECT_EQ(WorkerOf(10, 1), 1);
  EXPECT_THAT(fetches_, SizeIs(1));
  EXPECT_EQ(Place(11), 2);
  EXPECT_THAT(log_.failovers, IsEmpty());
}

TEST_F(HandoffsTest, ADrainGetsFreedSlotsAheadOfTheQueue) {
  AddWorker(1, 1);
  AddWorker(2, 1);
  for (RequestId id = 10; id < 16; ++id) Place(id, 1, 10);
  for (RequestId id = 10; id < 14; ++id) Decode(id);
  Report(1, "draining: true");
  for (RequestId id = 10; id < 14; ++id) {
    if (WorkerOf(id) == 2) Finish(id);
  }
  EXPECT_THAT(fetches_, SizeIs(1));
  EXPECT_EQ(dispatcher().status().num_queued_requests(), 2);
}

TEST_F(HandoffsTest, WithNowhereToGoSequencesStayOnADrainingWorker) {
  FillWorker(1, 8);
  Place(10);
  Report(1, "draining: true");
  Wait(seconds(60));
  EXPECT_EQ(NumOn(1), 2);
  EXPECT_EQ(dispatcher().stats("m").num_serving, 0);
  AddWorker(2);
  AnswerFetch();
  EXPECT_EQ(NumOn(2), 2);
}

TEST_F(HandoffsTest, RebalancesAFewAtATimeAndOnlyToAPeerWithPlenty) {
  FillWorker(10, 64, 100);
  AddWorker(2, 64);
  const std::string pressed = "load { num_running: 9 num_waiting: 1 num_used_blocks: 900 }";
  Report(1, "load { num_running: 10 num_used_blocks: 990 }");
  Report(1, "load { num_running: 9 num_waiting: 1 num_used_blocks: 800 }");
  Report(2, "load { num_used_blocks: 590 }");
  Report(1, pressed);
  EXPECT_THAT(fetches_, IsEmpty());

  Report(2, "load { num_used_blocks: 100 }");
  ASSERT_THAT(fetches_, SizeIs(4));
  for (int i = 0; i < 3; ++i) AnswerFetch();
  AnswerFetch(kUnreachable);
  Report(1, pressed);
  EXPECT_EQ(NumOn(2), 3);
  EXPECT_EQ(WorkerOf(109), 2);
  EXPECT_THAT(fetches_, IsEmpty());
  Wait(seconds(1));
  EXPECT_THAT(fetches_, SizeIs(4));
}

TEST_F(HandoffsTest, ARefusedRebalanceStays) {
  FillWorker(1, 8);
  AddWorker(2, 8, "transfer_address: ''");
  Report(1, "load { num_running: 1 num_waiting: 1 num_used_blocks: 900 }");
  EXPECT_EQ(WorkerOf(100), 1);
  EXPECT_THAT(Results(), ElementsAre(Pair(kRebalance, kRefused)));
}

TEST_F(HandoffsTest, AWorkersFirstReportDrawsThePromptsThatItHasCached) {
  options_.routing = RoutingPolicy::kCacheAware;
  for (const WorkerId id : {1, 2, 3}) AddWorker(id);
  Cache(3, 10, 10);
  Cache(2, 11, 10);
  EXPECT_EQ(Place(10, 1, 50), 3);
  EXPECT_EQ(Place(11, 1, 50), 2);
  EXPECT_EQ(dispatcher().status().workers(2).num_cached_blocks(), 10);
}

TEST_F(HandoffsTest, FetchesAPrefixBeforeItSubmits) {
  BeginPrefixFetch();
  EXPECT_THAT(attempts_, IsEmpty());
  EXPECT_THAT(fetches_.at(0).fetch.token_ids(), SizeIs(300));
  AnswerFetch();
  EXPECT_EQ(NumOn(2), 2);
  EXPECT_NE(SubmitOf(10, 0).fetch_id(), 0);
  EXPECT_EQ(SubmitOf(10, 1).fetch_id(), 0);
  EXPECT_THAT(Results(), ElementsAre(Pair(kPrefixFetch, kMoved)));
}

// A fetch here moves 300 tokens in 0.5 s. Computing 320 takes `prefill`.
TEST_F(HandoffsTest, FetchesAPrefixOnlyWhileThatIsFasterThanComputing) {
  options_.routing = RoutingPolicy::kCacheAware;
  AddWorker(1, 64);
  AddWorker(2, 64);
  RequestId id = 10;
  const auto compute = [&](milliseconds prefill) {
    const WorkerId worker = Place(++id, 1, 320);
    Wait(prefill + milliseconds(1000));
    Report(worker, absl::StrCat("outputs { sequence_id: ", SubmitOf(id).sequence_id(),
                                " token_ids: 320 admission { queue_seconds: 1 } }"));
    Cancel(id);
  };
  const auto fetches = [&] {
    Cache(1, ++id, 75);
    Report(1, "load { num_running: 30 }");
    Place(id, 1, 320);
    const bool fetched = !fetches_.empty();
    if (fetched) AnswerFetch();
    Cancel(id);
    return fetched;
  };

  for (int i = 0; i < 3; ++i) compute(milliseconds(800));
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(fetches());
  compute(milliseconds(300));
  EXPECT_FALSE(fetches());
  Wait(std::chrono::minutes(5));
  EXPECT_TRUE(fetches());
}

TEST_F(HandoffsTest, AFailedPrefixFetchComputes) {
  BeginPrefixFetch();
  AnswerFetch(kNoRoom);
  EXPECT_EQ(NumOn(2), 2);
}

TEST_F(HandoffsTest, ARefusedPrefixFetchComputes) {
  BeginPrefixFetch("kv_identity { layout: 'other' }");
  EXPECT_EQ(NumOn(2), 2);
  EXPECT_THAT(Results(), ElementsAre(Pair(kPrefixFetch, kRefused)));
}

TEST_F(HandoffsTest, ARequestWhoseFetchLosesItsDestinationIsPlacedAnew) {
  BeginPrefixFetch();
  Kill(2);
  EXPECT_EQ(NumOn(1), 2);
}

// The fixture checks the tables after each event, and that nothing runs or fails twice.
TEST_F(HandoffsTest, RandomEventsLeaveNothingBehind) {
  options_.routing = RoutingPolicy::kCacheAware;
  options_.min_prefix_fetch_tokens = 4;
  options_.max_handoffs_per_worker = 2;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must replay.
  std::vector<WorkerId> workers;
  for (uint64_t id = 1; id < 20'000; ++id) {
    const auto event = random() % 40;
    const WorkerId worker = workers.empty() ? kNowhere : workers[random() % workers.size()];
    if (event < 3 && workers.size() < 4) {
      AddWorker(workers.emplace_back(id), 4, event == 0 ? "role: ROLE_PREFILL" : "");
    } else if (event == 3 && worker != kNowhere) {
      Kill(worker);
      std::erase(workers, worker);
      std::erase_if(fetches_, [worker](const SentFetch& sent) { return sent.worker == worker; });
    } else if (event == 4 && worker != kNowhere) {
      Report(worker, id % 2 == 0 ? "draining: true" : "");
    } else if (event < 10 && worker != kNowhere) {
      Cache(worker, id, 2);
      Submit(id, MakeJob(id, 1 + id % 3, 10)).IgnoreError();
    } else if (event < 12) {
      Wait(milliseconds(random() % 3000));
    } else if (event < 18 && !fetches_.empty()) {
      AnswerFetch(event == 17 ? kUnreachable : "");
    } else if (!attempts_.empty()) {
      const auto [request, choice] = std::next(attempts_.begin(), id % attempts_.size())->first;
      if (event == 18) {
        Cancel(request);
      } else if (event < 27) {
        Finish(request, choice);
      } else {
        Decode(request, 5, choice);
      }
    }
    ASSERT_EQ(leases_.size(), dispatcher().num_handoffs());
  }
  for (const HandoffKind kind : {kSplit, kDrain, kPrefixFetch}) {
    EXPECT_GT(std::ranges::count(Results(), std::pair(kind, kMoved)), 10);
  }

  for (const WorkerId worker : workers) Kill(worker);
  AddWorker(20'000);
  while (!attempts_.empty())
    Finish(attempts_.begin()->first.first, attempts_.begin()->first.second);
  EXPECT_EQ(dispatcher().num_requests(), 0);
  // Kills at random do convict a few.
  failures_.clear();
}

}  // namespace
}  // namespace baton
