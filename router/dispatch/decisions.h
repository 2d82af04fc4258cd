// What comes out of the dispatcher: messages to send, and what to tell clients and operators.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "router/dispatch/fair_queue.h"
#include "router/dispatch/handoff_stats.h"
#include "router/dispatch/prefix_index.h"

namespace baton {

using Duration = std::chrono::steady_clock::duration;
using TimePoint = std::chrono::steady_clock::time_point;

// An output of a choice that is still wanted.
struct Progress {
  RequestId request = 0;
  int choice = 0;
  // Points into the report.
  const v1::SequenceOutput* output = nullptr;
};

struct Decisions {
  struct Message {
    WorkerId worker = 0;
    v1::RouterMessage message;
  };
  struct Placement {
    RequestId request = 0;
    Duration time_in_queue{};
  };
  struct Failure {
    RequestId request = 0;
    absl::Status status;
  };
  struct Drop {
    WorkerId worker = 0;
    absl::Status cause;
  };
  struct Handoff {
    std::string model;
    HandoffStats stats;
  };

  // To be sent in order. Choices that are placed together are in one message.
  std::vector<Message> messages;
  // One each time a request leaves the queue, so again after a failover.
  std::vector<Placement> placements;
  // Requests that the dispatcher has given up and forgotten.
  std::vector<Failure> failures;
  // Silent workers. The dispatcher has removed them already, so it must hear no more of these ids;
  // their streams are to be ended.
  std::vector<Drop> drops;
  // The model of each request that lost a worker and is to continue on another.
  std::vector<std::string> failovers;
  // Those that have ended.
  std::vector<Handoff> handoffs;
  // For the log.
  std::vector<std::string> warnings;
};

}  // namespace baton
