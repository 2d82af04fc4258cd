// A copy of this program as a child process, which cannot outlive its parent. For the main thread
// only: Linux kills the child when the thread that started it ends.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace baton {

class ChildProcess {
 public:
  // The child shares standard error, and gets the environment without `hidden_variables`. It has a
  // session of its own, so that Ctrl-C reaches the parent alone, which then stops things in order.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(
      std::span<const std::string> arguments, std::span<const std::string> hidden_variables);

  // Kills the child if it still runs.
  ~ChildProcess();

  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  // Readable when Poll has news.
  int descriptor() const { return output_; }
  // The whole lines that the child has printed since the last call. Also notices its end.
  std::vector<std::string> Poll();
  // How the child ended, such as "exited with status 1", once Poll has seen it.
  const std::optional<std::string>& ending() const { return ending_; }
  // Whether that was with status 0.
  bool succeeded() const { return succeeded_; }

  // Does nothing once the child has ended.
  void Signal(int signal) const;

 private:
  ChildProcess(pid_t pid, int output) : pid_(pid), output_(output) {}

  void Reap();

  const pid_t pid_;
  const int output_;  // The child's standard output, which closes when it ends.
  std::string partial_line_;
  std::optional<std::string> ending_;
  bool succeeded_ = false;
};

}  // namespace baton
