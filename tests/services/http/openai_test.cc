// The translation between OpenAI's JSON and the messages of inference.proto, in both directions.
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"
#include "proto/json.h"
#include "services/http/errors.h"
#include "services/http/openai_reply.h"
#include "services/http/openai_request.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::google::protobuf::TextFormat;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;

template <typename Message>
Message FromText(std::string_view text) {
  Message message;
  CHECK(TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

std::string ToText(const google::protobuf::Message& message) {
  std::string text;
  CHECK(TextFormat::PrintToString(message, &text));
  return text;
}

template <typename Message>
void ExpectMessage(const Message& actual, std::string_view expected) {
  EXPECT_EQ(ToText(actual), ToText(FromText<Message>(expected)));
}

// Of equal keys the last wins, so `fields` can also replace the messages or the prompt.
std::string BodyWith(std::string_view fields) {
  return absl::StrCat(R"({"messages":[{"role":"user","content":"Hi"}],"prompt":"Hi",)", fields,
                      "}");
}

auto Refuses(std::string_view cause) {
  return StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(std::string(cause)));
}

TEST(OpenAiRequestTest, ReadsEverySamplingField) {
  const auto call = ParseChatRequest(BodyWith(R"(
      "model":"m", "cache_salt":"s", "temperature":0.5, "top_k":4.0, "top_p":1, "min_p":0.25,
      "repetition_penalty":2, "frequency_penalty":-1, "presence_penalty":1.5, "seed":-7, "n":2,
      "logit_bias":{"12":-100,"13":null}, "max_completion_tokens":9, "max_tokens":3, "stop":"x",
      "stop_token_ids":[5,6], "ignore_eos":true, "include_stop_str_in_output":true,
      "logprobs":true, "top_logprobs":3, "skip_special_tokens":false, "best_of":2)"));
  ABSL_ASSERT_OK(call);
  ExpectMessage(call->request, R"(
      model: "m" cache_salt: "s" conversation { messages { role: "user" content: "Hi" } }
      sampling {
        temperature: 0.5 top_k: 4 top_p: 1 min_p: 0.25 repetition_penalty: 2 frequency_penalty: -1
        presence_penalty: 1.5 seed: -7 n: 2 logit_bias { key: 12 value: -100 } max_tokens: 9
        stop: "x" stop_token_ids: [5, 6] ignore_eos: true include_stop_str_in_output: true
        logprobs: 3 skip_special_tokens: false best_of: 2
      })");
}

TEST(OpenAiRequestTest, NullNeutralAndUnknownFieldsSetNothing) {
  const std::string body = "\xEF\xBB\xBF" + BodyWith(R"(
      "model":null, "temperature":null, "max_tokens":null, "stop":null, "logprobs":null,
      "logit_bias":null, "stream":null, "stream_options":null, "guided_json":null, "tools":[],
      "tool_choice":"auto", "echo":false, "suffix":"", "use_beam_search":false,
      "modalities":["text"], "response_format":{"type":"text","json_schema":null},
      "user":null, "priority":null, "never_heard_of":{"a":[1]})");
  const auto chat = ParseChatRequest(body);
  ABSL_ASSERT_OK(chat);
  ExpectMessage(chat->request.sampling(), "");
  EXPECT_FALSE(chat->format.stream || chat->format.logprobs);
  const auto completion = ParseCompletionRequest(body);
  ABSL_ASSERT_OK(completion);
  ExpectMessage(completion->request, R"(text: "Hi" sampling { max_tokens: 16 })");
}

TEST(OpenAiRequestTest, ReadsPriorityAndUser) {
  const std::string body = BodyWith(R"("priority":-2.0, "user":"ada")");
  ExpectMessage(ParseChatRequest(body)->request.scheduling(), R"(priority: -2 user: "ada")");
  ExpectMessage(ParseCompletionRequest(body)->request.scheduling(), R"(priority: -2 user: "ada")");
  EXPECT_THAT(ParseChatRequest(BodyWith(R"("priority":"high")")), Refuses("priority"));
  EXPECT_THAT(ParseChatRequest(BodyWith(R"("priority":1e10)")), Refuses("priority"));
  EXPECT_THAT(ParseChatRequest(BodyWith(R"("user":7)")), Refuses("user"));
}

TEST(OpenAiRequestTest, ReadsAConversationWithToolHistory) {
  const auto call = ParseChatRequest(R"({
      "messages":[
        {"role":"developer","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}]},
        {"role":"assistant","content":null,"refusal":null,"reasoning":"hm","tool_calls":[
          {"id":"1","type":"function","function":{"name":"f","arguments":"{\"z\": 1}"}},
          {"function":{"name":"g","arguments":{"z":1,"a":2}}},
          {"function":{"name":"h","arguments":""}}]},
        {"role":"tool","content":"","tool_call_id":"1","name":"f"}],
      "tools":[{"type":"function","function":{"name":"f"}}], "tool_choice":"none",
      "add_generation_prompt":false, "chat_template_kwargs":{"z":false,"a":1}})");
  ABSL_ASSERT_OK(call);
  ExpectMessage(call->request.conversation(), R"(
      messages { role: "system" content: "a\nb" }
      messages {
        role: "assistant" reasoning_content: "hm"
        tool_calls { id: "1" name: "f" arguments_json: '{"z": 1}' }
        tool_calls { name: "g" arguments_json: '{"z":1,"a":2}' }
        tool_calls { name: "h" arguments_json: "{}" }
      }
      messages { role: "tool" content: "" tool_call_id: "1" name: "f" }
      tools_json: '{"type":"function","function":{"name":"f"}}'
      add_generation_prompt: false template_kwargs_json: '{"z":false,"a":1}')");
}

TEST(OpenAiRequestTest, ReadsEachFormOfPrompt) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"("prompt":"")", R"(text: "")"},
      {R"("prompt":["a"],"add_special_tokens":false)", R"(text: "a" add_special_tokens: false)"},
      {R"("prompt":[1,2.0])", "tokens { ids: [1, 2] }"},
      {R"("prompt":[[1,2]])", "tokens { ids: [1, 2] }"},
      {R"("prompt":[])", "tokens {}"},
      {R"("prompt":["a",[1]])", R"(batch { prompts { text: "a" } prompts { tokens { ids: 1 } } })"},
  };
  for (const auto& [fields, expected] : cases) {
    const auto call = ParseCompletionRequest(BodyWith(fields));
    ABSL_ASSERT_OK(call) << fields;
    ExpectMessage(call->request, absl::StrCat(expected, " sampling { max_tokens: 16 }"));
  }
}

