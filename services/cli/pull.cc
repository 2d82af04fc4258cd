// `baton pull`: downloads a model into the cache.
#include <filesystem>

#include "absl/status/status_macros.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/model_setup.h"

namespace baton {

absl::Status Run(const PullCommand& command) {
  ABSL_ASSIGN_OR_RETURN(const std::filesystem::path model,
                        FetchModel(command.source, Fetch::kNewest));
  return Print(model.string() + "\n");
}

}  // namespace baton
