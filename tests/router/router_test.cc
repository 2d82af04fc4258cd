// A request's way through the router.
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "tests/router/router_fixture.h"

namespace baton {
namespace {

using ::absl::StatusCode;
using ::absl_testing::StatusIs;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::SizeIs;

TEST_F(RouterTest, StreamsTextAndEndsWithUsage) {
  Generation generation = Start();
  v1::SequenceOutput output = Output(sequences_[0], "a");
  output.mutable_admission()->set_cached_tokens(1);
  Step({output});
  const v1::Completion first = Read(generation).value();
  EXPECT_EQ(first.model(), "bytes");
  EXPECT_THAT(first.id(), testing::StartsWith("cmpl-"));
  EXPECT_EQ(first.choices(0).text(), "a");
  EXPECT_FALSE(first.has_usage());
  EXPECT_TRUE(std::ranges::equal(generation.prompts()[0].token_ids, std::string_view("Hi")));

  Step({EndOfSequence(sequences_[0])});
  const v1::Completion last = Read(generation).value();
  EXPECT_EQ(last.id(), first.id());
  EXPECT_THAT(last.choices(0).token_ids(), ElementsAre(kByteModelEos));
  EXPECT_EQ(last.choices(0).finish_reason(), kStop);
  EXPECT_FALSE(last.choices(0).has_stop_token_id());
  EXPECT_EQ(last.usage().prompt_tokens(), 2);
  EXPECT_EQ(last.usage().completion_tokens(), 2);
  EXPECT_EQ(last.usage().cached_tokens(), 1);
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kStop);
  EXPECT_TRUE(worker_->messages.empty());
}

TEST_F(RouterTest, HoldsASplitCharacterAndReplacesADanglingOne) {
  Generation generation = Start();
  EXPECT_EQ(Stream(generation, "\xF0\x9F").text(), "");
  EXPECT_EQ(Stream(generation, "\x98\x80").text(), "😀");
  const v1::Choice last = Stream(generation, "\xF0\x9F", kLength);
  EXPECT_EQ(last.text(), "\uFFFD");
  EXPECT_EQ(last.finish_reason(), kLength);
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kLength);
}

TEST_F(RouterTest, AStopStringCancelsTheSequenceAndDropsLaterTokens) {
  Generation generation = Start("stop: 'END'");
  EXPECT_EQ(Stream(generation, "aE").text(), "a");
  EXPECT_EQ(Stream(generation, "bE").text(), "Eb");
  EXPECT_EQ(Stream(generation, "N").text(), "");
  const v1::Choice last = Stream(generation, "Dxyz");
  EXPECT_EQ(last.text(), "");
  EXPECT_THAT(last.token_ids(), ElementsAre('D'));
  EXPECT_EQ(last.finish_reason(), kStop);
  EXPECT_EQ(last.stop_string(), "END");
  EXPECT_THAT(worker_->messages.Take().cancels(), ElementsAre(sequences_[0]));
  EXPECT_EQ(AwaitEnd().stats.generated_tokens, 6);
  Step({Output(sequences_[0], "late", kLength)});
}

TEST_F(RouterTest, EndsAsTheStopsSay) {
  struct Case {
    std::string sampling;
    std::string tokens;
    v1::FinishReason worker_reason;
    std::string choice;
  };
  const std::vector<Case> cases = {
      {"stop: 'END'", "aEN", kLength, "text: 'aEN' finish_reason: FINISH_REASON_LENGTH"},
      {"stop: 'END'", "aEND", kLength,
       "text: 'a' finish_reason: FINISH_REASON_STOP stop_string: 'END'"},
      {"stop: 'END' include_stop_str_in_output: true", "aENDb", kLength,
       "text: 'aEND' finish_reason: FINISH_REASON_STOP stop_string: 'END'"},
      {"stop: 'END' stop_token_ids: 33", "aE!", kStop,
       "text: 'aE' finish_reason: FINISH_REASON_STOP stop_token_id: 33"},
      {"stop_token_ids: 33 include_stop_str_in_output: true", "a!", kStop,
       "text: 'a!' finish_reason: FINISH_REASON_STOP stop_token_id: 33"},
  };
  for (const Case& test : cases) {
    Generation generation = Start(test.sampling);
    v1::Choice choice = Stream(generation, test.tokens, test.worker_reason);
    choice.clear_token_ids();
    EXPECT_EQ(choice.DebugString(), ParseMessage<v1::Choice>(test.choice).DebugString());
  }
}

