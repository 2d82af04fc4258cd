// What an engine does for a cluster: hand-off over real UCX on loopback, cache events, drain and
// health.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <sys/wait.h>
#include <unistd.h>

#include "absl/status/status.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "proto/block_hash.h"
#include "tests/worker/engine/engine_fixture.h"
#include "worker/engine/step_watch.h"

namespace baton {
namespace {

using ::std::chrono::milliseconds;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

// The same sequence, with the first `num_tokens` of `output` delivered.
v1::Submit Resumed(v1::Submit submit, const v1::SequenceOutput& output, int num_tokens) {
  for (int index = 0; index < num_tokens; ++index) submit.add_token_ids(output.token_ids(index));
  return submit;
}

v1::SequenceOutput Slice(v1::SequenceOutput output, int start, int end) {
  output.mutable_token_ids()->Truncate(end);
  output.mutable_logprobs()->DeleteSubrange(end, output.logprobs_size() - end);
  output.mutable_token_ids()->erase(output.token_ids().begin(), output.token_ids().begin() + start);
  output.mutable_logprobs()->DeleteSubrange(0, start);
  output.set_finish_reason(v1::FINISH_REASON_LENGTH);
  return output;
}

absl::StatusCode CodeOf(const v1::FetchResult& result) {
  return static_cast<absl::StatusCode>(result.error().code());
}

class ClusterTest : public EngineTest {
 protected:
  ClusterTest() {
    options_.kv_cache_tokens = 8192;
    options_.handoff_buffer_mb = 1;
  }

