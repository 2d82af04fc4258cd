#include <openssl/crypto.h>
#include <sys/resource.h>

#include <iostream>
#include <variant>

#include "absl/log/log.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/flags.h"
#include "services/log/log_output.h"
#include "services/log/request_log.h"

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
  if (CurrentLogFormat() == LogFormat::kJson) {
    LOG(ERROR) << status.message();
  } else {
    // One write, so that the errors of several workers do not mix.
    std::cerr << absl::StrCat("baton: ", status.message(), "\n");
  }
  return exit_code;
}

int Main(int argc, const char* const* argv) {
  // gRPC's threads outlive main, so OpenSSL must not free its state under them at exit.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  const absl::StatusOr<Invocation> invocation = ParseInvocation(argc, argv);
  if (!invocation.ok()) return Fail(invocation.status(), kUsageExitCode);

  StartLogging(invocation->log);
  SetRequestLogging(!invocation->disable_log_requests);
  RaiseDescriptorLimit();

  const absl::Status status =
      std::visit([](const auto& command) { return Run(command); }, invocation->command);
  const int exit_code = status.ok() ? 0 : Fail(status, kFailureExitCode);
  FlushLog();
  return exit_code;
}

}  // namespace
}  // namespace baton

int main(int argc, char** argv) { return baton::Main(argc, argv); }