TEST_F(RouterTest, LogprobsAreFiniteAndCarryTrueBytes) {
  Generation generation = Start("logprobs: 2");
  v1::SequenceOutput output = Output(sequences_[0], "\xF0", kLength);
  *output.add_logprobs() = ParseMessage<v1::SampledLogprobs>(
      "logprob: -0.5 top_token_ids: [240, 97] top_logprobs: [-0.5, -inf]");
  Step({output});
  const v1::PositionLogprobs logprobs = Read(generation).value().choices(0).logprobs(0);
  EXPECT_EQ(logprobs.chosen().token_bytes(), "\xF0");
  EXPECT_EQ(logprobs.chosen().logprob(), -0.5);
  ASSERT_EQ(logprobs.top_size(), 2);
  EXPECT_EQ(logprobs.top(1).token_bytes(), "a");
  EXPECT_EQ(logprobs.top(1).logprob(), -9999);
}

TEST_F(RouterTest, AWholeReplyJoinsItsChoicesInOrderAndIsNoSlowReader) {
  Generation generation = Start("n: 2 stop: '.'", Delivery::kWhole);
  Step({Output(sequences_[1], "b.c")});
  EXPECT_THAT(worker_->messages.Take().cancels(), ElementsAre(sequences_[1]));
  for (int i = 0; i < 50; ++i) Step({Output(sequences_[1], "x"), Output(sequences_[0], "a")});
  Step({Output(sequences_[0], "a", kLength)});

  const v1::Completion reply = Read(generation).value();
  ASSERT_EQ(reply.choices_size(), 2);
  EXPECT_EQ(reply.choices(0).text(), std::string(51, 'a'));
  EXPECT_EQ(reply.choices(1).index(), 1);
  EXPECT_EQ(reply.choices(1).text(), "b");
  EXPECT_EQ(reply.usage().completion_tokens(), 53);
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kLength);
}

TEST_F(RouterTest, JoinsTheDeltasThatAReaderMissed) {
  Generation generation = Start("n: 2");
  Step({Output(sequences_[1], "x")});
  Step({Output(sequences_[0], "a"), Output(sequences_[1], "y", kLength)});
  Step({Output(sequences_[0], "b")});
  router_->AbortRequests();
  GetStatus();

  const v1::Completion delta = Read(generation).value();
  ASSERT_EQ(delta.choices_size(), 2);
  EXPECT_EQ(delta.choices(0).index(), 1);
  EXPECT_EQ(delta.choices(0).text(), "xy");
  EXPECT_EQ(delta.choices(0).finish_reason(), kLength);
  EXPECT_EQ(delta.choices(1).text(), "ab");
  EXPECT_THAT(delta.choices(1).token_ids(), ElementsAre('a', 'b'));
  EXPECT_THAT(Read(generation), StatusIs(StatusCode::kUnavailable));
}

TEST_F(RouterTest, ARouterThatFallsBehindJoinsDeltasAndLosesNoneToAnError) {
  Generation going_on = Start();
  const uint64_t first = sequences_[0];
  Generation failing = Start();
  AskForNext(going_on);
  absl::Notification all_queued;
  router_->GetStatus([&](const auto&) { all_queued.WaitForNotification(); });
  for (const char* piece : {"a", "b", "c"}) {
    Step({Output(first, piece), Output(sequences_[0], piece)});
  }
  v1::SequenceOutput error = Output(sequences_[0], "");
  error.mutable_error()->set_code(static_cast<int>(StatusCode::kInternal));
  Step({error});
  absl::SleepFor(absl::Milliseconds(20));
  all_queued.Notify();

  EXPECT_EQ(outputs_.Take().value().choices(0).text(), "abc");
  EXPECT_EQ(Read(failing).value().choices(0).text(), "abc");
  EXPECT_THAT(Read(failing), StatusIs(StatusCode::kInternal));
}

TEST_F(RouterTest, ASlowReaderIsCancelledAlone) {
  Generation stalled = Start();
  const uint64_t stalled_sequence = sequences_[0];
  Generation reading = Start();
  for (int i = 0; i < 50; ++i) {
    Step({Output(stalled_sequence, "s"), Output(sequences_[0], "r")});
    ASSERT_EQ(Read(reading).value().choices(0).text(), "r");
  }
  EXPECT_THAT(worker_->messages.Take().cancels(), ElementsAre(stalled_sequence));
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kAbort);
  ABSL_EXPECT_OK(Read(stalled));
  EXPECT_THAT(Read(stalled), StatusIs(StatusCode::kResourceExhausted, HasSubstr("unread")));
}

