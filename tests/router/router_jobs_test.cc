// Requests that are more than one job, or return less than their workers made: several prompts,
// best_of, beams and echo.
#include <cmath>
#include <set>

#include "tests/router/router_fixture.h"

namespace baton {
namespace {

using ::absl::StatusCode;
using ::absl_testing::StatusIs;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

std::string TextOf(const v1::Submit& submit) {
  return {submit.token_ids().begin(), submit.token_ids().end()};
}

// The worker's window holds two sequences, and the queue one job.
class RouterJobsTest : public RouterTest {
 protected:
  v1::Submit NextSubmit() { return worker_->messages.Take().submits(0); }

  std::vector<uint64_t> TakeCancels() {
    GetStatus();
    std::vector<uint64_t> cancels;
    while (!worker_->messages.empty()) {
      const v1::RouterMessage message = worker_->messages.Take();
      cancels.insert(cancels.end(), message.cancels().begin(), message.cancels().end());
    }
    return cancels;
  }

  Generation Batch(std::string_view letters, const std::string& fields = "") {
    std::string prompts;
    for (const char letter : letters) prompts += std::string("prompts { text: '") + letter + "' }";
    return Generate("batch {" + prompts + "}" + fields, Delivery::kWhole);
  }

  // Answers a beam's job with these alternatives, best first.
  void Rank(const v1::Submit& submit, const std::vector<std::pair<int, float>>& top) {
    v1::SequenceOutput output = Output(submit.sequence_id(), "?", kLength);
    v1::SampledLogprobs& logprobs = *output.add_logprobs();
    for (const auto& [token_id, logprob] : top) {
      logprobs.add_top_token_ids(token_id);
      logprobs.add_top_logprobs(logprob);
    }
    Step({output});
  }
};

TEST_F(RouterJobsTest, ABatchLargerThanTheQueueIsOneRequest) {
  Generation generation = Batch("abcdef", "echo: true");
  std::set<uint64_t> seeds;
  for (int i = 0; i < 3; ++i) {
    const v1::Submit first = NextSubmit();
    const v1::Submit second = NextSubmit();
    for (const v1::Submit& submit : {second, first}) {
      seeds.insert(submit.sampler().seed());
      v1::SequenceOutput output = Output(submit.sequence_id(), TextOf(submit) + "!", kLength);
      output.mutable_admission()->set_cached_tokens(1);
      Step({output});
    }
  }
  const v1::Completion reply = Read(generation).value();
  std::vector<std::string> texts;
  for (const v1::Choice& choice : reply.choices()) {
    texts.push_back(absl::StrCat(choice.index(), choice.text()));
  }
  EXPECT_THAT(texts, ElementsAre("0aa!", "1bb!", "2cc!", "3dd!", "4ee!", "5ff!"));
  EXPECT_EQ(seeds.size(), 6);
  EXPECT_EQ(reply.usage().prompt_tokens(), 6);
  EXPECT_EQ(reply.usage().completion_tokens(), 12);
  EXPECT_EQ(reply.usage().cached_tokens(), 6);
  EXPECT_EQ(observer_.first_tokens.Take().cached_tokens, 6);
  EXPECT_TRUE(observer_.first_tokens.empty());
}

TEST_F(RouterJobsTest, CancellingABatchStopsItsRunningQueuedAndWaitingPrompts) {
  Generation generation = Batch("abcdef");
  const uint64_t first = NextSubmit().sequence_id();
  const uint64_t second = NextSubmit().sequence_id();
  Step({Output(first, "x")});
  generation.Cancel();
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kAbort);
  EXPECT_THAT(TakeCancels(), UnorderedElementsAre(first, second));
  EXPECT_EQ(GetStatus().num_queued_requests(), 0);
  EXPECT_EQ(observer_.first_tokens.Take().prompt_tokens, 1);
  Generation next = Generate("text: 'z'");
  EXPECT_EQ(TextOf(NextSubmit()), "z");
}

TEST_F(RouterJobsTest, OnePromptsErrorEndsTheOthers) {
  Generation generation = Batch("abcd");
  v1::SequenceOutput failure = Output(NextSubmit().sequence_id(), "");
  failure.mutable_error()->set_message("broken");
  const uint64_t other = NextSubmit().sequence_id();
  Step({failure, Output(other, "x")});
  EXPECT_THAT(Read(generation), StatusIs(StatusCode::kInternal, "broken"));
  EXPECT_THAT(TakeCancels(), ElementsAre(other));
  EXPECT_EQ(GetStatus().num_queued_requests(), 0);
}

TEST_F(RouterJobsTest, ShutdownAndOutagesEndABatchOnce) {
  DispatchOptions options = kDispatch;
  options.no_worker_timeout = {};
  StartRouter(options);
  Generation lost = Batch("abcdef");
  NextSubmit();
  Detach(*worker_);
  EXPECT_THAT(Read(lost), StatusIs(StatusCode::kUnavailable));

  StartRouter(kDispatch);
  Generation aborted = Batch("abcdef");
  NextSubmit();
  router_->AbortRequests();
  EXPECT_THAT(Read(aborted), StatusIs(StatusCode::kUnavailable, HasSubstr("shutting down")));
}

TEST_F(RouterJobsTest, BestOfRanksByLogprobPerToken) {
  Generation generation = Start("n: 2 best_of: 3", Delivery::kWhole);
  const auto scored = [&](int choice, std::string_view text, float each) {
    v1::SequenceOutput output = Output(sequences_[choice], text, kLength);
    for (size_t i = 0; i < text.size(); ++i) output.add_logprobs()->set_logprob(each);
    return output;
  };
  Step({scored(0, "a", -3), scored(1, "bb", -2), scored(2, "ccccc", -1)});
  const v1::Completion reply = Read(generation).value();
  ASSERT_EQ(reply.choices_size(), 2);
  EXPECT_EQ(reply.choices(0).text(), "ccccc");
  EXPECT_EQ(reply.choices(1).text(), "bb");
  EXPECT_EQ(reply.choices(1).index(), 1);
  EXPECT_TRUE(reply.choices(0).logprobs().empty());
  EXPECT_EQ(reply.usage().completion_tokens(), 8);

  for (const char* sampling : {"best_of: 2", "use_beam_search: true"}) {
    Generation stream = Generate(absl::StrCat("text: 'a' sampling {", sampling, "}"));
    EXPECT_THAT(Read(stream), StatusIs(StatusCode::kInvalidArgument, HasSubstr("be streamed")));
  }
}

TEST_F(RouterJobsTest, BeamsFindWhatGreedMissesAndOutliveTheirWorker) {
  Generation generation = Generate(
      "text: '>' sampling { use_beam_search: true n: 2 max_tokens: 9 early_stopping: true"
      " stop: 'bd' logprobs: 1 }",
      Delivery::kWhole);
  Rank(NextSubmit(), {{'a', -1}, {'b', -2}, {kByteModelEos, -3}});
  Rank(NextSubmit(), {{'c', -4}, {'d', -5}, {'e', -6}});
  EXPECT_EQ(TextOf(NextSubmit()), ">b");
  Detach(*worker_);
  worker_ = Attach(ByteModelCard());
  const v1::Submit again = NextSubmit();
  EXPECT_EQ(TextOf(again), ">b");
  EXPECT_EQ(again.max_tokens(), 1);
  Rank(again, {{kByteModelEos, -0.5}, {'d', -1}, {'e', -9}});

  const v1::Completion reply = Read(generation).value();
  ASSERT_EQ(reply.choices_size(), 2);
  EXPECT_THAT(reply.choices(0).token_ids(), ElementsAre('b', kByteModelEos));
  EXPECT_EQ(reply.choices(0).text(), "b");
  EXPECT_EQ(reply.choices(0).logprobs(0).chosen().logprob(), -2);
  EXPECT_EQ(reply.choices(0).logprobs(0).top(0).token_bytes(), "a");
  EXPECT_EQ(reply.choices(1).text(), "");
  EXPECT_EQ(reply.choices(1).stop_string(), "bd");
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kStop);
}

