// A worker's adapters, and the routers' commands that change them, which run one at a time.
//
// Pure: no clock, thread or I/O. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "worker/engine/adapter_source.h"
#include "worker/engine/errand_port.h"
#include "worker/engine/handoff_table.h"
#include "worker/scheduler/adapter_slots.h"

namespace baton {

v1::AdapterList ListAdapters(const NamedAdapters& adapters, const AdapterSlots& slots);

class AdapterTable {
 public:
  // The port must outlive the table.
  AdapterTable(NamedAdapters adapters, ErrandPort* errands)
      : adapters_(std::move(adapters)), errands_(errands) {}

  void Command(SessionId session, const v1::AdapterCommand& command);
  void On(const AdapterLoaded& loaded);
  std::vector<std::pair<SessionId, v1::AdapterResult>> TakeResults() {
    return std::exchange(results_, {});
  }

  // Null if none has the digest.
  std::shared_ptr<const Adapter> Find(std::string_view digest) const;
  bool loading() const { return !commands_.empty(); }
  int64_t num_changes() const { return num_changes_; }
  const NamedAdapters& adapters() const { return adapters_; }

 private:
  void RunCommands();
  void Finish(const absl::Status& status);

  NamedAdapters adapters_;
  ErrandPort* const errands_;
  // The first is a load that is under way.
  std::deque<std::pair<SessionId, v1::AdapterCommand>> commands_;
  std::vector<std::pair<SessionId, v1::AdapterResult>> results_;
  int64_t num_changes_ = 0;
};

}  // namespace baton
