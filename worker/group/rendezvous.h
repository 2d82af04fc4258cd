// How ranks on other hosts find rank 0. Each connects to the master port, the two prove to each
// other that they know the worker token, and rank 0 compares their options and models.
//
// Nothing that connects can stop rank 0 or keep it from the others, unless it passes both checks.
// The token never crosses the wire, but what follows is not encrypted. The calls block.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/group/connection.h"

namespace baton {

struct RendezvousOptions {
  std::string master_addr;
  int master_port = 0;
  // Rank 0 accepts any of them, and the others present the first. There may be none.
  std::vector<std::string> tokens;
  // What all ranks must have in common, by the name that a refusal gives it.
  std::map<std::string, std::string> terms;
  Deadline deadline;
};

// Listens on master_addr if that is a numeric address of this host, and else on every interface.
absl::StatusOr<Socket> ListenForRanks(const RendezvousOptions& options);

// Returns once each of `ranks` has joined, and fails only at the deadline.
absl::Status AdmitRanks(const Socket& listener, const RendezvousOptions& options,
                        std::set<int> ranks, absl::FunctionRef<void(int, Socket)> on_joined);

// Tries until rank 0 answers, or the deadline. A refusal is final, and says what differs.
absl::StatusOr<Socket> JoinAsRank(const RendezvousOptions& options, int rank);

}  // namespace baton
