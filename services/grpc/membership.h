// Keeps a router linked to the workers that its targets stand for, with one link per address. Names
// are looked up on a thread of this class.
//
// A lookup that fails leaves the name's addresses as they were. An address that leaves DNS keeps
// its link while its stream lasts, because a pod leaves DNS before it drains; it is not tried
// again.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "services/grpc/address.h"
#include "services/grpc/worker_link.h"

namespace baton {

class Router;

struct MembershipOptions {
  Dialer dialer;
  std::function<absl::StatusOr<std::vector<std::string>>(const std::string& name,
                                                         const std::stop_token& stop)>
      look_up = LookUpHost;
  // Between two lookups of a name.
  std::chrono::milliseconds period{5000};
  // The same after a link has failed.
  std::chrono::milliseconds period_after_failure{500};
};

class Membership {
 public:
  // Returns at once. `router` must outlive it; its end detaches the workers.
  Membership(Router& router, std::span<const WorkerTarget> targets, MembershipOptions options = {});

  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;

 private:
  struct Source {
    WorkerTarget target;
    std::set<std::string> addresses;
    absl::Status last_lookup;
  };

  void Watch(const std::stop_token& stop);
  void Resolve(Source& source, const std::stop_token& stop) const;
  void UpdateLinks();
  void OnLinkFailure();

  Router& router_;
  const MembershipOptions options_;

  std::mutex mutex_;
  std::condition_variable_any link_failed_;
  bool has_failure_ = false;

  // The thread's own, once it has started.
  std::vector<Source> sources_;
  WorkerClaims claims_;
  std::map<std::string, WorkerLink> links_;

  std::jthread thread_;
};

}  // namespace baton
