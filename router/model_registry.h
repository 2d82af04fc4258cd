// The models that workers have brought, by name. Safe from any thread.
//
// A model stays when its last worker leaves, so that callers hear UNAVAILABLE and not NOT_FOUND,
// and a worker that returns finds its tokenizer loaded. Only then may another card take the name.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "router/served_model.h"

namespace baton {

class ModelRegistry {
 public:
  struct AdapterEntry {
    std::string model;
    std::string digest;
  };
  using Adapters = std::map<std::string, AdapterEntry, std::less<>>;  // By name.

  // Counts one more worker for the model's name. Refuses a card that differs from the served one.
  absl::Status AddWorker(std::shared_ptr<const ServedModel> model);
  void RemoveWorker(std::string_view name);
  // Whether the model's requests are taken, which they are for a while after its last worker left.
  void SetOpen(std::string_view name, bool open);
  void SetAdapters(Adapters adapters);

  // The model that a request means: an empty name the only one, and an adapter's name its base.
  absl::StatusOr<std::shared_ptr<const ServedModel>> Find(std::string_view name) const;
  // Empty unless the request means an adapter.
  std::string FindAdapterDigest(std::string_view name) const;

  // Those that have a worker or are open, and then their adapters.
  v1::ListModelsResponse List() const;

 private:
  struct Entry {
    std::shared_ptr<const ServedModel> model;
    int num_workers = 0;
    bool open = false;

    bool listed() const { return num_workers > 0 || open; }
  };

  mutable std::mutex mutex_;
  std::map<std::string, Entry, std::less<>> entries_;
  Adapters adapters_;
};

}  // namespace baton