TEST(OpenAiRequestTest, NamesTheFieldAtFaultInAChat) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"("temperature":"0.5")", "temperature must be a number"},
      {R"("temperature":1e300)", "temperature is too large"},
      {R"("n":1.5)", "n must be an integer"},
      {R"("max_tokens":4294967297)", "max_tokens must be a 32-bit integer"},
      {R"("max_completion_tokens":0)", "max_completion_tokens must be at least 1"},
      {R"("stream":"true")", "stream must be true or false"},
      {R"("stream_options":true)", "stream_options must be an object"},
      {R"("stream_options":{"include_usage":1})", "stream_options.include_usage must be"},
      {R"("stop":["a",1])", "stop[1] must be a string"},
      {R"("stop_token_ids":5)", "stop_token_ids must be an array"},
      {R"("logit_bias":{"the":1})", R"(logit_bias["the"] is not keyed by a token id)"},
      {R"("logit_bias":[1])", "logit_bias must be an object"},
      {R"("top_logprobs":2)", "top_logprobs needs logprobs"},
      {R"("logprobs":true,"top_logprobs":21)", "top_logprobs must be between 0 and 20"},
      {R"("messages":null)", "messages is required"},
      {R"("messages":["Hi"])", "messages[0] must be an object"},
      {R"("messages":[{"content":"Hi"}])", "messages[0].role is required"},
      {R"("messages":[{"role":"user","text":"Hi"}])", "messages[0].content is required"},
      {R"("messages":[{"role":"user","content":1}])", "messages[0].content must be"},
      {R"("messages":[{"role":"user","content":[{"type":"image_url"}]}])",
       "messages[0].content[0].type is not supported"},
      {R"("messages":[{"role":"assistant","tool_calls":[{}]}])",
       "messages[0].tool_calls[0].function.name is required"},
      {R"("chat_template_kwargs":"x")", "chat_template_kwargs must be an object"},
      {R"("add_special_tokens":true)", "add_special_tokens is not supported"},
      {R"("response_format":{"type":"xml"})", "response_format.type must be"},
      {R"("response_format":"json")", "response_format.type is required"},
      {R"("guided_regex":{})", "guided_regex must be"},
      {R"("allowed_token_ids":[])", "allowed_token_ids must not be empty"},
      {R"("best_of":"3")", "best_of must be an integer"},
      {R"("echo":true)", "echo is not supported"},
      {R"("parallel_tool_calls":1)", "parallel_tool_calls must be true or false"},
      {R"("tool_choice":{"type":"function","function":{}})",
       "tool_choice.function.name is required"},
      {R"("tool_choice":"any")", "tool_choice must be"},
  };
  for (const auto& [fields, cause] : cases) {
    EXPECT_THAT(ParseChatRequest(BodyWith(fields)).status(), Refuses(cause)) << fields;
  }
}

