#include "services/http/status_route.h"

#include <memory>
#include <utility>

#include "proto/json.h"
#include "proto/role_name.h"
#include "router/router.h"
#include "services/http/pending_call.h"

namespace baton {

const char* StateName(const v1::WorkerStatus& worker) {
  return worker.draining() ? "draining" : "serving";
}

std::string StatusJson(const v1::ClusterStatus& cluster) {
  Json workers = Json::array();
  for (const v1::WorkerStatus& worker : cluster.workers()) {
    Json& entry = workers.emplace_back();
    entry["id"] = worker.worker_id();
    entry["address"] = worker.address();
    entry["model"] = worker.model();
    entry["role"] = RoleName(worker.role());
    entry["state"] = StateName(worker);
    entry["device"] = worker.device();
    entry["deterministic"] = worker.deterministic();
    entry["num_running"] = worker.load().num_running();
    entry["num_waiting"] = worker.load().num_waiting();
    entry["num_prefill_tokens"] = worker.load().num_prefill_tokens();
    entry["max_num_seqs"] = worker.max_num_seqs();
    entry["block_size"] = worker.block_size();
    entry["num_blocks"] = worker.num_blocks();
    entry["num_used_blocks"] = worker.load().num_used_blocks();
    entry["num_cached_blocks"] = worker.num_cached_blocks();
    entry["num_host_blocks"] = worker.num_host_blocks();
    entry["transport"] = worker.transport().empty() ? Json() : Json(worker.transport());
  }
  Json document;
  document["workers"] = std::move(workers);
  document["num_queued_requests"] = cluster.num_queued_requests();
  return DumpJson(document) + "\n";
}

HttpRoute StatusRoute(Router& router) {
  return {"GET", "/admin/status", [&router](const HttpRequest& request) -> HttpReply {
            auto pending = std::make_unique<PendingCall<v1::ClusterStatus>>(request, StatusJson);
            router.GetStatus(pending->Sender());
            return pending;
          }};
}

}  // namespace baton
