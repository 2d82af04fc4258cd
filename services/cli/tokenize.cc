// `baton tokenize`: the token ids of standard input, from a model's tokenizer alone.
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/json.h"
#include "router/text/tokenizer.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/model_setup.h"
#include "worker/checkpoint/gguf/file.h"
#include "worker/checkpoint/model_card.h"

namespace baton {

absl::Status Run(const TokenizeCommand& command) {
  ABSL_ASSIGN_OR_RETURN(const std::filesystem::path model,
                        FetchModel(command.source, Fetch::kTextFiles));
  ABSL_ASSIGN_OR_RETURN(const v1::TextAssets assets, ReadTextAssets(model));
  // The byte vocabulary that stands in for a missing tokenizer would pass for this model's ids.
  if (assets.tokenizer_json().empty()) {
    return absl::NotFoundError(absl::StrCat(
        model.string(), IsGgufPath(model) ? " has no vocabulary" : " has no tokenizer.json"));
  }
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Create(assets));
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadStandardInput());
  ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> ids,
                        tokenizer->Encode(text, {.add_special_tokens = !command.no_special}));
  if (command.json) return Print(DumpJson({{"tokens", ids}, {"count", ids.size()}}) + "\n");
  return Print(absl::StrJoin(ids, " ") + "\n");
}

}  // namespace baton
