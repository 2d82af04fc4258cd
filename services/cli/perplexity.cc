#include "services/cli/perplexity.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "proto/json.h"
#include "router/text/tokenizer.h"
#include "services/cli/console.h"
#include "services/cli/model_setup.h"
#include "worker/checkpoint/model_card.h"
#include "worker/model/model_spec.h"
#include "worker/perplexity/perplexity.h"

namespace baton {
namespace {

constexpr int kDefaultContext = 512;
constexpr int kSecondsBetweenLogs = 5;

// As llama.cpp reads it: the last line has no end.
absl::StatusOr<std::string> ReadText(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string contents, ReadFlagFile("--text", path));
  const std::string text = absl::StrReplaceAll(contents, {{"\r\n", "\n"}});
  return std::string(absl::StripSuffix(text, "\n"));
}

struct TokenizedText {
  std::vector<int32_t> tokens;
  std::optional<int32_t> bos_token;
};

// What spells a special token is text like any other, such as WikiText's <unk>.
absl::StatusOr<TokenizedText> Tokenize(const Tokenizer& tokenizer, std::string_view text) {
  const std::pair<size_t, size_t> all[] = {{0, text.size()}};
  TokenizedText result;
  ABSL_ASSIGN_OR_RETURN(result.tokens, tokenizer.Encode(text, {.plain_ranges = all}));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> added, tokenizer.Encode(""));
  if (!added.empty() && added.front() == result.tokens.front()) result.bos_token = added.front();
  return result;
}

absl::StatusOr<int> ChooseContext(const PerplexityCommand& command, int max_context,
                                  int64_t num_tokens) {
  if (command.ctx_size > max_context) {
    return absl::InvalidArgumentError(absl::StrCat("--ctx-size ", *command.ctx_size,
                                                   " is more than the model's context of ",
                                                   max_context, " tokens"));
  }
  const int64_t fitting = std::min<int64_t>({kDefaultContext, max_context, num_tokens});
  const int context = std::max<int>(command.ctx_size.value_or(fitting), kMinPerplexityContext);
  if (num_tokens < context) {
    return absl::InvalidArgumentError(absl::StrCat("--text: ", command.text, " has ", num_tokens,
                                                   " tokens, and one chunk takes ", context));
  }
  LOG_IF(WARNING, !command.ctx_size && context < kDefaultContext)
      << "Chunks have only " << context << " tokens, so the result does not compare with one at "
      << kDefaultContext;
  return context;
}

}  // namespace

absl::Status Run(const PerplexityCommand& command) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadText(command.text));
  ABSL_ASSIGN_OR_RETURN(const EngineOptions engine, ResolveEngineOptions(command.model));
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(engine.model_folder));
  ABSL_ASSIGN_OR_RETURN(const v1::TextAssets assets, ReadTextAssets(engine.model_folder));
  LOG_IF(WARNING, assets.tokenizer_json().empty())
      << "The model has no tokenizer, so each byte of the text is a token";
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Create(assets));
  ABSL_ASSIGN_OR_RETURN(TokenizedText input, Tokenize(*tokenizer, text));
  ABSL_ASSIGN_OR_RETURN(const int context,
                        ChooseContext(command, spec.max_context, std::ssize(input.tokens)));
  const int64_t available = std::ssize(input.tokens) / context;
  const int64_t num_chunks = std::min<int64_t>(command.chunks.value_or(available), available);
  input.tokens.resize(num_chunks * context);

  const auto log_progress = [num_chunks](const Perplexity& so_far) {
    LOG_EVERY_N_SEC(INFO, kSecondsBetweenLogs) << absl::StrFormat(
        "Chunk %d of %d: perplexity %.4f so far", so_far.num_chunks, num_chunks, so_far.value);
  };
  const PerplexityOptions options = {
      .context = context, .bos_token = input.bos_token, .on_chunk = log_progress};
  ABSL_ASSIGN_OR_RETURN(const Perplexity result, MeasurePerplexity(engine, input.tokens, options));
  if (command.json) {
    return Print(DumpJson({{"perplexity", result.value},
                           {"standard_error", result.standard_error},
                           {"tokens", result.num_scored_tokens},
                           {"chunks", result.num_chunks},
                           {"ctx_size", context}}) +
                 "\n");
  }
  return Print(absl::StrFormat("Perplexity %.4f +/- %.4f over %d tokens (%d x %d of text)\n",
                               result.value, result.standard_error, result.num_scored_tokens,
                               result.num_chunks, context));
}

}  // namespace baton