TEST_F(RouterJobsTest, CancellingABeamSearchEndsItsRounds) {
  Generation generation =
      Generate("text: '>' sampling { use_beam_search: true n: 2 }", Delivery::kWhole);
  Rank(NextSubmit(), {{'a', -1}, {'b', -2}});
  const v1::Submit first = NextSubmit();
  const v1::Submit second = NextSubmit();
  Rank(first, {{'a', -1}, {'b', -2}});
  generation.Cancel();
  EXPECT_THAT(TakeCancels(), ElementsAre(second.sequence_id()));
  Rank(second, {{'a', -1}, {'b', -2}});
  GetStatus();
  EXPECT_TRUE(worker_->messages.empty());
}

TEST_F(RouterJobsTest, MaxTokensZeroScoresThePromptAndDropsTheToken) {
  Generation generation =
      Generate("text: 'abc' echo: true sampling { max_tokens: 0 prompt_logprobs: 0 }");
  const v1::Submit submit = NextSubmit();
  EXPECT_EQ(submit.max_tokens(), 1);
  EXPECT_TRUE(submit.sampler().has_prompt_logprobs());
  v1::SequenceOutput output = EndOfSequence(submit.sequence_id());
  for (const float logprob : {-1.0F, -INFINITY}) output.add_prompt_logprobs()->set_logprob(logprob);
  Step({output});
  const v1::Completion reply = Read(generation).value();
  EXPECT_EQ(reply.choices(0).DebugString(), ParseMessage<v1::Choice>(R"(
      text: "abc" finish_reason: FINISH_REASON_LENGTH
      prompt_logprobs { chosen { token_id: 98 token_bytes: "b" logprob: -1 } }
      prompt_logprobs { chosen { token_id: 99 token_bytes: "c" logprob: -9999 } })")
                                                .DebugString());
  EXPECT_EQ(reply.usage().completion_tokens(), 0);
}