TEST_F(RouterTest, CancelsWhileTokenizing) {
  // Keeps the only text thread busy.
  absl::Notification cancelled;
  router_->Detokenize({}, [&](const auto&) { cancelled.WaitForNotification(); });
  Generation generation = Generate("text: 'a'");
  observer_.AwaitGauges({.num_waiting = 1, .num_workers = 1});
  generation.Cancel();
  cancelled.Notify();
  EXPECT_THAT(Read(generation), StatusIs(StatusCode::kCancelled));
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kAbort);
  EXPECT_TRUE(worker_->messages.empty());
}

TEST_F(RouterTest, CancelWakesTheReaderAndStopsEveryChoice) {
  Generation generation = Start("n: 2");
  Stream(generation, "a");
  AskForNext(generation);
  generation.Cancel();
  EXPECT_THAT(outputs_.Take(), StatusIs(StatusCode::kCancelled));
  EXPECT_THAT(worker_->messages.Take().cancels(), ElementsAre(sequences_[0], sequences_[1]));
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kAbort);
}

TEST_F(RouterTest, DroppingTheHandleCancels) {
  Start("", Delivery::kWhole);
  EXPECT_THAT(worker_->messages.Take().cancels(), ElementsAre(sequences_[0]));
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kAbort);
}

TEST_F(RouterTest, AFullQueueRefusesUntilAQueuedRequestIsCancelled) {
  Generation running = Start("n: 2");
  Generation queued = Generate("text: 'q'");
  Generation refused = Generate("text: 'r'");
  EXPECT_THAT(Read(refused), StatusIs(StatusCode::kResourceExhausted, HasSubstr("queue")));
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kRejected);

  queued.Cancel();
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kAbort);
  Generation next = Generate("text: 'n'");
  Step({EndOfSequence(sequences_[0])});
  EXPECT_THAT(worker_->messages.Take().submits(0).token_ids(), ElementsAre('n'));
}

TEST_F(RouterTest, RejectsBeforeAnyOutputAndNeverReportsTheCallersModelName) {
  Generation unknown = Generate("model: 'other' text: 'a'");
  EXPECT_THAT(Read(unknown), StatusIs(StatusCode::kNotFound, HasSubstr("other")));
  EXPECT_EQ(AwaitEnd().model, "");

  // More than the queue holds, so a place that leaked would show.
  for (int i = 0; i < 5; ++i) {
    Generation invalid = Generate("text: 'a' sampling { top_p: 2 }");
    EXPECT_THAT(Read(invalid), StatusIs(StatusCode::kInvalidArgument, HasSubstr("top_p")));
    const RecordingObserver::End end = AwaitEnd();
    EXPECT_EQ(end.model, "bytes");
    EXPECT_EQ(end.stats.outcome, Outcome::kRejected);
  }
}

TEST_F(RouterTest, AnErrorInOneChoiceEndsTheRequest) {
  Generation generation = Start("n: 2");
  v1::SequenceOutput failed = Output(sequences_[0], "");
  *failed.mutable_error() = ParseMessage<v1::SequenceError>("code: 13 message: 'broken'");
  Step({failed, Output(sequences_[1], "a")});
  EXPECT_THAT(Read(generation), StatusIs(StatusCode::kInternal, "broken"));
  EXPECT_THAT(worker_->messages.Take().cancels(), ElementsAre(sequences_[1]));
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kError);
}

TEST_F(RouterTest, AnEndingHasWhatALogLineNeeds) {
  Generation served = Start();
  Step({Output(sequences_[0], "a", kLength)});
  const v1::Completion reply = Read(served).value();
  const RequestStats stats = AwaitEnd().stats;
  EXPECT_EQ(stats.completion_id, reply.id());
  EXPECT_EQ(stats.code, StatusCode::kOk);
  EXPECT_TRUE(stats.first_token.has_value());
  EXPECT_EQ(ended_ids_.Take(), "from-client");

  const Generation refused = Generate("model: 'other' text: 'r'");
  EXPECT_EQ(AwaitEnd().stats.code, StatusCode::kNotFound);
  EXPECT_EQ(ended_ids_.Take(), "from-client");

  ++num_unseen_ends_;
  router_->CountRejection(StatusCode::kUnauthenticated, "no-key");
  const RequestStats rejection = AwaitEnd().stats;
  EXPECT_EQ(rejection.outcome, Outcome::kRejected);
  EXPECT_EQ(rejection.code, StatusCode::kUnauthenticated);
  EXPECT_EQ(ended_ids_.Take(), "no-key");
}

