// Keeps one worker attached to a router: opens the Worker.Attach stream, passes messages both ways,
// and reconnects whenever the stream ends. The worker need not be up yet.
#pragma once

#include <string>
#include <thread>

namespace baton {

class Router;

class WorkerLink {
 public:
  // `address` is host:port. Returns at once. `router` must outlive the link.
  WorkerLink(Router& router, std::string address);
  // Detaches the worker, and waits for the stream to end.
  ~WorkerLink() = default;

  WorkerLink(const WorkerLink&) = delete;
  WorkerLink& operator=(const WorkerLink&) = delete;

 private:
  std::jthread thread_;
};

}  // namespace baton
