// What a server's main thread sleeps on: stop signals, other threads, and descriptors. A process
// has at most one. Wake is safe from any thread; the rest is for the main thread.
#pragma once

#include <span>

#include "absl/time/time.h"

namespace baton {

enum class StopRequest {
  kNone,
  kDrain,  // SIGTERM: finish or hand over what is under way.
  kNow,    // SIGINT, or a further SIGTERM.
};

class MainLoop {
 public:
  // From here on SIGINT and SIGTERM end the process at once with status 0, since a download or a
  // load has nothing to lose. A crash prints its stack, and SIGPIPE is ignored.
  MainLoop();
  ~MainLoop();

  MainLoop(const MainLoop&) = delete;
  MainLoop& operator=(const MainLoop&) = delete;

  // From here on a stop signal only sets stop_request. A Ctrl-C after kNow still ends the process.
  void DeferStopSignals();
  StopRequest stop_request() const;

  // Ends the current Sleep, or the next.
  void Wake() const;
  // Returns after a stop signal or a Wake, at `deadline`, or when one of `descriptors` is readable.
  void Sleep(std::span<const int> descriptors = {},
             absl::Time deadline = absl::InfiniteFuture()) const;
};

// Sleeps until `deadline`, a signal, or one of `descriptors` is readable or closed.
void WaitUntilReadable(std::span<const int> descriptors, absl::Time deadline);

}  // namespace baton
