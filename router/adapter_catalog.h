// The adapters that a router's workers hold, and the calls that load and unload them. Only the
// router's thread calls it.
//
// Like all of a router's state, this is learnt from the workers. It also passes each adapter that
// was loaded at run time on to the workers that join later, so that it outlives a rollout.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "baton/v1/admin.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/model_registry.h"
#include "router/router.h"

namespace baton {

class AdapterCatalog {
 public:
  using Callback = Router::Callback<v1::AdapterResponse>;

  // It keeps the registry's adapters up to date, and the registry must outlive it.
  explicit AdapterCatalog(ModelRegistry& registry) : registry_(registry) {}

  void AddWorker(WorkerId id, std::string address, const v1::Hello& hello,
                 std::shared_ptr<WorkerChannel> channel);
  void RemoveWorker(WorkerId id);
  void ApplyReport(WorkerId id, const v1::Report& report);

  void Load(const v1::LoadAdapterRequest& request, Callback done);
  void Unload(const v1::UnloadAdapterRequest& request, Callback done);
  void FailCalls(const absl::Status& status);

 private:
  struct Entry {
    std::string model;
    std::string digest;
    std::string path;  // Empty if it came from a worker's flags.

    bool operator==(const Entry&) const = default;
  };
  using Entries = std::map<std::string, Entry>;  // By name.

  struct Worker {
    std::string address;
    std::string model;
    std::shared_ptr<WorkerChannel> channel;
    Entries adapters;
  };

  struct Call {
    std::string model;
    v1::AdapterCommand command;
    // If a worker fails to load it, the others unload it.
    bool undoes_failure = false;
    Callback done;  // Null if nobody asked.
    std::set<WorkerId> awaited;
    int num_succeeded = 0;
    absl::Status status;
  };

  // Returns whether anything but the contents of its slots has changed.
  bool Update(Worker& worker, const v1::AdapterList& list);
  void Rebuild();
  void Start(Call call, const std::set<WorkerId>& workers);
  void FinishCalls();
  std::set<WorkerId> WorkersOf(const std::string& model) const;

  ModelRegistry& registry_;
  std::map<WorkerId, Worker> workers_;  // Oldest first.
  Entries entries_;
  std::map<uint64_t, Call> calls_;  // By command id.
  uint64_t next_command_id_ = 1;
};

}  // namespace baton
