#include <sys/resource.h>

#include <iostream>
#include <variant>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/flags.h"

namespace baton {
namespace {

constexpr int kFailureExitCode = 1;
constexpr int kUsageExitCode = 2;

absl::Status Run(const PrintCommand& command) { return Print(command.text); }

// Every connection takes a descriptor, and the usual soft limit is 1,024.
void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

int Fail(const absl::Status& status, int exit_code) {
  // One write, so that the errors of several workers do not mix.
  std::cerr << absl::StrCat("baton: ", status.message(), "\n");
  return exit_code;
}

int Main(int argc, const char* const* argv) {
  const absl::StatusOr<Invocation> invocation = ParseInvocation(argc, argv);
  if (!invocation.ok()) return Fail(invocation.status(), kUsageExitCode);

  absl::InitializeLog();
  absl::SetMinLogLevel(invocation->log_level);
  absl::SetStderrThreshold(invocation->log_level);
  RaiseDescriptorLimit();

  const absl::Status status =
      std::visit([](const auto& command) { return Run(command); }, invocation->command);
  return status.ok() ? 0 : Fail(status, kFailureExitCode);
}

}  // namespace
}  // namespace baton

int main(int argc, char** argv) { return baton::Main(argc, argv); }
