// Masks in the step loop, on a device that runs work only when somebody waits for it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "tests/worker/engine/engine_fixture.h"

namespace baton {
namespace {

using testing::HasSubstr;

constexpr int32_t kEnd = kVocabSize - 1;

// Token t is the byte t.
v1::RouterMessage VocabularyMessage() {
  v1::RouterMessage message;
  for (int byte = 0; byte < 128; ++byte) {
    message.mutable_vocabulary()->add_tokens(std::string(1, static_cast<char>(byte)));
  }
  message.mutable_vocabulary()->add_end_token_ids(kEnd);
  return message;
}

v1::Submit Constrained(uint64_t id, const std::string& expression) {
  v1::Submit submit = MakeSubmit(id, static_cast<int>(id), 1 + id * 29 % 70, 100);
  submit.add_stop_token_ids(kEnd);
  submit.mutable_sampler()->set_temperature(1);
  submit.mutable_sampler()->set_seed(id);
  submit.mutable_sampler()->set_grammar("baton-start ::= " + expression);
  return submit;
}

std::string TextOf(const v1::SequenceOutput& output) {
  return {output.token_ids().begin(), output.token_ids().end() - 1};
}

class GrammarTest : public EngineTest {
 protected:
  EngineStats ExpectPlainResults() {
    std::vector<v1::Submit> submits;
    std::vector<v1::SequenceOutput> expected;
    {
      EngineOptions plain_options = options_;
      plain_options.speculative_config.clear();
      const std::unique_ptr<Engine> engine = Engine::Create(plain_options).value();
      Client plain(*engine);
      plain.Send(VocabularyMessage());
      for (int id = 0; id < 9; ++id) {
        submits.push_back(id % 3 == 0 ? MakeSubmit(id, id, 30, 60)
                                      : Constrained(id, R"(("<abcd" [0-1] ">"){10,12})"));
        expected.push_back(plain.Run(submits.back()));
      }
    }
    Client client(Start(/*on_gpu=*/true));
    client.Send(VocabularyMessage());
    gpu_.synchronizations = gpu_.overlapped_waits = 0;
    client.Post(submits);
    for (int id = 0; id < 9; ++id) {
      const v1::SequenceOutput output = client.AwaitEnd(id);
      ExpectSameOutput(output, expected[id]);
      if (id % 3 == 0) continue;
      EXPECT_THAT(TextOf(output), testing::MatchesRegex("(<abcd[01]>){10,12}"));
    }
    client.AwaitIdle();
    return engine_->stats();
  }
};

TEST_F(GrammarTest, MasksSurviveChunksAndPreemptionAndKeepStepsOverlapped) {
  options_.kv_cache_tokens = 320;
  options_.max_num_batched_tokens = 13;
  const EngineStats stats = ExpectPlainResults();
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_EQ(gpu_.synchronizations, 0);
  EXPECT_GT(gpu_.overlapped_waits, stats.steps * 9 / 10);
}

TEST_F(GrammarTest, EachDraftedTokenHasItsOwnMask) {
  options_.kv_cache_tokens = 2048;
  options_.speculative_config = R"({"method": "ngram", "num_speculative_tokens": 5})";
  EXPECT_GT(ExpectPlainResults().accepted_by_position[2], 0);
}

TEST_F(GrammarTest, ABadOrCancelledSequenceEndsAlone) {
  Client client(Start());
  EXPECT_THAT(client.Run(Constrained(0, R"("a")")).error().message(), HasSubstr("Vocabulary"));
  client.Send(VocabularyMessage());
  v1::Submit resumed = Constrained(1, R"("ab")");
  resumed.add_token_ids('x');
  client.Post({resumed, Constrained(2, "("), Constrained(3, R"("c")"), Constrained(4, R"("d")")},
              /*cancels=*/{3});
  EXPECT_THAT(client.AwaitEnd(1).error().message(), HasSubstr("cannot go on"));
  EXPECT_THAT(client.AwaitEnd(2).error().message(), HasSubstr("does not compile"));
  EXPECT_EQ(TextOf(client.AwaitEnd(4)), "d");
  EXPECT_FALSE(client.AwaitIdle().outputs.contains(3));
}

}  // namespace
}  // namespace baton
