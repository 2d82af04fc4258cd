#include "services/cli/child_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "services/cli/main_loop.h"

namespace baton {
namespace {

// As a shell reports a program that it could not run.
constexpr int kExecFailedExitCode = 127;

// Read once, because the link gains " (deleted)" when an upgrade replaces the file.
const std::string& ProgramPath() {
  static const std::string path = [] {
    std::error_code error;
    const std::filesystem::path target = std::filesystem::read_symlink("/proc/self/exe", error);
    return error ? std::string(program_invocation_name) : target.string();
  }();
  return path;
}

std::string_view NameOf(std::string_view entry) { return entry.substr(0, entry.find('=')); }

std::vector<char*> EnvironmentOf(ChildOptions& options) {
  std::vector<char*> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const auto is_entry = [entry](std::string_view text) { return NameOf(text) == NameOf(*entry); };
    if (std::ranges::none_of(options.hidden_variables, is_entry) &&
        std::ranges::none_of(options.variables, is_entry)) {
      entries.push_back(*entry);
    }
  }
  for (std::string& entry : options.variables) entries.push_back(entry.data());
  entries.push_back(nullptr);
  return entries;
}

// Runs between fork and exec, in the copy of a threaded process: no allocation, no locks.
[[noreturn]] void BecomeChild(pid_t parent, int output, std::span<int> passed, char* const* argv,
                              char* const* envp) {
  std::signal(SIGTERM, SIG_DFL);
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Out of the way first, since one may have the number that another is to get.
  const int end = kFirstPassedDescriptor + static_cast<int>(passed.size());
  for (int& descriptor : passed) descriptor = fcntl(descriptor, F_DUPFD, end);
  // The parent may have died just before the prctl.
  if (getppid() == parent && dup2(output, STDOUT_FILENO) >= 0) {
    int next = kFirstPassedDescriptor;
    for (const int descriptor : passed) dup2(descriptor, next++);
    // Otherwise the child would hold the parent's sockets open.
    closefrom(end);
    execve(argv[0], argv, envp);
  }
  _exit(kExecFailedExitCode);
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(ChildOptions options) {
  std::vector<char*> argv = {const_cast<char*>(ProgramPath().c_str())};
  for (std::string& argument : options.arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  const std::vector<char*> envp = EnvironmentOf(options);

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  const auto [read_end, write_end] = ends;
  fcntl(read_end, F_SETFL, O_NONBLOCK);

  if (options.shares_output) options.descriptors.push_back(write_end);
  const int output = options.shares_output ? STDOUT_FILENO : write_end;

  const pid_t parent = getpid();
  // Unlike fork, this runs none of the handlers that libraries have registered.
  const pid_t pid = _Fork();
  if (pid == 0) BecomeChild(parent, output, options.descriptors, argv.data(), envp.data());
  const int fork_errno = errno;
  close(write_end);
  if (pid < 0) {
    close(read_end);
    return absl::ErrnoToStatus(fork_errno, "cannot start a process");
  }
  return std::unique_ptr<ChildProcess>(new ChildProcess(pid, read_end));
}

ChildProcess::~ChildProcess() {
  if (!ending_) {
    kill(pid_, SIGKILL);
    Reap();
  }
  close(output_);
}

std::vector<std::string> ChildProcess::Poll() {
  std::array<char, 4096> chunk{};
  while (!ending_) {
    const ssize_t size = read(output_, chunk.data(), chunk.size());
    if (size < 0) break;
    if (size == 0) Reap();
    partial_line_.append(chunk.data(), size);
  }
  std::vector<std::string> lines = absl::StrSplit(partial_line_, '\n');
  partial_line_ = std::move(lines.back());
  lines.pop_back();
  return lines;
}

void ChildProcess::AwaitEnd(absl::Time deadline) {
  while (!ending_ && absl::Now() < deadline) {
    WaitUntilReadable(std::array{output_}, deadline);
    Poll();
  }
}

void ChildProcess::Signal(int signal) const {
  if (!ending_) kill(pid_, signal);
}

void ChildProcess::Reap() {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  if (WIFEXITED(status)) {
    ending_ = absl::StrCat("exited with status ", WEXITSTATUS(status));
    succeeded_ = WEXITSTATUS(status) == 0;
    return;
  }
  const char* name = sigabbrev_np(WTERMSIG(status));
  ending_ = name != nullptr ? absl::StrCat("was killed by SIG", name)
                            : absl::StrCat("was killed by signal ", WTERMSIG(status));
}

}  // namespace baton
