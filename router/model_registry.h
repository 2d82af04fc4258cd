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
  // Counts one more worker for the model's name. Refuses a card that differs from the served one.
  absl::Status AddWorker(std::shared_ptr<const ServedModel> model);
  void RemoveWorker(std::string_view name);
  // Whether the model's requests are taken, which they are for a while after its last worker left.
  void SetOpen(std::string_view name, bool open);

  // The model that a request means; an empty name means the only one.
  absl::StatusOr<std::shared_ptr<const ServedModel>> Find(std::string_view name) const;

  // Those that have a worker or are open.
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
};

}  // namespace baton
