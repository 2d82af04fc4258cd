#include "worker/engine/adapter_table.h"

#include "absl/strings/str_cat.h"
#include "worker/engine/submit.h"

namespace baton {

void AdapterTable::Command(SessionId session, const v1::AdapterCommand& command) {
  commands_.emplace_back(session, command);
  if (commands_.size() == 1) RunCommands();
}

void AdapterTable::RunCommands() {
  while (!commands_.empty()) {
    const v1::AdapterCommand& command = commands_.front().second;
    if (!command.path().empty()) return errands_->LoadAdapter(command.path());
    num_changes_ += static_cast<int64_t>(adapters_.erase(command.name()));
    Finish(absl::OkStatus());
  }
}

void AdapterTable::On(const AdapterLoaded& loaded) {
  const v1::AdapterCommand& command = commands_.front().second;
  absl::Status status = loaded.adapter.status();
  if (status.ok()) {
    const std::string& digest = (*loaded.adapter)->digest;
    // Equal adapters share a slot.
    const std::shared_ptr<const Adapter> known = Find(digest);
    const auto [entry, is_new] = adapters_.try_emplace(
        command.name(), known != nullptr ? known : *loaded.adapter, command.path());
    num_changes_ += is_new;
    if (entry->second.adapter->digest != digest) {
      status = absl::FailedPreconditionError(
          absl::StrCat("another adapter is loaded as \"", command.name(), "\"; unload it first"));
    }
  }
  Finish(status);
  RunCommands();
}

void AdapterTable::Finish(const absl::Status& status) {
  const auto& [session, command] = commands_.front();
  v1::AdapterResult& result = results_.emplace_back(session, v1::AdapterResult()).second;
  result.set_command_id(command.command_id());
  if (!status.ok()) *result.mutable_error() = ToSequenceError(status);
  commands_.pop_front();
}

std::shared_ptr<const Adapter> AdapterTable::Find(std::string_view digest) const {
  for (const auto& [name, named] : adapters_) {
    if (named.adapter->digest == digest) return named.adapter;
  }
  return nullptr;
}

v1::AdapterList ListAdapters(const NamedAdapters& adapters, const AdapterSlots& slots) {
  v1::AdapterList list;
  for (const auto& [name, named] : adapters) {
    v1::AdapterInfo& info = *list.add_adapters();
    info.set_name(name);
    info.set_digest(named.adapter->digest);
    info.set_path(named.path);
    info.set_on_device(slots.Holds(*named.adapter));
  }
  return list;
}

}  // namespace baton