TEST(OpenAiRequestTest, NamesTheFieldAtFaultInACompletion) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"("prompt":null)", "prompt is required"},
      {R"("prompt":7)", "prompt must be a string"},
      {R"("prompt":[1,"a"])", "prompt[1] must be an integer"},
      {R"("prompt":["a",2])", "prompt[1] must be a string"},
      {R"("prompt":[[1],["a"]])", "prompt[1][0] must be an integer"},
      {R"("logprobs":true)", "logprobs must be an integer"},
      {R"("echo":1)", "echo must be true or false"},
      {R"("suffix":"x")", "suffix is not supported"},
      {R"("temperature":NaN)", "the request body is not valid JSON"},
  };
  for (const auto& [fields, cause] : cases) {
    EXPECT_THAT(ParseCompletionRequest(BodyWith(fields)).status(), Refuses(cause)) << fields;
  }
  EXPECT_THAT(ParseCompletionRequest("[]").status(), Refuses("body must be an object"));
}

TEST(OpenAiRequestTest, ReadsTokenizeAndDetokenize) {
  ExpectMessage(ParseTokenizeRequest(R"({"prompt":"a","add_special_tokens":false})").value(),
                R"(text: "a" add_special_tokens: false)");
  ExpectMessage(ParseTokenizeRequest(R"({"messages":[{"role":"tool"}],"tools":[{}]})").value(),
                R"(conversation { messages { role: "tool" } tools_json: "{}" })");
  ExpectMessage(ParseDetokenizeRequest(R"({"model":"m","tokens":[3]})").value(),
                R"(model: "m" token_ids: 3)");
  EXPECT_THAT(ParseTokenizeRequest("{}").status(), Refuses("either prompt or messages"));
  EXPECT_THAT(ParseDetokenizeRequest("{}").status(), Refuses("tokens is required"));
}

constexpr std::string_view kUsage =
    " usage { prompt_tokens: 2 completion_tokens: 3 cached_tokens: 1 }";

// The parser is strict, so this also checks the syntax and the UTF-8.
Json Parsed(std::string_view text) { return ParseJson(text, text).value(); }