TEST_F(RouterJobsTest, MissingPromptLogprobsAreAnError) {
  Generation generation = Start("prompt_logprobs: 0");
  Step({Output(sequences_[0], "a")});
  EXPECT_THAT(Read(generation), StatusIs(StatusCode::kInternal, HasSubstr("prompt_logprobs")));
  EXPECT_THAT(TakeCancels(), ElementsAre(sequences_[0]));
}

TEST_F(RouterJobsTest, PromptLogprobsDoNotMakeAReaderSlow) {
  Generation generation =
      Generate("text: '" + std::string(20, 'x') + "' sampling { prompt_logprobs: 0 }");
  const uint64_t id = NextSubmit().sequence_id();
  v1::SequenceOutput output = Output(id, "a");
  for (int i = 1; i < 20; ++i) output.add_prompt_logprobs()->set_logprob(-1);
  Step({output});
  Step({Output(id, "b")});
  GetStatus();
  const v1::Completion delta = Read(generation).value();
  EXPECT_GT(delta.ByteSizeLong(), 200);
  EXPECT_EQ(delta.choices(0).text(), "ab");
}

TEST_F(RouterJobsTest, ABusyReaderGetsReasoningJoined) {
  v1::ModelCard card = ByteModelCard();
  card.set_name("thinker");
  card.mutable_text()->set_chat_template("<think>");
  worker_ = Attach(card);
  worker_counts_.Take();
  ++num_unseen_ends_;
  Generation generation = router_->Chat(
      ParseMessage<v1::ChatRequest>("model: 'thinker' conversation { messages { role: 'user' } }"),
      Delivery::kStream);
  const uint64_t id = NextSubmit().sequence_id();
  for (const char* piece : {"a", "b</th", "ink>c"}) Step({Output(id, piece)});
  GetStatus();
  const v1::Choice choice = Read(generation).value().choices(0);
  EXPECT_EQ(choice.reasoning_content(), "ab");
  EXPECT_EQ(choice.text(), "c");
}

}  // namespace
}  // namespace baton
