// Keeps the worker processes of `baton serve` running. For the main thread only.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "services/cli/child_process.h"
#include "services/cli/endpoints.h"
#include "services/cli/main_loop.h"

namespace baton {

struct SupervisorOptions {
  // One command line per worker, without the program.
  std::vector<std::vector<std::string>> command_lines;
  std::vector<std::string> hidden_variables;
  std::vector<std::string> variables;  // As NAME=value.
  // Starts a worker only once the one before it is up, so that workers on one GPU do not mistake
  // each other's allocations for their own.
  bool start_in_turn = false;

  // A worker has announced its ports. These differ after each restart.
  std::function<void(int index, const Addresses& addresses)> on_up;
  // A worker that was up has ended.
  std::function<void(int index)> on_down;
};

class Supervisor {
 public:
  explicit Supervisor(SupervisorOptions options);
  // Asks the workers to stop, and kills those that have not within a few seconds.
  ~Supervisor();

  // Starts the workers that are due, sleeps on `loop` until something happens or `deadline`, and
  // deals with it. Fails if a worker ends before it was ever up, since trying again would not help.
  // One that ends later is restarted, after a pause that grows while it keeps failing.
  absl::Status Step(const MainLoop& loop, absl::Time deadline);

  // Kills the worker that is up at this gRPC address, if there is one. It is then restarted.
  void Kill(const std::string& grpc_address);

 private:
  struct Worker {
    std::unique_ptr<ChildProcess> process;  // Null until `start_time`.
    absl::Time start_time = absl::InfinitePast();
    absl::Time up_since = absl::InfiniteFuture();  // In the future unless it is up.
    std::string grpc_address;                      // Empty unless it is up.
    bool was_ever_up = false;
    absl::Duration restart_delay;
  };

  void ReapOrphans() const;
  absl::Status Start(int index);
  absl::Status Poll(int index);
  absl::Status OnEnd(int index, const std::string& ending);

  const SupervisorOptions options_;
  std::vector<Worker> workers_;
};

}  // namespace baton
