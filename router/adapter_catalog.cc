#include "router/adapter_catalog.h"

#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/adapter_name.h"

namespace baton {
namespace {

constexpr size_t kMaxPathBytes = 4096;

// An empty path unloads.
v1::AdapterCommand MakeCommand(const std::string& name, const std::string& path) {
  v1::AdapterCommand command;
  command.set_name(name);
  command.set_path(path);
  return command;
}

// Returns the name of the model.
absl::StatusOr<std::string> CheckLoad(const v1::LoadAdapterRequest& request,
                                      const ModelRegistry& registry) {
  ABSL_RETURN_IF_ERROR(CheckAdapterName(request.name()));
  if (request.path().empty() || request.path().size() > kMaxPathBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("an adapter's path must have 1 to ", kMaxPathBytes, " bytes"));
  }
  ABSL_ASSIGN_OR_RETURN(const auto model, registry.Find(request.model()));
  const auto owner = registry.Find(request.name());
  if (!owner.ok() || (*owner == model && request.name() != model->name())) return model->name();
  return absl::FailedPreconditionError(
      absl::StrCat("\"", request.name(), "\" is the name of a model, or of another's adapter"));
}

}  // namespace

void AdapterCatalog::AddWorker(WorkerId id, std::string address, const v1::Hello& hello,
                               std::shared_ptr<WorkerChannel> channel) {
  Worker& worker = workers_[id] = {std::move(address), hello.model().name(), std::move(channel)};
  Update(worker, hello.adapters());
  Rebuild();
  for (const auto& [name, entry] : entries_) {
    if (entry.model != worker.model || entry.path.empty() || worker.adapters.contains(name)) {
      continue;
    }
    Start({.model = entry.model, .command = MakeCommand(name, entry.path)}, {id});
  }
  // It would miss these, or has just been told the opposite.
  for (auto& [command_id, call] : calls_) {
    if (call.done == nullptr || call.model != worker.model) continue;
    v1::RouterMessage message;
    *message.add_adapter_commands() = call.command;
    worker.channel->Send(std::move(message));
    call.awaited.insert(id);
  }
}

void AdapterCatalog::RemoveWorker(WorkerId id) {
  workers_.erase(id);
  for (auto& [command_id, call] : calls_) call.awaited.erase(id);
  Rebuild();
  FinishCalls();
}

void AdapterCatalog::ApplyReport(WorkerId id, const v1::Report& report) {
  if (!report.has_adapters() && report.adapter_results().empty()) return;
  Worker& worker = workers_.at(id);
  if (report.has_adapters() && Update(worker, report.adapters())) Rebuild();
  for (const v1::AdapterResult& result : report.adapter_results()) {
    const auto found = calls_.find(result.command_id());
    if (found == calls_.end() || found->second.awaited.erase(id) == 0) continue;
    Call& call = found->second;
    call.num_succeeded += !result.has_error();
    if (!result.has_error()) continue;
    call.status.Update({static_cast<absl::StatusCode>(result.error().code()),
                        absl::StrCat("worker ", worker.address, " cannot load adapter \"",
                                     call.command.name(), "\": ", result.error().message())});
  }
  FinishCalls();
}

bool AdapterCatalog::Update(Worker& worker, const v1::AdapterList& list) {
  Entries adapters;
  for (const v1::AdapterInfo& info : list.adapters()) {
    adapters[info.name()] = {worker.model, info.digest(), info.path()};
  }
  if (adapters == worker.adapters) return false;
  // Some router has unloaded these.
  for (const auto& [name, entry] : worker.adapters) {
    if (!adapters.contains(name)) entries_.erase(name);
  }
  worker.adapters = std::move(adapters);
  return true;
}

// Where workers disagree about a name, as in a rollout, the newest counts.
void AdapterCatalog::Rebuild() {
  std::set<std::string_view> staffed;
  for (const auto& [id, worker] : workers_) staffed.insert(worker.model);
  std::erase_if(entries_, [&](const auto& entry) {
    return entry.second.path.empty() && staffed.contains(entry.second.model);
  });
  for (const auto& [id, worker] : workers_) {
    for (const auto& [name, entry] : worker.adapters) entries_[name] = entry;
  }
  ModelRegistry::Adapters adapters;
  for (const auto& [name, entry] : entries_) adapters[name] = {entry.model, entry.digest};
  registry_.SetAdapters(std::move(adapters));
}

void AdapterCatalog::Load(const v1::LoadAdapterRequest& request, Callback done) {
  const absl::StatusOr<std::string> model = CheckLoad(request, registry_);
  if (!model.ok()) return std::move(done)(model.status());
  Start({.model = *model,
         .command = MakeCommand(request.name(), request.path()),
         .undoes_failure = !entries_.contains(request.name()),
         .done = std::move(done)},
        WorkersOf(*model));
  FinishCalls();
}

void AdapterCatalog::Unload(const v1::UnloadAdapterRequest& request, Callback done) {
  const auto node = entries_.extract(request.name());
  if (!node) {
    return std::move(done)(
        absl::NotFoundError(absl::StrCat("no adapter is named \"", request.name(), "\"")));
  }
  Rebuild();
  const std::string& model = node.mapped().model;
  Start({.model = model, .command = MakeCommand(request.name(), ""), .done = std::move(done)},
        WorkersOf(model));
  FinishCalls();
}

void AdapterCatalog::Start(Call call, const std::set<WorkerId>& workers) {
  const uint64_t command_id = next_command_id_++;
  call.command.set_command_id(command_id);
  call.awaited = workers;
  v1::RouterMessage message;
  *message.add_adapter_commands() = call.command;
  for (const WorkerId id : workers) workers_.at(id).channel->Send(message);
  calls_.emplace(command_id, std::move(call));
}

void AdapterCatalog::FinishCalls() {
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto found = next++;
    if (!found->second.awaited.empty()) continue;
    Call call = std::move(calls_.extract(found).mapped());
    if (call.done == nullptr) {
      LOG_IF(WARNING, !call.status.ok()) << call.status.message();
      continue;
    }
    if (call.num_succeeded == 0 && !call.command.path().empty()) {
      call.status.Update(NoWorkerError(call.model));
    }
    if (!call.status.ok() && call.undoes_failure && call.num_succeeded > 0) {
      // The caller hears of the failure once it has been undone.
      Start({.model = call.model,
             .command = MakeCommand(call.command.name(), ""),
             .done = std::move(call.done),
             .status = call.status},
            WorkersOf(call.model));
      next = calls_.begin();
    } else if (call.status.ok()) {
      v1::AdapterResponse response;
      response.set_num_workers(call.num_succeeded);
      std::move(call.done)(std::move(response));
    } else {
      std::move(call.done)(call.status);
    }
  }
}

void AdapterCatalog::FailCalls(const absl::Status& status) {
  for (auto& [command_id, call] : std::exchange(calls_, {})) {
    if (call.done != nullptr) std::move(call.done)(status);
  }
}

std::set<WorkerId> AdapterCatalog::WorkersOf(const std::string& model) const {
  std::set<WorkerId> ids;
  for (const auto& [id, worker] : workers_) {
    if (worker.model == model) ids.insert(id);
  }
  return ids;
}

}  // namespace baton
