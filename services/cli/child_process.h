// A copy of this program as a child process, which cannot outlive its parent. For one thread at a
// time, and Start for the main thread only: Linux kills the child when that thread ends.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace baton {

inline constexpr int kFirstPassedDescriptor = 3;

struct ChildOptions {
  // Without the program.
  std::vector<std::string> arguments;
  // The child gets the environment without these names, and with these entries, as NAME=value.
  std::vector<std::string> hidden_variables;
  std::vector<std::string> variables;
  // It has them in order from kFirstPassedDescriptor on.
  std::vector<int> descriptors;
  // It prints to this process's standard output, so Poll gives no lines and need not be called.
  bool shares_output = false;
};

class ChildProcess {
 public:
  // The child shares standard error. It has a session of its own, so that Ctrl-C reaches the parent
  // alone, which then stops things in order.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(ChildOptions options);

  // Kills the child if it still runs.
  ~ChildProcess();

  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  pid_t pid() const { return pid_; }
  // Readable when Poll has news.
  int descriptor() const { return output_; }
  // The whole lines that the child has printed since the last call. Also notices its end.
  std::vector<std::string> Poll();
  // Polls until the child has ended, or until `deadline`, and drops what it prints.
  void AwaitEnd(absl::Time deadline);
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
  const int output_;  // A pipe from the child, which closes when it ends.
  std::string partial_line_;
  std::optional<std::string> ending_;
  bool succeeded_ = false;
};

}  // namespace baton
