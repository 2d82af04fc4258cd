// Tool calls and reasoning, however the text is cut up.
#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "router/text/reasoning_splitter.h"
#include "router/text/tool_call_parser.h"

namespace baton {
namespace {

using Calls = std::vector<ParsedAnswer::Call>;
using Pieces = std::vector<std::string_view>;

// Whole, byte by byte, and cut at every pair of points.
std::vector<Pieces> Cuts(std::string_view text) {
  std::vector<Pieces> cuts(1);
  for (size_t i = 0; i < text.size(); ++i) cuts[0].push_back(text.substr(i, 1));
  for (size_t i = 0; i <= text.size(); ++i) {
    for (size_t j = i; j <= text.size(); ++j) {
      cuts.push_back({text.substr(0, i), text.substr(i, j - i), text.substr(j)});
    }
  }
  return cuts;
}

ToolOptions Options(std::string_view format, bool parallel = true) {
  return {&*std::ranges::find(ToolFormats(), format, &ToolFormat::name), {"f", "g"}, parallel};
}

ParsedAnswer Parse(const ToolOptions& options, const Pieces& pieces) {
  ToolCallParser parser(options);
  ParsedAnswer answer;
  for (const std::string_view piece : pieces) parser.Push(piece, answer);
  parser.Finish(answer);
  return answer;
}

void ExpectParsed(const ToolOptions& options, std::string_view output, std::string_view text,
                  const Calls& calls) {
  for (const Pieces& pieces : Cuts(output)) {
    const ParsedAnswer answer = Parse(options, pieces);
    ASSERT_EQ(answer.text, text) << testing::PrintToString(pieces);
    ASSERT_TRUE(answer.calls == calls) << testing::PrintToString(pieces);
  }
}

TEST(ToolCallParserTest, ReadsHermes) {
  const ToolOptions hermes = Options("Hermes");
  ExpectParsed(hermes,
               "A <b>.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>\n"
               "<tool_call>{\"name\": \"g\"}</tool_call>\n",
               "A <b>.", {{"f", R"({"a": 1})"}, {"g", "{}"}});
  ExpectParsed(hermes, R"(a<<tool_call>{"name":"f"}</tool_call> b )", "a< b ", {{"f", "{}"}});
  ExpectParsed(hermes, R"(<tool_call>{"name":"f"}<tool_call>{"name":"g"} )", "",
               {{"f", "{}"}, {"g", "{}"}});
}

TEST(ToolCallParserTest, ReadsLlama) {
  const ToolOptions llama = Options("Llama 3");
  ExpectParsed(llama, R"( {"name": "f", "parameters": {"a": [1]}}; {"name": "g"})", "",
               {{"f", R"({"a": [1]})"}, {"g", "{}"}});
  ExpectParsed(llama, R"(So <|python_tag|>{"type": "function", "name": "f"})", "So", {{"f", "{}"}});
}

TEST(ToolCallParserTest, ReadsMistral) {
  ExpectParsed(Options("Mistral"),
               R"([1][TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}, {"name": "g"}] ok)",
               "[1] ok", {{"f", "{}"}, {"g", "{}"}});
}

TEST(ToolCallParserTest, KeepsArgumentsAsTheyWereSpelled) {
  const ToolOptions hermes = Options("Hermes");
  for (const std::string arguments :
       {R"({"s": "</tool_call> } \" \\", "é": "😀"})", R"({"name": {"a": [{}, ","]}})",
        R"({"n": 123456789012345678901234567890, "x": 1.10})"}) {
    ExpectParsed(hermes, R"(<tool_call>{"arguments": )" + arguments + R"( ,"name":"f"})", "",
                 {{"f", arguments}});
  }
  ExpectParsed(hermes, R"(<tool_call>{"name":"f","arguments":null})", "", {{"f", "{}"}});
  ExpectParsed(hermes, R"(<tool_call>{"name":"f","arguments":"{\"a\":1}"})", "",
               {{"f", R"({"a":1})"}});
}

