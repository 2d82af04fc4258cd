#include "services/cli/perplexity.h"

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/json.h"
#include "services/cli/console.h"
#include "services/cli/model_setup.h"
#include "services/cli/text_input.h"
#include "worker/model/model_spec.h"
#include "worker/perplexity/perplexity.h"

namespace baton {
namespace {

constexpr int kSecondsBetweenLogs = 5;

// It runs on the same device, and as its files say.
absl::StatusOr<EngineOptions> ResolveReference(const PerplexityCommand& command, int vocab_size,
                                               std::string_view text, const TokenizedText& input) {
  ModelOptions model = {.source = {.model = command.reference}, .engine = command.model.engine};
  model.engine.quantization.clear();
  model.engine.fp8_kv_cache = false;
  ABSL_ASSIGN_OR_RETURN(EngineOptions engine, ResolveEngineOptions(model));
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(engine.model_folder));
  if (spec.vocab_size != vocab_size) {
    return absl::InvalidArgumentError(absl::StrCat("its vocabulary has ", spec.vocab_size,
                                                   " tokens, and the model's ", vocab_size));
  }
  ABSL_ASSIGN_OR_RETURN(const TokenizedText own,
                        TokenizeText(engine.model_folder, vocab_size, text));
  if (own != input) return absl::InvalidArgumentError("it cuts the text into other tokens");
  return engine;
}

std::string AsJson(const Perplexity& result, int context) {
  Json object = {{"perplexity", result.value},
                 {"standard_error", result.standard_error},
                 {"tokens", result.num_scored_tokens},
                 {"chunks", result.num_chunks},
                 {"ctx_size", context}};
  if (const auto& comparison = result.comparison) {
    object["reference_perplexity"] = comparison->reference_perplexity;
    object["kl_divergence"] = comparison->kl_divergence;
    object["kl_standard_error"] = comparison->kl_standard_error;
    object["top1_agreement"] = comparison->top1_agreement;
  }
  return DumpJson(object) + "\n";
}

std::string AsText(const Perplexity& result, int context) {
  std::string text =
      absl::StrFormat("Perplexity %.4f +/- %.4f over %d tokens (%d x %d of text)\n", result.value,
                      result.standard_error, result.num_scored_tokens, result.num_chunks, context);
  if (const auto& comparison = result.comparison) {
    absl::StrAppendFormat(&text,
                          "Reference perplexity %.4f\nKL divergence %.5f +/- %.5f\n"
                          "Top-1 agreement %.2f%%\n",
                          comparison->reference_perplexity, comparison->kl_divergence,
                          comparison->kl_standard_error, 100 * comparison->top1_agreement);
  }
  return text;
}

}  // namespace

absl::Status Run(const PerplexityCommand& command) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadText(command.text));
  ABSL_ASSIGN_OR_RETURN(const EngineOptions engine, ResolveEngineOptions(command.model));
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(engine.model_folder));
  ABSL_ASSIGN_OR_RETURN(TokenizedText input,
                        TokenizeText(engine.model_folder, spec.vocab_size, text));
  PerplexityOptions options = {.bos_token = input.bos_token};
  if (!command.reference.empty()) {
    ABSL_ASSIGN_OR_RETURN(options.reference,
                          ResolveReference(command, spec.vocab_size, text, input),
                          _.SetPrepend() << "--reference: ");
  }
  ABSL_ASSIGN_OR_RETURN(const int context,
                        ChooseChunkSize(command.ctx_size, kMinPerplexityContext, spec.max_context,
                                        command.text, std::ssize(input.tokens)));
  LOG_IF(WARNING, !command.ctx_size && context < kDefaultChunkTokens)
      << "Chunks have only " << context << " tokens, so the result does not compare with one at "
      << kDefaultChunkTokens;
  const int64_t available = std::ssize(input.tokens) / context;
  const int64_t num_chunks = std::min<int64_t>(command.chunks.value_or(available), available);
  input.tokens.resize(num_chunks * context);

  options.context = context;
  options.on_chunk = [num_chunks](const Perplexity& so_far) {
    LOG_EVERY_N_SEC(INFO, kSecondsBetweenLogs) << absl::StrFormat(
        "Chunk %d of %d: perplexity %.4f so far", so_far.num_chunks, num_chunks, so_far.value);
  };
  ABSL_ASSIGN_OR_RETURN(const Perplexity result, MeasurePerplexity(engine, input.tokens, options));
  return Print(command.json ? AsJson(result, context) : AsText(result, context));
}

}  // namespace baton
