// One rank's links to the rest of its tensor-parallel group. Rank 0 has a link to every other
// rank, and they have one to rank 0.
//
// The group lives and ends as a whole: when a link closes or falls silent, or any rank calls End,
// every rank hears of it. A thread of its own sends the heartbeats, so a rank that is only busy
// never looks frozen. Any thread may call the methods.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "worker/group/connection.h"
#include "worker/group/messages.pb.h"

namespace baton {

// How long a rank that is starting waits for others that are alive but slower, or not yet there.
inline constexpr std::chrono::seconds kGroupStartTimeout{600};

ranks::Outcome ToOutcome(const absl::Status& status);
absl::Status FromOutcome(const ranks::Outcome& outcome);

struct RankGroupOptions {
  int rank = 0;
  int size = 1;
  // The longest silence of a link. Time for which this process did not run hardly counts.
  std::chrono::nanoseconds timeout = std::chrono::seconds(10);
  // Called once, on any thread, with why the group has ended; OK if rank 0 stopped in good order.
  // It should end the process, since a collective may wait for ever. It must not call End.
  std::function<void(const absl::Status&)> on_end;
};

class RankGroup {
 public:
  struct Received {
    int rank = 0;
    ranks::Message message;
  };

  // A group of one has no links and no thread.
  explicit RankGroup(RankGroupOptions options = {});
  // Closes the links, without a call of on_end.
  ~RankGroup();

  int rank() const { return options_.rank; }
  int size() const { return options_.size; }

  // From now on, that rank must be heard from.
  void Attach(int rank, Socket socket);

  // These never wait. Messages to one rank arrive in order.
  void Send(int rank, const ranks::Message& message);
  void SendToAll(const ranks::Message& message);
  // Sleeps until there is a message. Unset once the group has ended.
  std::optional<Received> Receive() { return ReceiveBy(absl::InfiniteFuture()); }

  // For start-up, while no other message is under way: every rank calls it, and each gets the
  // values of all, by rank.
  absl::StatusOr<std::vector<std::string>> Exchange(std::string value);
  // The least of the ranks' values.
  absl::StatusOr<int> Least(int value);

  // Tells the other ranks, and calls on_end. If the group is ending already, waits for that call.
  void End(const absl::Status& status);

 private:
  struct Link {
    Connection connection;
    // Heartbeats that this rank has sent since it last heard the other.
    int num_silent_beats = 0;
  };

  void Run();
  // Each returns why the group must end, if it must.
  std::optional<absl::Status> ReadLink(int rank, Link& link) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<absl::Status> Beat() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendOn(Link& link, const std::string& bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndWith(const absl::Status& status);
  std::optional<Received> ReceiveBy(absl::Time deadline);
  absl::StatusOr<std::vector<std::string>> CollectShares();
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return ending_ || !received_.empty(); }

  const RankGroupOptions options_;
  Socket wake_;  // An eventfd, for the thread.
  std::once_flag end_once_;

  absl::Mutex mutex_;
  std::map<int, Link> links_ ABSL_GUARDED_BY(mutex_);
  std::deque<Received> received_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace baton
