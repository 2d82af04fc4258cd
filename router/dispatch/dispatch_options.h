// What an operator can choose about placement, failover and hand-offs.
#pragma once

#include <chrono>

#include "router/dispatch/placement.h"

namespace baton {

struct DispatchOptions {
  RoutingPolicy routing = RoutingPolicy::kCacheAware;
  // Requests per model that may wait for a worker, those still being tokenized included. One more
  // gets RESOURCE_EXHAUSTED. Requests that are being resumed are never refused.
  int max_queued_requests = 1024;
  // Whether a lost worker's requests continue elsewhere. If not, they end with UNAVAILABLE.
  bool failover = true;
  // A worker is pinged when it has been silent for a fifth of this, and dropped after all of it.
  // Must be positive.
  std::chrono::milliseconds worker_timeout = std::chrono::seconds(5);
  // How long after a model's last worker was lost, or began to drain, its requests wait for
  // another. From then on they end with UNAVAILABLE, new ones at once.
  std::chrono::milliseconds no_worker_timeout = std::chrono::seconds(30);
  // How long the router waits for the result of one Fetch. Must be positive.
  std::chrono::milliseconds handoff_timeout = std::chrono::seconds(10);
  // Hand-offs in flight to and from one worker. Must be positive.
  int max_handoffs_per_worker = 16;
  // Under cache-aware routing, a prefix is fetched from a peer that has at least this many tokens
  // more of it than the chosen worker, unless computing has been seen to be faster. 0 is never.
  int min_prefix_fetch_tokens = 256;
};

}  // namespace baton
