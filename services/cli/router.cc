// `baton router`: the API, in front of workers that something else runs.
#include <algorithm>
#include <iterator>
#include <memory>
#include <string>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/main_loop.h"
#include "services/cli/router_node.h"

namespace baton {

absl::Status Run(const RouterCommand& command) {
  for (const std::string& address : command.workers) {
    // The router would take it for two workers, and give it twice its share.
    if (std::ranges::count(command.workers, address) > 1) {
      return absl::InvalidArgumentError(absl::StrCat("--worker ", address, " is given twice"));
    }
  }

  MainLoop loop;
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<RouterNode> node,
                        RouterNode::Start(command.listen, command.router, loop, nullptr));
  for (int index = 0; index < std::ssize(command.workers); ++index) {
    node->Link(index, command.workers[index]);
  }
  loop.DeferStopSignals();
  ABSL_RETURN_IF_ERROR(Print(FormatAnnouncement("Baton router", node->addresses())));
  while (!loop.stop_requested()) loop.Sleep();
  LOG(INFO) << "Stopping";
  return absl::OkStatus();
}

}  // namespace baton