  std::unique_ptr<Engine> Create() { return Engine::Create(options_).value(); }
};

// The source is still decoding, and is the plain run that the destination must equal.
TEST_F(ClusterTest, AMigratedSequenceContinuesAndRecomputesOnlyItsLastBlock) {
  for (const bool caching : {true, false}) {
    options_.enable_prefix_caching = caching;
    const std::unique_ptr<Engine> source = Create();
    Client from(*source);
    Client to(Start());
    v1::Submit submit = MakeSubmit(1, 1, 700, kEndless);
    submit.mutable_sampler()->set_temperature(0.8F);
    from.Post({submit});
    const v1::SequenceOutput plain = from.AwaitTokens(1, 70);

    const v1::FetchResult first = to.Fetch(MakeFetch(9, Resumed(submit, plain, 10), *source));
    EXPECT_EQ(first.error().message(), "");
    EXPECT_EQ(first.num_tokens(), 704);
    EXPECT_EQ(first.num_blocks_moved(), 44);
    v1::Submit moved = Resumed(submit, plain, 40);
    const v1::FetchResult tail = to.Fetch(MakeFetch(9, moved, *source));
    EXPECT_EQ(tail.num_tokens(), 736);
    EXPECT_EQ(tail.num_blocks_moved(), 2);

    from.Post({}, {1});
    moved.set_fetch_id(9);
    moved.set_max_tokens(70);
    ExpectSameOutput(to.Run(moved), Slice(plain, 40, 70));
    EXPECT_NE(to.AwaitIdle().transport, "");
    from.AwaitIdle();
    const EngineStats stats = engine_->stats();
    EXPECT_EQ(stats.prefill_tokens, 740 - 736);
    EXPECT_EQ(stats.prompt_tokens, 0);
    EXPECT_EQ(stats.blocks_received, 46);
    EXPECT_EQ(source->stats().blocks_sent, 46);
    EXPECT_EQ(stats.num_handoffs + source->stats().num_handoffs, 0);
  }
}

// Both ends are on the fake GPU, whose copies run late, so going ahead of a step would show.
TEST_F(ClusterTest, AFetchWaitsForTheRestoresAtOneEndAndTheSpillsAtTheOther) {
  options_.kv_cache_tokens = 256;
  options_.swap_space = 0.01;
  FakeGpuState source_gpu;
  const std::unique_ptr<Engine> source =
      Engine::Create(options_, std::make_unique<FakeGpu>(source_gpu)).value();
  Client from(*source);
  Client to(Start(/*on_gpu=*/true));
  v1::Submit wanted = MakeSubmit(1, 1, 241, 4);
  v1::Submit other = MakeSubmit(2, 2, 241, 4);
  const v1::SequenceOutput wanted_output = from.Run(wanted);
  from.Run(other);
  const v1::SequenceOutput other_output = to.Run(other);

  EXPECT_EQ(to.Fetch(MakeFetch(9, wanted, *source)).num_blocks_moved(), 15);
  EXPECT_EQ(source->stats().blocks_restored, 15);
  wanted.set_fetch_id(9);
  ExpectSameOutput(to.Run(wanted), wanted_output);
  other.set_sequence_id(3);
  ExpectSameOutput(to.Run(other), other_output);
  EXPECT_EQ(engine_->stats().prefill_tokens, 241 + 1 + 1);
}

TEST_F(ClusterTest, APeerWithAnotherModelIsRefusedByNameAndTheRequestRecomputes) {
  Client to(Start());
  const std::string config = absl::StrReplaceAll(kConfig, {{"{", R"({"rope_theta": 500,)"}});
  options_.model_folder = folder_.Write("other/tiny model/config.json", config).parent_path();
  const std::unique_ptr<Engine> source = Create();
  v1::Submit submit = MakeSubmit(1, 1, 100, 4);
  Client(*source).Run(submit);

  v1::Fetch fetch = MakeFetch(9, submit, *source);
  // The second time the router is misinformed, and it is the peer that refuses.
  for (int attempt = 0; attempt < 2; ++attempt) {
    const v1::FetchResult result = to.Fetch(fetch);
    EXPECT_EQ(CodeOf(result), absl::StatusCode::kFailedPrecondition);
    EXPECT_THAT(result.error().message(), HasSubstr("model is"));
    EXPECT_EQ(result.num_tokens(), 0);
    *fetch.mutable_peer_identity() = engine_->hello().kv_identity();
  }
  submit.set_fetch_id(9);
  EXPECT_EQ(to.Run(submit).token_ids_size(), 4);
  EXPECT_EQ(engine_->stats().prefill_tokens, 100);
  EXPECT_EQ(engine_->stats().fetches_failed, 2);
}

TEST_F(ClusterTest, TheIdentityIgnoresTheNameThePathAndTheSpelling) {
  const v1::Hello hello = Start().hello();
  const std::string config = absl::StrReplaceAll(kConfig, {{"{", R"({"rope_theta": 1e4,)"}});
  options_.model_folder = folder_.Write("copy/config.json", config).parent_path();
  options_.role = WorkerRole::kDecode;
  options_.handoff_buffer_mb = 0;
  const v1::Hello copy = Start().hello();
  EXPECT_EQ(copy.kv_identity().SerializeAsString(), hello.kv_identity().SerializeAsString());
  EXPECT_EQ(copy.role(), v1::ROLE_DECODE);
  EXPECT_EQ(copy.block_bytes(), 2 * 2 * 2 * 16 * 64 * sizeof(float));
  EXPECT_EQ(copy.transfer_address(), "");
  EXPECT_THAT(Client(*engine_).Fetch(MakeFetch(1, {}, *engine_)).error().message(),
              HasSubstr("hand-off is off"));
}

TEST_F(ClusterTest, ALeaseEndsByReleaseByExpiryOrWithItsSession) {
  const std::unique_ptr<Engine> source = Create();
  const v1::Submit submit = MakeSubmit(1, 1, 100, 1);
  Client(*source).Run(submit);
  const auto holds_six = [](const Client::Heard& heard) {
    return heard.load.num_used_blocks() == 6;
  };

  options_.handoff_timeout = 1000;
  Client observer(Start());
  {
    Client leaving(*engine_);
    leaving.Fetch(MakeFetch(9, submit, *source));
    observer.Await(holds_six);
    v1::RouterMessage release;
    release.add_releases(9);
    leaving.Send(release);
    observer.AwaitIdle();
    EXPECT_EQ(leaving.Fetch(MakeFetch(10, submit, *source)).num_blocks_moved(), 0) << "cached";
    observer.Await(holds_six);
  }
  observer.AwaitIdle();

  options_.handoff_timeout = 0.3;
  Client forgetful(Start());
  forgetful.Run(submit);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_EQ(forgetful.Fetch(MakeFetch(9, submit, *source)).num_tokens(), 96);
  forgetful.AwaitIdle();
  EXPECT_GE(std::chrono::steady_clock::now() - start, milliseconds(300));
}

TEST_F(ClusterTest, ReportsKeepARouterAbreastOfTheCacheFromWheneverItAttaches) {
  options_.kv_cache_tokens = 48;
  Client early(Start());
  early.Run(MakeSubmit(1, 1, 40, 1));
  const v1::Submit submit = MakeSubmit(2, 2, 40, 1);
  early.Run(submit);

  const v1::KvIdentity& identity = engine_->hello().kv_identity();
  const std::span<const int32_t> tokens = submit.token_ids();
  const BlockHash first =
      ChainHash(RootHash(identity.model(), identity.dtype(), ""), tokens.first(16));
  const BlockHash second = ChainHash(first, tokens.subspan(16, 16));
  const auto expected = UnorderedElementsAre(std::string(first.bytes.begin(), first.bytes.end()),
                                             std::string(second.bytes.begin(), second.bytes.end()));
  EXPECT_THAT(early.AwaitIdle().cache, expected);
  EXPECT_THAT(Client(*engine_).Await([](auto& heard) { return !heard.cache.empty(); }).cache,
              expected);
}

TEST_F(ClusterTest, ADrainEndsWithItsLastSequenceAndStillServesSubmits) {
  Client client(Start());
  absl::Notification drained;
  engine_->WatchDrain([&](DrainState state) {
    if (state == DrainState::kDrained) drained.Notify();
  });
  client.Post({MakeSubmit(1, 1, 20, kEndless)});
  v1::RouterMessage drain;
  drain.set_drain(true);
  client.Send(drain);
  client.Await([](auto& heard) { return heard.draining; });
  EXPECT_EQ(client.Run(MakeSubmit(2, 2, 20, 4)).token_ids_size(), 4);
  EXPECT_EQ(CodeOf(client.Fetch(MakeFetch(9, {}, *engine_))), absl::StatusCode::kUnavailable);
  EXPECT_FALSE(drained.HasBeenNotified());

  engine_->Drain();
  client.Post({}, {1});
  ASSERT_TRUE(drained.WaitForNotificationWithTimeout(absl::Minutes(1)));
  std::vector<DrainState> past;
  engine_->WatchDrain([&](DrainState state) { past.push_back(state); });
  engine_->WatchDrain(nullptr);
  EXPECT_THAT(past, ElementsAre(DrainState::kDraining, DrainState::kDrained));
}

TEST_F(ClusterTest, AStuckStepAgesWhileMailIsStillAnswered) {
  Client client(Start(/*on_gpu=*/true));
  gpu_.stuck = true;
  client.Post({MakeSubmit(1, 1, 20, 1)});
  while (engine_->step_age() < milliseconds(50)) std::this_thread::sleep_for(milliseconds(10));
  engine_->Drain();
  EXPECT_TRUE(client.Await([](auto& heard) { return heard.draining; }).outputs.empty());

  gpu_.stuck = false;
  gpu_.stuck.notify_all();
  client.AwaitEnd(1);
  while (engine_->step_age() > milliseconds(0)) std::this_thread::sleep_for(milliseconds(1));
}

using ClusterDeathTest = ClusterTest;

TEST_F(ClusterDeathTest, AStuckStepEndsTheProcess) {
  options_.step_timeout = 0.1;
  options_.handoff_buffer_mb = 0;
  const auto get_stuck = [&] {
    Client client(Start(/*on_gpu=*/true));
    gpu_.stuck = true;
    client.Run(MakeSubmit(1, 1, 20, 1));
  };
  EXPECT_EXIT(get_stuck(), testing::ExitedWithCode(EXIT_FAILURE), "0.1 s of --step-timeout");
}

TEST(WatchdogTest, TimeSpentStoppedDoesNotMakeAStepStuck) {
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    Watchdog watchdog(milliseconds(400), [] { std::_Exit(1); });
    watchdog.Arm();
    if (std::raise(SIGSTOP) != 0) std::_Exit(2);
    std::this_thread::sleep_for(milliseconds(60));  // Long enough for one check.
    std::_Exit(0);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, WUNTRACED), child);
  std::this_thread::sleep_for(milliseconds(600));
  kill(child, SIGCONT);
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace baton
