// Decides which requests may have brought down a lost worker.
//
// A draining worker blames nobody, and no worker blames a request that produced a token on it. The
// others become suspects. A suspect is tried again alone: on a worker that has answered a ping
// since, and that has, and gets, no other request that is yet to start. A suspect also gets a
// strike if
//   - it was being tried in that way; or
//   - the worker may have seen it, and it either never produced a token anywhere or was the only
//     suspect. A worker that fell silent has not seen what was submitted after its last message.
// So a crowd of streams that is caught recomputing after an earlier loss gets no strike. Any token
// clears suspicion and strikes.
//
// Pure, and private to this folder.
#pragma once

#include <cstdint>
#include <vector>

#include "router/dispatch/cluster_state.h"

namespace baton::dispatch {

// A request with this many is not tried again.
inline constexpr int kMaxStrikes = 2;

enum class Loss : uint8_t { kStreamEnded, kSilence };

// Updates `suspect` and `strikes` of the worker's requests, and returns them all, oldest first.
std::vector<Request*> Blame(const Worker& worker, Loss loss);

// Whether the worker may be given the request now, as far as trials go.
inline bool KeepsSuspectsApart(const Worker& worker, const Request& request) {
  return request.suspect ? worker.num_unstarted + worker.num_incoming == 0
                         : worker.trial == nullptr;
}

}  // namespace baton::dispatch
