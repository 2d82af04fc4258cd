// How the router meets, watches and loses workers.
#include "absl/synchronization/notification.h"
#include "tests/router/router_fixture.h"

namespace baton {
namespace {

using ::absl::StatusCode;
using ::absl_testing::StatusIs;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST_F(RouterTest, LosingTheLastWorkerEndsEverythingAfterAWhileUntilOneReturns) {
  DispatchOptions options = kDispatch;
  options.no_worker_timeout = std::chrono::milliseconds(50);
  StartRouter(options);
  Generation running = Start("n: 2");
  Generation queued = Generate("text: 'q'");
  Detach(*worker_);
  EXPECT_THAT(Read(running),
              StatusIs(StatusCode::kUnavailable,
                       "model \"bytes\" has no worker: worker node:1 was lost: socket closed"));
  EXPECT_THAT(Read(queued), StatusIs(StatusCode::kUnavailable));
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kError);
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kError);
  EXPECT_FALSE(router_->ready());
  EXPECT_EQ(router_->ListModels().models_size(), 0);
  Generation refused = Generate("model: 'bytes' text: 'r'");
  EXPECT_THAT(Read(refused), StatusIs(StatusCode::kUnavailable));

  worker_ = Attach(ByteModelCard());
  EXPECT_EQ(worker_counts_.Take(), 1);
  EXPECT_TRUE(router_->ready());
  Generation served = Start();
  EXPECT_EQ(Stream(served, "a").text(), "a");
}

TEST_F(RouterTest, AClientDoesNotNoticeAFailover) {
  Generation generation = Start("stop: 'END'");
  EXPECT_EQ(Stream(generation, "aE").text(), "a");
  Detach(*worker_);
  EXPECT_EQ(observer_.failovers.Take(), "bytes");
  EXPECT_FALSE(router_->ready());
  EXPECT_EQ(router_->ListModels().models_size(), 1);

  worker_ = Attach(ByteModelCard());
  const v1::Submit submit = worker_->messages.Take().submits(0);
  EXPECT_THAT(submit.token_ids(), ElementsAre('H', 'i', 'a', 'E'));
  v1::SequenceOutput output = Output(submit.sequence_id(), "ND");
  output.mutable_admission()->set_cached_tokens(4);
  Step({output});
  const v1::Completion last = Read(generation).value();
  EXPECT_EQ(last.choices(0).stop_string(), "END");
  EXPECT_EQ(last.usage().prompt_tokens(), 2);
  EXPECT_EQ(last.usage().completion_tokens(), 4);
  EXPECT_EQ(last.usage().cached_tokens(), 0);
  observer_.first_tokens.Take();
  EXPECT_TRUE(observer_.first_tokens.empty());
}

TEST_F(RouterTest, PingsAWorkerAndDropsItOnceItStopsAnswering) {
  DispatchOptions options = kDispatch;
  options.worker_timeout = std::chrono::milliseconds(500);
  StartRouter(options);
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(worker_->messages.Take().ping());
    router_->DeliverPong(worker_->id);
  }
  Drain("w1");
  EXPECT_THAT(worker_->drops.Take().message(), HasSubstr("silent"));
  EXPECT_EQ(silent_.Take(), "node:1");
  EXPECT_THAT(drains_.Take(), StatusIs(StatusCode::kUnavailable, HasSubstr("did not exit")));

  // The transport has yet to notice.
  router_->DeliverPong(worker_->id);
  Step({});
  router_->DetachWorker(worker_->id, absl::UnavailableError("dropped"));
  EXPECT_EQ(GetStatus().workers_size(), 0);
}

TEST_F(RouterTest, DrainsAWorkerAndRepliesWhenItHasGone) {
  Drain("node:9");
  EXPECT_THAT(drains_.Take(), StatusIs(StatusCode::kNotFound, HasSubstr("node:9")));
  Generation generation = Start();
  Stream(generation, "12345678");
  Drain("node:1");
  EXPECT_TRUE(worker_->messages.Take().drain());
  EXPECT_EQ(worker_counts_.Take(), 0);
  EXPECT_FALSE(router_->ready());

  const auto other = Attach(ByteModelCard());
  const uint64_t fetch_id = other->messages.Take().fetches(0).fetch_id();
  router_->DeliverReport(
      other->id,
      ParseMessage<v1::Report>(absl::StrCat(
          "transport: 'tcp' fetch_results { num_tokens: 8 num_blocks_moved: 1 fetch_id: ", fetch_id,
          "}")));
  EXPECT_EQ(other->messages.Take().submits(0).fetch_id(), fetch_id);
  EXPECT_THAT(worker_->messages.Take().cancels(), ElementsAre(sequences_[0]));
  EXPECT_EQ(observer_.handoffs.Take().blocks, 1);
  const v1::ClusterStatus status = GetStatus();
  EXPECT_TRUE(status.workers(0).draining());
  EXPECT_EQ(status.workers(1).address(), "node:2");
  EXPECT_EQ(status.workers(1).transport(), "tcp");
  EXPECT_TRUE(drains_.empty());

  Detach(*worker_);
  EXPECT_EQ(drains_.Take().value().worker_id(), "w1");
  EXPECT_TRUE(router_->ready());
}

TEST_F(RouterTest, KeepsEveryReportThatComesWhileAModelLoads) {
  absl::Notification reported;
  router_->Detokenize({}, [&](const auto&) { reported.WaitForNotification(); });
  worker_ = Attach(ByteModelCard());
  router_->DeliverReport(
      worker_->id,
      ParseMessage<v1::Report>("cache_events { stored: true hashes: '0123456789abcdef' }"));
  Step({});
  GetStatus();
  reported.Notify();
  worker_counts_.Take();
  EXPECT_EQ(GetStatus().workers(1).num_cached_blocks(), 1);
}

TEST_F(RouterTest, RefusesAWorkerItCannotServeWithTheCause) {
  v1::ModelCard longer = ByteModelCard();
  longer.set_max_model_len(128);
  EXPECT_THAT(Attach(longer)->refusals.Take(),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("max_model_len")));
  EXPECT_THAT(refusals_.Take().message(), HasSubstr("max_model_len"));

  v1::ModelCard broken = BosModelCard();
  broken.mutable_text()->set_tokenizer_json("{\"model\":");
  Attach(broken);
  EXPECT_THAT(refusals_.Take().message(), HasSubstr("tokenizer.json"));
  EXPECT_EQ(router_->ListModels().models_size(), 1);

  Attach(ByteModelCard(), /*block_size=*/0);
  EXPECT_THAT(refusals_.Take().message(), HasSubstr("block_size"));

  // Once nobody serves the name, it is free, and what waited for the old model cannot go on.
  Generation waiting = Start();
  Detach(*worker_);
  Attach(longer);
  worker_counts_.Take();
  EXPECT_THAT(Read(waiting), StatusIs(StatusCode::kUnavailable, HasSubstr("replaced")));
  EXPECT_EQ(router_->ListModels().models(0).max_model_len(), 128);
}

TEST_F(RouterTest, SeveralModelsNeedAName) {
  const auto other = Attach(BosModelCard());
  EXPECT_EQ(worker_counts_.Take(), 2);
  Generation unnamed = Generate("text: 'a'");
  EXPECT_THAT(Read(unnamed), StatusIs(StatusCode::kInvalidArgument, HasSubstr("bos, bytes")));
  Generation named = Generate("model: 'bos' text: 'a'");
  EXPECT_THAT(other->messages.Take().submits(0).token_ids(), ElementsAre(0, 2));
}

}  // namespace
}  // namespace baton
