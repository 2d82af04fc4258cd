#include "services/cli/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace baton {
namespace {

constexpr absl::Duration kMinRestartDelay = absl::Milliseconds(250);
// Well within the time for which requests wait for a worker.
constexpr absl::Duration kMaxRestartDelay = absl::Seconds(8);
// A worker that stayed up this long is no longer failing repeatedly.
constexpr absl::Duration kHealthyUptime = absl::Seconds(10);
constexpr absl::Duration kStopTimeout = absl::Seconds(5);

}  // namespace

Supervisor::Supervisor(SupervisorOptions options)
    : options_(std::move(options)), workers_(options_.command_lines.size()) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

Supervisor::~Supervisor() {
  std::erase_if(workers_, [](const Worker& worker) { return worker.process == nullptr; });
  for (const Worker& worker : workers_) worker.process->Signal(SIGTERM);
  const absl::Time deadline = absl::Now() + kStopTimeout;
  for (const Worker& worker : workers_) worker.process->AwaitEnd(deadline);
}

absl::Status Supervisor::Step(const MainLoop& loop, absl::Time deadline) {
  ReapOrphans();
  std::vector<int> descriptors;
  for (int index = 0; index < std::ssize(workers_); ++index) {
    const Worker& worker = workers_[index];
    if (worker.process == nullptr && worker.start_time <= absl::Now()) {
      ABSL_RETURN_IF_ERROR(Start(index));
    }
    if (worker.process != nullptr) {
      descriptors.push_back(worker.process->descriptor());
    } else {
      deadline = std::min(deadline, worker.start_time);
    }
    if (options_.start_in_turn && !worker.was_ever_up) break;
  }

  const StopRequest earlier_request = loop.stop_request();
  loop.Sleep(descriptors, deadline);
  // A service manager signals parent and children at once, and that is no failure.
  if (loop.stop_request() != earlier_request) return absl::OkStatus();
  for (int index = 0; index < std::ssize(workers_); ++index) ABSL_RETURN_IF_ERROR(Poll(index));
  return absl::OkStatus();
}

void Supervisor::Kill(const std::string& grpc_address) {
  const auto worker = std::ranges::find(workers_, grpc_address, &Worker::grpc_address);
  if (worker == workers_.end()) return;
  LOG(WARNING) << "Killing worker " << worker - workers_.begin() << ", which has stopped answering";
  worker->process->Signal(SIGKILL);
}

// The ranks of a worker that was killed become this process's children. In a container there may
// be no init to take them instead.
void Supervisor::ReapOrphans() const {
  siginfo_t ended = {};
  const auto is_worker = [&ended](const Worker& worker) {
    return worker.process != nullptr && worker.process->pid() == ended.si_pid;
  };
  while (waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid != 0 &&
         std::ranges::none_of(workers_, is_worker)) {
    waitpid(ended.si_pid, nullptr, 0);
  }
}

absl::Status Supervisor::Start(int index) {
  auto process = ChildProcess::Start({.arguments = options_.command_lines[index],
                                      .hidden_variables = options_.hidden_variables,
                                      .variables = options_.variables});
  if (!process.ok()) {
    return OnEnd(index, absl::StrCat("did not start (", process.status().message(), ")"));
  }
  workers_[index].process = *std::move(process);
  return absl::OkStatus();
}

absl::Status Supervisor::Poll(int index) {
  Worker& worker = workers_[index];
  if (worker.process == nullptr) return absl::OkStatus();
  for (const std::string& line : worker.process->Poll()) {
    if (const std::optional<Addresses> addresses = ParseAnnouncement(line)) {
      worker.up_since = absl::Now();
      worker.grpc_address = addresses->grpc;
      worker.was_ever_up = true;
      options_.on_up(index, *addresses);
    }
  }
  const std::optional<std::string> ending = worker.process->ending();
  return ending ? OnEnd(index, *ending) : absl::OkStatus();
}

absl::Status Supervisor::OnEnd(int index, const std::string& ending) {
  Worker& worker = workers_[index];
  if (!worker.was_ever_up) {
    const bool killed = ending.ends_with("SIGKILL");
    return absl::UnavailableError(absl::StrCat("worker ", index, " ", ending, " while starting",
                                               killed ? "; the host may be out of memory" : ""));
  }
  const absl::Time now = absl::Now();
  const absl::Time up_since = std::exchange(worker.up_since, absl::InfiniteFuture());
  if (up_since != absl::InfiniteFuture()) options_.on_down(index);

  worker.grpc_address.clear();
  const std::unique_ptr<ChildProcess> process = std::move(worker.process);
  if (up_since != absl::InfiniteFuture() && process->succeeded()) {
    LOG(INFO) << "Worker " << index << " has drained; restarting it";
    worker.start_time = now;
    return absl::OkStatus();
  }
  worker.restart_delay =
      now - up_since >= kHealthyUptime
          ? kMinRestartDelay
          : std::clamp(2 * worker.restart_delay, kMinRestartDelay, kMaxRestartDelay);
  worker.start_time = now + worker.restart_delay;
  LOG(WARNING) << "Worker " << index << " " << ending << "; restarting it in "
               << worker.restart_delay;
  return absl::OkStatus();
}

}  // namespace baton
