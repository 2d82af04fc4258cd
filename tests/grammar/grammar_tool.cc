// Tells which texts a structured output allows, through the router's grammar and the worker's
// masks.
//
// Each line of input is {"output": a StructuredOutput as JSON, "texts": [...]}. The answer is a
// line with {"allowed": [...]} or {"error": "..."}.
#include <chrono>
#include <cstdint>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "google/protobuf/json/json.h"
#include "kernels/ops.h"
#include "proto/json.h"
#include "router/output_grammar.h"
#include "worker/sampling/grammar.h"

namespace baton {
namespace {

// After the 256 bytes.
constexpr int32_t kEndToken = 256;

absl::StatusOr<bool> Allows(GrammarMatcher& matcher, const std::string& text) {
  std::vector<int32_t> tokens;
  for (const char byte : text) tokens.push_back(static_cast<uint8_t>(byte));
  tokens.push_back(kEndToken);
  std::vector<uint32_t> mask(TokenSetWords(kEndToken + 1));
  for (const int32_t token : tokens) {
    ABSL_RETURN_IF_ERROR(matcher.FillMasks({}, mask));
    if ((mask[token / 32] >> (token % 32) & 1) == 0) return false;
    ABSL_RETURN_IF_ERROR(matcher.Accept(token));
  }
  return true;
}

absl::StatusOr<Json> Answer(const std::string& line, const ServedModel& model,
                            GrammarCompiler& compiler) {
  ABSL_ASSIGN_OR_RETURN(const Json question, ParseJson(line, "the line"));
  v1::SamplingParams sampling;
  ABSL_RETURN_IF_ERROR(google::protobuf::json::JsonStringToMessage(
      DumpJson(question["output"]), sampling.mutable_structured_output()));
  ABSL_ASSIGN_OR_RETURN(const std::string grammar, WriteOutputGrammar(sampling, {}, model));
  ABSL_RETURN_IF_ERROR(compiler.Match(grammar, {}).status());
  Json allowed = Json::array();
  for (const Json& text : question["texts"]) {
    ABSL_ASSIGN_OR_RETURN(const auto matcher, compiler.Match(grammar, {}));
    ABSL_ASSIGN_OR_RETURN(const bool is_allowed, Allows(*matcher, text.get<std::string>()));
    allowed.push_back(is_allowed);
  }
  return Json{{"allowed", allowed}};
}

void Run() {
  v1::ModelCard card;
  card.set_name("bytes");
  card.set_max_model_len(2);
  card.set_vocab_size(kEndToken + 1);
  card.add_eos_token_ids(kEndToken);
  const std::shared_ptr<const ServedModel> model = ServedModel::Load(card).value();
  GrammarCompiler compiler(MakeVocabulary(*model), card.vocab_size(), std::chrono::seconds(3));
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<Json> answer = Answer(line, *model, compiler);
    std::cout << DumpJson(answer.ok() ? *answer : Json{{"error", answer.status().message()}})
              << '\n'
              << std::flush;
  }
}

}  // namespace
}  // namespace baton

int main() { baton::Run(); }  // NOLINT(bugprone-exception-escape)