TEST(ToolCallParserTest, WhatIsNoCallStaysTextToTheByte) {
  for (const std::string object :
       {"", "{}", "é", "[]", R"({"name": "h"})", R"({"name": 1})", R"({"name": "f",})",
        R"({'name': 'f'})", R"({"name": "f", "age": 3})", R"({"name": "f", "arguments": [1]})",
        R"({"name": "f", "arguments": "x"})", R"({"name": "f"])", "{\"name\": \"f\n\"}",
        R"({"name": "f", "arguments": {}, "parameters": {}})"}) {
    for (const ToolFormat& format : ToolFormats()) {
      const std::string output =
          absl::StrCat(" ", format.opener, format.list_opener, object, format.closer, "\n");
      ExpectParsed(Options(format.name), output, output, {});
    }
  }
  for (const std::string_view output : {R"({"name": "Ada"})", R"(Say {"name": "f"})"}) {
    ExpectParsed(Options("Llama 3"), output, output, {});
  }
}

TEST(ToolCallParserTest, ACallThatIsCutShortStaysText) {
  for (const ToolFormat& format : ToolFormats()) {
    const std::string output = absl::StrCat("a\n", format.opener, format.list_opener,
                                            R"({"name": "f", "arguments": {"b": "}"}})");
    for (size_t size = 0; size < output.size(); ++size) {
      const ParsedAnswer answer = Parse(Options(format.name), {output.substr(0, size)});
      EXPECT_EQ(answer.text, output.substr(0, size));
      EXPECT_TRUE(answer.calls.empty());
    }
  }
}

TEST(ToolCallParserTest, ABrokenCallDoesNotSpoilItsNeighbours) {
  const std::string broken = R"(<tool_call>{"name": "g"</tool_call>)";
  ExpectParsed(Options("Hermes"), broken + R"(<tool_call>{"name": "f"})", broken, {{"f", "{}"}});
  ExpectParsed(Options("Mistral"), R"([TOOL_CALLS][{"name": "f"}, {"name": g}])",
               R"(, {"name": g}])", {{"f", "{}"}});
}

TEST(ToolCallParserTest, EndsWithTheFirstCallIfToldTo) {
  ExpectParsed(Options("Mistral", /*parallel=*/false),
               R"(a[TOOL_CALLS][{"name": "f"}, {"name": "g"}] b)", "a", {{"f", "{}"}});
}

TEST(ToolCallParserTest, TextIsNotHeldLongerThanItMustBe) {
  const ToolOptions options = Options("Hermes");
  ToolCallParser parser(options);
  ParsedAnswer answer;
  parser.Push("a {b} <tool", answer);
  EXPECT_EQ(answer.text, "a {b}");
  parser.Push("s", answer);
  EXPECT_EQ(answer.text, "a {b} <tools");
}

TEST(ReasoningSplitterTest, SplitsAtTheTags) {
  struct Case {
    Reasoning mode;
    std::string_view output;
    std::string_view reasoning;
    std::string_view answer;
  };
  using enum Reasoning;
  const Case cases[] = {
      {kPossible, "\n<think>\na\n\n</b<\n</think>\n\n c\n", "a\n\n</b<", " c\n"},
      {kPossible, "<think>\n\n</think>\n\na</think>", "", "a</think>"},
      {kPossible, "<think>a<</think><think>b", "a<", "<think>b"},
      {kPossible, "<think>a\n</thi", "a\n</thi", ""},
      {kPossible, "\n<thing>", "", "\n<thing>"},
      {kPossible, " <thi", "", " <thi"},
      {kPossible, "a<think>b</think>", "", "a<think>b</think>"},
      {kOpened, "\né\n</think>\nb", "é", "b"},
      {kOpened, "</think>b", "", "b"},
      {kOpened, "<think>a</think>b", "a", "b"},
      {kOpened, "<th", "<th", ""},
      {kNone, "<think>a</think>b", "", "<think>a</think>b"},
  };
  for (const Case& test : cases) {
    for (const Pieces& pieces : Cuts(test.output)) {
      ReasoningSplitter splitter(test.mode);
      SplitReply reply;
      for (const std::string_view piece : pieces) splitter.Push(piece, reply);
      splitter.Finish(reply);
      ASSERT_EQ(reply.reasoning, test.reasoning) << testing::PrintToString(pieces);
      ASSERT_EQ(reply.answer, test.answer) << testing::PrintToString(pieces);
    }
  }
}

}  // namespace
}  // namespace baton
