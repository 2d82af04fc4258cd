#include "router/dispatch/blame.h"

#include <algorithm>
#include <map>

namespace baton::dispatch {

std::vector<Request*> Blame(const Worker& worker, Loss loss) {
  struct Evidence {
    Request* request = nullptr;
    bool started = false;
    bool seen = false;
  };
  std::map<RequestId, Evidence> by_request;
  for (const auto& [id, sequence] : worker.sequences) {
    Evidence& evidence = by_request[sequence.request->id];
    evidence.request = sequence.request;
    evidence.started |= sequence.started;
    evidence.seen |= loss == Loss::kStreamEnded || id < worker.heard_before_id;
  }
  const auto num_suspects =
      std::ranges::count_if(by_request, [](const auto& entry) { return !entry.second.started; });

  std::vector<Request*> requests;
  for (const auto& [id, evidence] : by_request) {
    Request& request = *requests.emplace_back(evidence.request);
    if (worker.draining || evidence.started) continue;
    request.suspect = true;
    const bool likely = evidence.seen && (!request.has_output || num_suspects == 1);
    if (worker.trial == &request || likely) ++request.strikes;
  }
  return requests;
}

}  // namespace baton::dispatch