TEST_F(RouterTest, PassesOnThePriority) {
  Generation generation = Generate("text: 'a' scheduling { priority: -3 user: 'ann' }");
  EXPECT_EQ(worker_->messages.Take().submits(0).priority(), -3);
}

TEST_F(RouterTest, ShutdownRefusesNewRequestsAndFinishesOpenOnes) {
  Generation open = Start();
  router_->BeginShutdown([this] { idle_.Put(true); });
  EXPECT_FALSE(router_->ready());
  Generation refused = Generate("text: 'a'");
  EXPECT_THAT(Read(refused), StatusIs(StatusCode::kUnavailable, HasSubstr("shutting down")));
  EXPECT_EQ(Stream(open, "a").text(), "a");
  EXPECT_TRUE(idle_.empty());
  EXPECT_EQ(Stream(open, "b", kLength).finish_reason(), kLength);
  EXPECT_TRUE(idle_.Take());
}

TEST_F(RouterTest, AGenerationMayOutliveTheRouter) {
  Generation running = Start();
  Generation arriving = Generate("text: 'a'");
  router_.reset();
  EXPECT_THAT(Read(running), StatusIs(StatusCode::kUnavailable, HasSubstr("shutting down")));
  EXPECT_THAT(Read(arriving), StatusIs(StatusCode::kUnavailable));
}

TEST_F(RouterTest, TokenizesAndDetokenizes) {
  Mailbox<absl::StatusOr<v1::TokenizeResponse>> tokens;
  router_->Tokenize(
      ParseMessage<v1::TokenizeRequest>("conversation { messages { role: 'u' content: 'a' } }"),
      [&](auto response) { tokens.Put(std::move(response)); });
  EXPECT_THAT(tokens.Take().value().token_ids(), ElementsAre('u', ':', 'a', ';'));

  Mailbox<absl::StatusOr<v1::DetokenizeResponse>> texts;
  for (const char* request : {"token_ids: [72, 105]", "token_ids: 300"}) {
    router_->Detokenize(ParseMessage<v1::DetokenizeRequest>(request),
                        [&](auto response) { texts.Put(std::move(response)); });
  }
  EXPECT_EQ(texts.Take().value().text(), "Hi");
  EXPECT_THAT(texts.Take(), StatusIs(StatusCode::kInvalidArgument, HasSubstr("token_ids")));
}

TEST_F(RouterTest, ObservesAGapPerOutputButATimePerToken) {
  Generation generation = Start();
  observer_.AwaitGauges({.num_waiting = 1, .num_workers = 1});
  router_->DeliverReport(worker_->id, ParseMessage<v1::Report>(absl::StrCat(
                                          "outputs { sequence_id: ", sequences_[0],
                                          " token_ids: 97 admission { queue_seconds: 100 } }"
                                          "load { num_running: 1 num_used_blocks: 5 }")));
  observer_.AwaitGauges({.num_running = 1, .num_workers = 1, .kv_cache_usage = 0.5});
  Step({Output(sequences_[0], "bcde", kLength)});
  const RequestStats stats = AwaitEnd().stats;

  const FirstTokenStats first = observer_.first_tokens.Take();
  EXPECT_TRUE(observer_.first_tokens.empty());
  EXPECT_EQ(first.prompt_tokens, 2);
  EXPECT_GE(first.queue_time, 100);
  EXPECT_THAT(observer_.steps.Take().output_gaps, SizeIs(0));
  const RecordingObserver::Step step = observer_.steps.Take();
  EXPECT_EQ(step.generated_tokens, 4);
  ASSERT_THAT(step.output_gaps, SizeIs(1));
  EXPECT_DOUBLE_EQ(stats.time_per_output_token.value(), step.output_gaps[0] / 4);
  EXPECT_NEAR(stats.end_to_end_time, first.time_to_first_token + step.output_gaps[0], 1e-9);
}

}  // namespace
}  // namespace baton
