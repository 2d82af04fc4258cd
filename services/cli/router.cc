// `baton router`: the API, in front of workers that something else runs.
#include <algorithm>
#include <memory>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/main_loop.h"
#include "services/cli/router_node.h"

namespace baton {

absl::Status Run(const RouterCommand& command) {
  for (const WorkerTarget& target : command.workers) {
    // Most likely another worker was meant.
    if (std::ranges::count(command.workers, target) > 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("--worker ", JoinHostPort(target.host, target.port), " is given twice"));
    }
  }

  MainLoop loop;
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<RouterNode> node,
                        RouterNode::Start(command.listen, command.router, loop, nullptr));
  node->Follow(command.workers);
  loop.DeferStopSignals();
  ABSL_RETURN_IF_ERROR(Print(FormatAnnouncement("Baton router", node->addresses())));
  return node->Run(absl::Seconds(command.drain_timeout), [&](absl::Time deadline) {
    loop.Sleep({}, deadline);
    // Their processes are not this one's to kill.
    node->TakeSilentWorkers();
    return absl::OkStatus();
  });
}

}  // namespace baton