std::string Write(const ReplyFormat& format, const std::vector<std::string>& completions) {
  ReplyWriter writer(format, /*created=*/5);
  const TokenizedPrompt prompt{{7, 8}, "é"};
  std::string out;
  for (const std::string& text : completions) {
    writer.Append(FromText<v1::Completion>(R"(id: "i" model: 'm"' )" + text), {&prompt, 1}, out);
  }
  return out;
}

// The value at `pointer` in each event of a complete stream.
std::vector<std::string> EventValues(std::string_view stream, const std::string& pointer) {
  EXPECT_TRUE(absl::ConsumeSuffix(&stream, "\n\ndata: [DONE]\n\n")) << stream;
  std::vector<std::string> values;
  for (std::string_view event : absl::StrSplit(stream, "\n\n")) {
    EXPECT_TRUE(absl::ConsumePrefix(&event, "data: ")) << event;
    const Json chunk = Parsed(event);
    const Json::json_pointer path(pointer);
    values.push_back(chunk.contains(path) ? DumpJson(chunk.at(path)) : "absent");
  }
  return values;
}

TEST(OpenAiReplyTest, WritesAWholeChat) {
  const std::string completion = absl::StrCat(R"(
      choices {
        text: '"\\\n\001é' token_ids: 9 finish_reason: FINISH_REASON_STOP stop_string: "\n"
        logprobs {
          chosen { token_bytes: "\xf0\x9f" logprob: -0.1 }
          top { token_bytes: "a" logprob: -inf }
        }
      })",
                                              kUsage);
  EXPECT_EQ(Parsed(Write({.logprobs = true, .token_ids = true}, {completion})), Parsed(R"({
      "id":"i", "object":"chat.completion", "created":5, "model":"m\"",
      "choices":[{
        "index":0, "message":{"role":"assistant", "refusal":null, "content":"\"\\\n\u0001é"},
        "logprobs":{
          "content":[{"token":"\ufffd", "logprob":-0.1, "bytes":[240,159],
                      "top_logprobs":[{"token":"a", "logprob":-9999, "bytes":[97]}]}],
          "refusal":null},
        "token_ids":[9], "finish_reason":"stop", "stop_reason":"\n"}],
      "prompt_token_ids":[7,8],
      "usage":{"prompt_tokens":2, "completion_tokens":3, "total_tokens":5,
               "prompt_tokens_details":{"cached_tokens":1}}})"));
}

TEST(OpenAiReplyTest, StreamsOneEventPerChoiceAndUsageOnlyOnRequest) {
  const std::vector<std::string> deltas = {
      R"(choices { index: 1 text: "a" token_ids: 1 })",
      absl::StrCat(R"(choices { text: "b" token_ids: 2 finish_reason: FINISH_REASON_STOP }
                      choices { index: 1 token_ids: 3 finish_reason: FINISH_REASON_LENGTH })",
                   kUsage)};
  const std::string plain = Write({.stream = true}, deltas);
  const std::string role = R"({"role":"assistant","content":""})";
  EXPECT_THAT(EventValues(plain, "/choices/0/index"), ElementsAre("1", "1", "0", "0", "1"));
  EXPECT_THAT(
      EventValues(plain, "/choices/0/delta"),
      ElementsAre(role, R"({"content":"a"})", role, R"({"content":"b"})", R"({"content":""})"));
  EXPECT_THAT(EventValues(plain, "/choices/0/finish_reason"),
              ElementsAre("null", "null", "null", R"("stop")", R"("length")"));
  EXPECT_THAT(EventValues(plain, "/usage"), testing::Each("absent"));

  ReplyFormat format{.endpoint = Endpoint::kCompletions, .stream = true, .include_usage = true};
  EXPECT_THAT(EventValues(Write(format, deltas), "/usage/total_tokens"),
              ElementsAre("absent", "absent", "absent", "5"));
  EXPECT_EQ(EventValues(Write(format, deltas), "/choices").back(), "[]");
  format.continuous_usage = true;
  EXPECT_THAT(EventValues(Write(format, deltas), "/usage/total_tokens"),
              ElementsAre("3", "4", "5", "5"));
}

