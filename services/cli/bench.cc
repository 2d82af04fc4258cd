// `baton bench`: puts a running server under load, and prints what it measured.
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "services/bench/load_generator.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"

namespace baton {

absl::Status Run(const BenchCommand& command) {
  ABSL_ASSIGN_OR_RETURN(const LoadReport report, RunLoad(command.load));
  ABSL_RETURN_IF_ERROR(Print(command.json ? FormatReportJson(report) : FormatReportText(report)));
  if (report.failed == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(report.failed, " of ", report.failed + report.completed,
                                         " requests failed, the first with: ", report.first_error));
}

}  // namespace baton
