#include "worker/engine/submit.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/text_format.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::HasSubstr;

// A good Submit with `changes` merged in, for a vocabulary of 2,000 and a context of 6.
absl::StatusOr<SequenceRequest> ParseWith(const std::string& changes) {
  v1::Submit submit;
  CHECK(google::protobuf::TextFormat::MergeFromString(
      "token_ids: [1, 2, 3] num_prompt_tokens: 3 max_tokens: 2 "
      "sampler { top_p: 1 repetition_penalty: 1 }" +
          changes,
      &submit));
  return ParseSubmit(submit, {.vocab_size = 2000, .max_model_len = 6});
}

TEST(ParseSubmitTest, NamesTheFieldAtFault) {
  std::string many_biases;
  for (int token = 0; token <= 1024; ++token) {
    absl::StrAppend(&many_biases, "logit_bias { key: ", token, " } ");
  }
  const std::pair<std::string, std::string> cases[] = {
      {"token_ids: [2000] max_tokens: 9", "token_ids has the token id 2000"},
      {"token_ids: [-1] max_tokens: 9", "token_ids has the token id -1"},
      {"token_ids: [4, 5, 6]", "6 tokens, which leaves no room in a context of 6"},
      {"num_prompt_tokens: 0", "num_prompt_tokens"},
      {"num_prompt_tokens: 4", "num_prompt_tokens"},
      {"max_tokens: 0", "max_tokens"},
      {"num_prompt_tokens: 1", "max_tokens"},
      {"stop_token_ids: [2000]", "stop_token_ids"},
      {"sampler { temperature: nan }", "temperature"},
      {"sampler { temperature: inf }", "temperature"},
      {"sampler { temperature: -1 }", "temperature"},
      {"sampler { top_k: -2 }", "top_k"},
      {"sampler { top_p: 1.5 }", "top_p"},
      {"sampler { min_p: nan }", "min_p"},
      {"sampler { repetition_penalty: 0 }", "repetition_penalty"},
      {"sampler { repetition_penalty: inf }", "repetition_penalty"},
      {"sampler { frequency_penalty: 3 }", "frequency_penalty"},
      {"sampler { presence_penalty: -inf }", "presence_penalty"},
      {"sampler { choice: -1 }", "choice"},
      {"sampler { allowed_token_ids: 2000 }", "allowed_token_ids"},
      {"sampler { banned_token_ids: -1 }", "banned_token_ids"},
      {"sampler { min_tokens: -1 }", "min_tokens"},
      {"sampler { prompt_logprobs: 21 }", "prompt_logprobs"},
      {"sampler { chain { dry_breaker_ids: 2000 } }", "dry_breaker_ids"},
      {"sampler { chain { numbers { key: 'skew' value: nan } } }", "skew"},
      {"sampler { chain { stages: [0,1,2,3,4,5,6,7,8,9,10,11,12,13,99] } }", "does not exist"},
      {"sampler { logprobs: 21 }", "logprobs"},
      {"sampler { logit_bias { key: 2000 } }", "logit_bias"},
      {"sampler { logit_bias { key: 1 value: nan } }", "logit_bias"},
      {"sampler { " + many_biases + "}", "logit_bias has 1025 entries"},
  };
  for (const auto& [changes, message] : cases) {
    EXPECT_THAT(ParseWith(changes),
                StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(message)))
        << changes;
  }
  EXPECT_THAT(ParseSubmit({}, {}).status().message(), HasSubstr("token_ids is empty"));
}

TEST(ParseFetchTest, NamesTheFieldAtFault) {
  const std::pair<std::string, std::string> cases[] = {
      {"fetch_id: 0", "fetch_id"},
      {"peer_address: ''", "peer_address"},
      {"token_ids: [2000]", "token_ids has the token id 2000"},
      {"token_ids: [1, 2, 3, 4, 5, 6, 7]", "the length of token_ids"},
      {"peer_identity { model: 'other' }", "KV model is \"other\""},
      {"peer_identity { dtype: 'float16' }", "KV dtype is \"float16\""},
      {"peer_identity { layout: 'other' }", "KV layout is \"other\""},
  };
  for (const auto& [changes, message] : cases) {
    v1::Fetch fetch;
    CHECK(google::protobuf::TextFormat::MergeFromString("fetch_id: 1 peer_address: 'a' " + changes,
                                                        &fetch));
    EXPECT_THAT(ParseFetch(fetch, {.vocab_size = 2000, .max_model_len = 6}).status().message(),
                HasSubstr(message));
  }
}

TEST(ParseSubmitTest, PutsEdgeValuesInTheKernelsTerms) {
  EXPECT_EQ(ParseWith("sampler { temperature: 1e-9 }")->sampling.temperature, 0);
  EXPECT_EQ(ParseWith("sampler { temperature: 1e-4 }")->sampling.temperature, 1e-4F);
  EXPECT_EQ(ParseWith("sampler { top_k: -1 }")->sampling.top_k, 0);
  EXPECT_EQ(ParseWith("sampler { top_p: 0 }")->sampling.top_p, 0);
  EXPECT_EQ(ParseWith("sampler { logprobs: 0 }")->sampling.num_logprobs, 0);
  EXPECT_EQ(ParseWith("")->sampling.num_logprobs, -1);
  const std::string most = absl::StrCat("max_tokens: ", std::numeric_limits<int32_t>::max());
  EXPECT_EQ(ParseWith(most)->max_length, 6);
}

}  // namespace
}  // namespace baton
