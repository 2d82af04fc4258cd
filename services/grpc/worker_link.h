// Keeps one worker attached to a router: opens the Worker.Attach stream, passes messages both ways,
// and reconnects whenever the stream ends. The worker need not be up yet. Safe from any thread.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <stop_token>
#include <string>
#include <thread>

#include "services/grpc/channel.h"

namespace baton {

class Router;

// The ids of the workers that a group of links has attached, so that a worker with several
// addresses is attached through one of them only.
class WorkerClaims {
 public:
  // Returns false if another link has the worker.
  bool Claim(const std::string& worker_id);
  void Release(const std::string& worker_id);
  void AwaitRelease(const std::string& worker_id, std::chrono::milliseconds patience,
                    const std::stop_token& stop);

 private:
  std::mutex mutex_;
  std::condition_variable_any released_;
  std::set<std::string> worker_ids_;
};

struct WorkerLinkOptions {
  Dialer dialer;
  // May be null. It must outlive the link.
  WorkerClaims* claims = nullptr;
  // Called on the link's thread when the worker is lost, or out of reach for a new reason. May be
  // empty.
  std::function<void()> on_failure;
};

class WorkerLink {
 public:
  // `address` is host:port. Returns at once. `router` must outlive the link.
  WorkerLink(Router& router, std::string address, WorkerLinkOptions options = {});
  // Detaches the worker, without waiting for it to answer.
  ~WorkerLink() = default;

  WorkerLink(const WorkerLink&) = delete;
  WorkerLink& operator=(const WorkerLink&) = delete;

  // Whether a stream that ends is followed by another. At first it is.
  void set_reconnects(bool reconnects) { reconnects_ = reconnects; }
  bool attached() const { return attached_; }

 private:
  class Stream;

  void KeepAttached(const std::stop_token& stop);

  Router& router_;
  const std::string address_;
  const WorkerLinkOptions options_;
  std::atomic<bool> reconnects_ = true;
  std::atomic<bool> attached_ = false;
  // Only starts streams, and sleeps while one is open.
  std::jthread thread_;
};

}  // namespace baton
