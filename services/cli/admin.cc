// `baton status` and `baton drain`: the clients of a router's Admin service.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "baton/v1/admin.grpc.pb.h"
#include "grpcpp/grpcpp.h"
#include "proto/role_name.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/grpc/channel.h"
#include "services/http/status_route.h"

namespace baton {
namespace {

constexpr absl::Duration kStatusTimeout = absl::Seconds(10);

using Row = std::vector<std::string>;

absl::StatusOr<v1::ClusterStatus> GetStatus(const Dialer& dialer, v1::Admin::Stub& stub,
                                            const std::string& target) {
  grpc::ClientContext context;
  dialer.Authorize(context);
  context.set_deadline(absl::ToChronoTime(absl::Now() + kStatusTimeout));
  v1::ClusterStatus cluster;
  const grpc::Status status = stub.GetStatus(&context, {}, &cluster);
  if (!status.ok()) return dialer.ExplainFailure(target, status);
  return cluster;
}

Row RowOf(const v1::WorkerStatus& worker) {
  const v1::Load& load = worker.load();
  const auto tokens = [&](int64_t blocks) { return absl::StrCat(blocks * worker.block_size()); };
  const double usage = 100.0 * load.num_used_blocks() / std::max(worker.num_blocks(), 1);
  return {worker.address(),
          worker.model(),
          RoleName(worker.role()),
          StateName(worker),
          absl::StrCat(load.num_running(), "/", worker.max_num_seqs()),
          absl::StrCat(load.num_waiting()),
          absl::StrFormat("%.0f%% of %s", usage, tokens(worker.num_blocks())),
          tokens(worker.num_cached_blocks()),
          tokens(worker.num_host_blocks()),
          worker.transport().empty() ? "-" : worker.transport(),
          worker.device(),
          worker.worker_id()};
}

size_t CountCharacters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

std::string AlignColumns(std::vector<Row> rows) {
  std::vector<size_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      // A name must not break its line or reach the terminal as a control code.
      row[column] = absl::Utf8SafeCEscape(row[column]);
      widths[column] = std::max(widths[column], CountCharacters(row[column]));
    }
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      text.append(row[column]).append(widths[column] - CountCharacters(row[column]) + 2, ' ');
    }
    absl::StripTrailingAsciiWhitespace(&text);
    text += "\n";
  }
  return text;
}

std::string FormatTable(const v1::ClusterStatus& cluster) {
  std::vector<Row> rows = {{"WORKER", "MODEL", "ROLE", "STATE", "RUNNING", "WAITING", "KV USED",
                            "CACHED", "HOST TIER", "TRANSPORT", "DEVICE", "ID"}};
  for (const v1::WorkerStatus& worker : cluster.workers()) rows.push_back(RowOf(worker));
  return absl::StrCat(AlignColumns(std::move(rows)), "\nWorkers: ", cluster.workers_size(),
                      ". Requests queued in the router: ", cluster.num_queued_requests(),
                      ". KV sizes are in tokens.\n");
}

}  // namespace

absl::Status Run(const StatusCommand& command) {
  ABSL_ASSIGN_OR_RETURN(const Dialer dialer, Dialer::Create(command.security));
  const auto stub = v1::Admin::NewStub(dialer.Open(command.target));
  ABSL_ASSIGN_OR_RETURN(const v1::ClusterStatus cluster, GetStatus(dialer, *stub, command.target));
  return Print(command.json ? StatusJson(cluster) : FormatTable(cluster));
}

absl::Status Run(const DrainCommand& command) {
  ABSL_RETURN_IF_ERROR(RequireUtf8(command.worker, "WORKER"));
  ABSL_ASSIGN_OR_RETURN(const Dialer dialer, Dialer::Create(command.security));
  const auto stub = v1::Admin::NewStub(dialer.Open(command.target));
  // The drain itself can have no deadline here, since the worker sets that.
  ABSL_RETURN_IF_ERROR(GetStatus(dialer, *stub, command.target).status());

  grpc::ClientContext context;
  dialer.Authorize(context);
  v1::DrainRequest request;
  request.set_worker(command.worker);
  v1::DrainResponse response;
  ABSL_RETURN_IF_ERROR(FromGrpcStatus(stub->Drain(&context, request, &response)));
  return Print(absl::StrCat("Worker ", response.worker_id(), " has drained\n"));
}

}  // namespace baton