TEST(OpenAiReplyTest, CompletionLogprobsCountCharactersAcrossChunks) {
  const std::vector<std::string> deltas = {
      R"(choices { logprobs { chosen { token_id: 1 token_bytes: "é\xf0\x9f" logprob: -2 }
                              top { token_id: 2 token_bytes: "a" logprob: -0.5 }
                              top { token_id: 3 token_bytes: "a" logprob: -1 } } })",
      absl::StrCat(R"(choices { logprobs { chosen { token_id: 4 token_bytes: "\x98\x80" } }
                                logprobs { chosen { token_id: 5 token_bytes: "!" } } })",
                   kUsage)};
  ReplyFormat format{.endpoint = Endpoint::kCompletions, .stream = true, .logprobs = true};
  const std::string stream = Write(format, deltas);
  EXPECT_THAT(EventValues(stream, "/choices/0/logprobs/text_offset"), ElementsAre("[0]", "[1,2]"));
  EXPECT_EQ(EventValues(stream, "/choices/0/logprobs/top_logprobs").front(),
            R"([{"a":-0.5,"bytes:\\xc3\\xa9\\xf0\\x9f":-2}])");
  format.tokens_as_ids = true;
  EXPECT_THAT(EventValues(Write(format, deltas), "/choices/0/logprobs/tokens"),
              ElementsAre(R"(["token_id:1"])", R"(["token_id:4","token_id:5"])"));
}

TEST(OpenAiReplyTest, WritesThePromptsLogprobsInBothShapesAndOnlyOnce) {
  const auto call = ParseCompletionRequest(
      BodyWith(R"("echo":true,"logprobs":0,"prompt_logprobs":1,"stream":true)"));
  EXPECT_EQ(call->request.sampling().prompt_logprobs(), 1);
  const std::string stream =
      Write(call->format,
            {R"(choices { prompt_logprobs { chosen { token_id: 8 token_bytes: "b" logprob: -3 }
                                      top { token_id: 9 token_bytes: "c" logprob: -1 } }
                    logprobs { chosen { token_bytes: "d" logprob: -2 } } })",
             absl::StrCat(R"(choices { logprobs { chosen { token_bytes: "e" logprob: -4 } } })",
                          kUsage)});
  EXPECT_THAT(EventValues(stream, "/choices/0/logprobs"),
              ElementsAre(R"({"tokens":["é","b","d"],"token_logprobs":[null,-3,-2],)"
                          R"("top_logprobs":[null,{"b":-3},{"d":-2}],"text_offset":[0,1,2]})",
                          R"({"tokens":["e"],"token_logprobs":[-4],"top_logprobs":[{"e":-4}],)"
                          R"("text_offset":[3]})"));
  EXPECT_THAT(EventValues(stream, "/choices/0/prompt_logprobs"),
              ElementsAre(R"([null,{"8":{"logprob":-3,"rank":null,"decoded_token":"b"},)"
                          R"("9":{"logprob":-1,"rank":1,"decoded_token":"c"}}])",
                          "absent"));
}

TEST(OpenAiReplyTest, MapsErrorsToHttp) {
  EXPECT_EQ(ErrorResponse(absl::InvalidArgumentError("")).status, 400);
  EXPECT_EQ(ErrorResponse(absl::UnavailableError("")).status, 503);
  EXPECT_EQ(ErrorResponse(absl::InternalError("")).status, 500);

  const HttpResponse full = ErrorResponse(absl::ResourceExhaustedError(""));
  EXPECT_EQ(full.status, 429);
  EXPECT_THAT(full.headers, ElementsAre(Pair("Retry-After", "1")));

  const HttpResponse unknown = ErrorResponse(absl::NotFoundError("no \"x\"\n\xff"));
  EXPECT_EQ(unknown.status, 404);
  EXPECT_EQ(Parsed(unknown.body), Parsed(R"({"error":{"message":"no \"x\"\n\ufffd",
      "type":"invalid_request_error", "param":null, "code":"model_not_found"}})"));
}

}  // namespace
}  // namespace baton
