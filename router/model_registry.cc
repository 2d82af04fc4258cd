#include "router/model_registry.h"

#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace baton {

absl::Status ModelRegistry::AddWorker(std::shared_ptr<const ServedModel> model) {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[model->name()];
  if (entry.model == nullptr) entry.model = model;
  if (entry.model != model) {
    absl::Status same = entry.model->CheckSameCard(model->card());
    if (!same.ok() && entry.num_workers > 0) return same;
    if (!same.ok()) entry.model = std::move(model);
  }
  ++entry.num_workers;
  return absl::OkStatus();
}

void ModelRegistry::RemoveWorker(std::string_view name) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(name);
  CHECK(found != entries_.end() && found->second.num_workers > 0) << name;
  --found->second.num_workers;
}

void ModelRegistry::SetOpen(std::string_view name, bool open) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(name);
  CHECK(found != entries_.end()) << name;
  found->second.open = open;
}

void ModelRegistry::SetAdapters(Adapters adapters) {
  const std::lock_guard lock(mutex_);
  // A model's name comes first.
  std::erase_if(adapters, [this](const auto& adapter) {
    return adapter.first.empty() || entries_.contains(adapter.first);
  });
  adapters_ = std::move(adapters);
}

std::string ModelRegistry::FindAdapterDigest(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = adapters_.find(name);
  return found == adapters_.end() ? "" : found->second.digest;
}

absl::StatusOr<std::shared_ptr<const ServedModel>> ModelRegistry::Find(
    std::string_view name) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = entries_.find(name); found != entries_.end()) return found->second.model;
  if (const auto found = adapters_.find(name); found != adapters_.end()) {
    return entries_.at(found->second.model).model;
  }
  if (name.empty() && entries_.size() == 1) return entries_.begin()->second.model;

  std::vector<std::string_view> served;
  for (const auto& [served_name, entry] : entries_) {
    if (entry.listed()) served.push_back(served_name);
  }
  if (served.empty()) return absl::UnavailableError("no worker is ready");
  const std::string names = absl::StrJoin(served, ", ");
  if (!name.empty()) {
    return absl::NotFoundError(
        absl::StrCat("model \"", name, "\" does not exist; served models: ", names));
  }
  if (served.size() > 1) {
    return absl::InvalidArgumentError(absl::StrCat("model must name one of: ", names));
  }
  return entries_.find(served.front())->second.model;
}

v1::ListModelsResponse ModelRegistry::List() const {
  const std::lock_guard lock(mutex_);
  v1::ListModelsResponse response;
  const auto add = [&](const std::string& name, const Entry& entry, const std::string& parent) {
    if (!entry.listed()) return;
    v1::Model& model = *response.add_models();
    model.set_name(name);
    model.set_parent(parent);
    model.set_max_model_len(entry.model->card().max_model_len());
    model.set_vocab_size(entry.model->card().vocab_size());
  };
  for (const auto& [name, entry] : entries_) add(name, entry, "");
  for (const auto& [name, adapter] : adapters_)
    add(name, entries_.at(adapter.model), adapter.model);
  return response;
}

}  // namespace baton
