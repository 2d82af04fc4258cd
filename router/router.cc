// The router's threads. One, the loop, owns all that changes; the others post events to it, one per
// request and one per worker step. Slow work goes from the loop to the text pool and back.
#include "router/router.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/active_request.h"
#include "router/adapter_catalog.h"
#include "router/coordinator.h"
#include "router/model_registry.h"
#include "router/output_buffer.h"
#include "router/prepare.h"
#include "router/served_model.h"
#include "router/task_queue.h"

namespace baton {
namespace {

using ModelOrError = absl::StatusOr<std::shared_ptr<const ServedModel>>;

// A report that has waited longer for the loop is late.
constexpr std::chrono::milliseconds kMaxReportDelay(10);

TimePoint Now() { return std::chrono::steady_clock::now(); }

absl::Status ShuttingDown() { return absl::UnavailableError("the router is shutting down"); }

absl::Status ModelReplaced() {
  return absl::UnavailableError("the model was replaced while the request waited");
}

absl::Status CheckSizes(const v1::Hello& hello) {
  for (const auto& [field, value] :
       {std::pair("max_num_seqs", hello.max_num_seqs()),
        std::pair("block_size", hello.block_size()), std::pair("num_blocks", hello.num_blocks())}) {
    if (value < 1) return absl::InvalidArgumentError(absl::StrCat(field, " is ", value));
  }
  return absl::OkStatus();
}

}  // namespace

class Router::Impl {
 public:
  explicit Impl(RouterOptions options)
      : options_(std::move(options)),
        coordinator_(options_),
        adapters_(registry_),
        loop_("baton-router", 1),
        text_pool_("baton-text", options_.num_text_threads) {}

  ~Impl() {
    AbortRequests();
    Post([this] {
      while (!attachments_.empty()) Detach(attachments_.begin()->first, ShuttingDown());
    });
    // The loop now admits nothing, so it gives the pool no more work. The members' destructors then
    // drain the pool, and after it the loop.
    loop_.WaitUntilIdle();
  }

  const ModelRegistry& registry() const { return registry_; }
  bool ready() const { return num_serving_ > 0 && !leaving_; }

  template <typename Request>
  Generation Generate(Request request, Delivery delivery, std::string request_id) {
    Arrival arrival = Arrive(delivery, std::move(request_id));
    Generation generation(arrival.buffer);
    Post([this, arrival = std::move(arrival), request = std::move(request)]() mutable {
      Admit(std::move(arrival), std::move(request));
    });
    return generation;
  }

  void CountRejection(absl::StatusCode code, std::string request_id) {
    Post([this, code, request_id = std::move(request_id)]() mutable {
      coordinator_.CountRejection(code, std::move(request_id));
    });
  }

  template <typename Request, typename Response>
  void Answer(Request request, Callback<Response> done) {
    ModelOrError model = registry_.Find(request.model());
    if (!model.ok()) return std::move(done)(model.status());
    if (text_pool_.backlog() - options_.num_text_threads > options_.dispatch.max_queued_requests) {
      return std::move(done)(
          absl::ResourceExhaustedError("the tokenizer's queue is full; try again later"));
    }
    text_pool_.Post([this, model = *std::move(model), request = std::move(request),
                     done = std::move(done)]() mutable {
      std::move(done)(Preparer(*model, options_.escape_special_tokens).Answer(request));
    });
  }

  void GetStatus(Callback<v1::ClusterStatus> done) {
    Post([this, done = std::move(done)]() mutable {
      std::move(done)(coordinator_.dispatcher().status());
    });
  }

  void Drain(std::string name, Callback<v1::DrainResponse> done) {
    Post([this, name = std::move(name), done = std::move(done)]() mutable {
      if (phase_ == Phase::kAborted) return std::move(done)(ShuttingDown());
      const auto found = std::ranges::find_if(attachments_, [&name](const auto& entry) {
        const Attachment& attachment = entry.second;
        return attachment.model.has_value() &&
               (attachment.address == name || attachment.worker_id == name);
      });
      if (found == attachments_.end()) {
        return std::move(done)(
            absl::NotFoundError(absl::StrCat("no worker has the address or id \"", name, "\"")));
      }
      found->second.drain_callbacks.push_back(std::move(done));
      coordinator_.Drain(found->first, Now());
    });
  }

  template <typename Request>
  void ChangeAdapters(void (AdapterCatalog::*change)(const Request&, AdapterCatalog::Callback),
                      Request request, AdapterCatalog::Callback done) {
    Post([this, change, request = std::move(request), done = std::move(done)]() mutable {
      if (phase_ == Phase::kAborted) return std::move(done)(ShuttingDown());
      (adapters_.*change)(request, std::move(done));
    });
  }

  void BeginShutdown(absl::AnyInvocable<void() &&> on_idle) {
    leaving_ = true;
    Post([this, on_idle = std::move(on_idle)]() mutable {
      phase_ = std::max(phase_, Phase::kFinishing);
      idle_callbacks_.push_back(std::move(on_idle));
    });
  }

  void AbortRequests() {
    leaving_ = true;
    Post([this] {
      phase_ = Phase::kAborted;
      for (const auto& [model, open] : models_)
        coordinator_.FailRequests(model, ShuttingDown(), Now());
      for (auto& [id, attachment] : attachments_) EndDrains(attachment, ShuttingDown());
      adapters_.FailCalls(ShuttingDown());
    });
  }

  WorkerId AttachWorker(std::string address, v1::Hello hello,
                        std::shared_ptr<WorkerChannel> channel) {
    const WorkerId id = next_id_++;
    Attachment attachment{.address = std::move(address),
                          .worker_id = hello.worker_id(),
                          .channel = std::move(channel)};
    Post([this, id, attachment = std::move(attachment), hello = std::move(hello)]() mutable {
      attachments_.emplace(id, std::move(attachment));
      text_pool_.Post([this, id, hello = std::move(hello)]() mutable {
        ModelOrError model = FindOrLoadModel(hello);
        Post([this, id, hello = std::move(hello), model = std::move(model)] {
          AcceptOrRefuse(id, hello, model);
        });
      });
    });
    return id;
  }

  void DeliverReport(WorkerId id, v1::Report report) {
    Post([this, id, report = std::move(report), arrived = Now()]() mutable {
      const auto found = attachments_.find(id);
      if (found == attachments_.end()) return;
      if (found->second.model.has_value()) {
        ApplyReport(id, report, /*is_late=*/Now() - arrived > kMaxReportDelay);
      } else {
        found->second.early_reports.push_back(std::move(report));
      }
    });
  }

  void DeliverPong(WorkerId id) {
    Post([this, id] {
      const auto found = attachments_.find(id);
      if (found == attachments_.end() || !found->second.model.has_value()) return;
      coordinator_.ApplyPong(id, Now());
    });
  }

  void DetachWorker(WorkerId id, absl::Status cause) {
    Post([this, id, cause = std::move(cause)] {
      if (attachments_.contains(id)) Detach(id, cause);
    });
  }

 private:
  enum class Phase : uint8_t { kServing, kFinishing, kAborted };

  struct Attachment {
    std::string address;
    // From its Hello.
    std::string worker_id;
    std::shared_ptr<WorkerChannel> channel;
    // The name of its model, once that has loaded and the worker serves.
    std::optional<std::string> model;
    // Those that came before then: its cache, and the load that other routers put on it.
    std::vector<v1::Report> early_reports;
    std::vector<Callback<v1::DrainResponse>> drain_callbacks;
  };

  Arrival Arrive(Delivery delivery, std::string request_id) {
    const RequestId id = next_id_++;
    auto buffer = std::make_shared<OutputBuffer>(options_.max_stream_buffer_bytes, [this, id] {
      Post([this, id] { coordinator_.Cancel(id, Now()); });
    });
    return {.id = id,
            .time = Now(),
            .delivery = delivery,
            .buffer = std::move(buffer),
            .request_id = std::move(request_id)};
  }

  // Runs `event` on the loop.
  template <typename Event>
  void Post(Event event) {
    loop_.Post([this, event = std::move(event)]() mutable {
      event();
      Settle();
    });
  }

  // Follows each event and deadline. Whoever hears of a change finds ready(), the model list and
  // the metrics up to date.
  void Settle() {
    for (const auto& [id, cause] : coordinator_.Decide(Now())) DropSilent(id, cause);
    int num_serving = 0;
    for (auto& [model, open] : models_) {
      const PoolStats stats = coordinator_.dispatcher().stats(model);
      num_serving += stats.num_serving;
      if (std::exchange(open, stats.open) != stats.open) registry_.SetOpen(model, open);
    }
    workers_changed_ |= num_serving_.exchange(num_serving) != num_serving;

    coordinator_.Announce();
    if (std::exchange(workers_changed_, false) && options_.on_workers_changed) {
      options_.on_workers_changed(num_serving);
    }
    if (!idle_callbacks_.empty() && coordinator_.idle()) {
      for (auto& on_idle : std::exchange(idle_callbacks_, {})) std::move(on_idle)();
    }
    if (const std::optional<TimePoint> deadline = coordinator_.dispatcher().next_deadline()) {
      loop_.SetAlarm(*deadline, [this] { Settle(); });
    }
  }

  template <typename Request>
  void Admit(Arrival arrival, Request request) {
    ModelOrError found = registry_.Find(request.model());
    if (phase_ != Phase::kServing) {
      return coordinator_.Reject(arrival, found.ok() ? (*found)->name() : "", ShuttingDown(),
                                 Now());
    }
    if (!found.ok()) return coordinator_.Reject(arrival, "", found.status(), Now());
    if (!coordinator_.Admit(arrival, **found, Now())) return;

    std::vector<HashScheme> schemes = coordinator_.dispatcher().HashSchemes((*found)->name());
    ChosenAdapter adapter = {.digest = registry_.FindAdapterDigest(request.model())};
    if (!adapter.digest.empty()) adapter.name = request.model();
    text_pool_.Post([this, arrival = std::move(arrival), model = *std::move(found),
                     adapter = std::move(adapter), request = std::move(request),
                     schemes = std::move(schemes)]() mutable {
      absl::StatusOr<PreparedRequest> prepared = absl::CancelledError();
      if (!arrival.buffer->cancelled()) {
        prepared = Preparer(*model, options_.escape_special_tokens, std::move(adapter))
                       .Prepare(request, arrival.delivery);
      }
      if (prepared.ok()) {
        for (PreparedPrompt& prompt : prepared->prompts) {
          for (const HashScheme& scheme : schemes) prompt.job.hashed_prompt.Hashes(scheme);
        }
      }
      Post([this, arrival = std::move(arrival), model = std::move(model),
            prepared = std::move(prepared)]() mutable {
        if (*registry_.Find(model->name()) != model) prepared = ModelReplaced();
        if (phase_ == Phase::kAborted) prepared = ShuttingDown();
        coordinator_.Start(std::move(arrival), std::move(model), std::move(prepared), Now());
      });
    });
  }

  // Writing to clients is most of the loop's work. So when it falls behind, it first reads all the
  // reports that are queued, and each stream's tokens from those share one write.
  void ApplyReport(WorkerId id, const v1::Report& report, bool is_late) {
    coordinator_.ApplyReport(id, report, Now());
    adapters_.ApplyReport(id, report);
    if (catching_up_) return;
    if (!is_late) return coordinator_.PublishDeltas(Now());
    catching_up_ = true;
    Post([this] {
      catching_up_ = false;
      coordinator_.PublishDeltas(Now());
    });
  }

  // On the text pool.
  ModelOrError FindOrLoadModel(const v1::Hello& hello) const {
    ABSL_RETURN_IF_ERROR(CheckSizes(hello));
    ModelOrError known = registry_.Find(hello.model().name());
    if (known.ok() && (*known)->CheckSameCard(hello.model()).ok()) return known;
    return ServedModel::Load(hello.model());
  }

  void AcceptOrRefuse(WorkerId id, const v1::Hello& hello, const ModelOrError& model) {
    const auto found = attachments_.find(id);
    // It left while its model was loading.
    if (found == attachments_.end()) return;
    Attachment& attachment = found->second;

    const std::string& name = hello.model().name();
    const ModelOrError previous = registry_.Find(name);
    const absl::Status status = model.ok() ? registry_.AddWorker(*model) : model.status();
    if (!status.ok()) {
      attachment.channel->Refuse(status);
      if (options_.on_worker_refused) options_.on_worker_refused(attachment.address, status);
      attachments_.erase(found);
      return;
    }
    // Their tokens may mean something else to the new one.
    if (previous.ok() && *previous != *registry_.Find(name)) {
      coordinator_.FailRequests(name, ModelReplaced(), Now());
    }
    attachment.model = name;
    models_.try_emplace(name, false);
    coordinator_.AddWorker(id, attachment.address, hello, *registry_.Find(name), attachment.channel,
                           Now());
    adapters_.AddWorker(id, attachment.address, hello, attachment.channel);
    for (const v1::Report& report : std::exchange(attachment.early_reports, {})) {
      ApplyReport(id, report, /*is_late=*/false);
    }
    LOG(INFO) << "Worker " << attachment.address << " serves " << name;
    workers_changed_ = true;
  }

  void Detach(WorkerId id, const absl::Status& cause) {
    Attachment attachment = std::move(attachments_.extract(id).mapped());
    if (!attachment.model.has_value()) return;
    const std::string message =
        absl::StrCat("worker ", attachment.address, " was lost: ", cause.message());
    coordinator_.RemoveWorker(id, absl::UnavailableError(message), Now());
    registry_.RemoveWorker(*attachment.model);
    adapters_.RemoveWorker(id);
    workers_changed_ = true;
    if (attachment.drain_callbacks.empty()) return;

    Settle();
    v1::DrainResponse response;
    response.set_worker_id(attachment.worker_id);
    EndDrains(attachment, response);
  }

  // The coordinator has removed it already.
  void DropSilent(WorkerId id, const absl::Status& cause) {
    Attachment attachment = std::move(attachments_.extract(id).mapped());
    registry_.RemoveWorker(*attachment.model);
    adapters_.RemoveWorker(id);
    workers_changed_ = true;
    attachment.channel->Drop(cause);
    if (options_.on_worker_silent) options_.on_worker_silent(attachment.address);
    EndDrains(attachment, absl::UnavailableError(absl::StrCat("worker ", attachment.address,
                                                              " did not exit: ", cause.message())));
  }

  static void EndDrains(Attachment& attachment, const absl::StatusOr<v1::DrainResponse>& result) {
    for (auto& done : std::exchange(attachment.drain_callbacks, {})) std::move(done)(result);
  }

  const RouterOptions options_;
  ModelRegistry registry_;
  // For requests and workers alike.
  std::atomic<uint64_t> next_id_ = 1;
  // Workers that are not draining. Only the loop changes it.
  std::atomic<int> num_serving_ = 0;
  // Set as shutdown is asked for, which is before the loop gets to it.
  std::atomic<bool> leaving_ = false;

  // The loop's own.
  Coordinator coordinator_;
  AdapterCatalog adapters_;
  std::map<WorkerId, Attachment> attachments_;
  // All that have had a worker, and whether the registry has them as open.
  std::map<std::string, bool> models_;
  bool workers_changed_ = false;
  bool catching_up_ = false;  // A task that publishes deltas is queued.
  Phase phase_ = Phase::kServing;
  std::vector<absl::AnyInvocable<void() &&>> idle_callbacks_;

  // Last, and in this order, since their tasks use the members above them.
  TaskQueue loop_;
  TaskQueue text_pool_;
};

Router::Router(RouterOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}

Router::~Router() = default;

Generation Router::Generate(v1::GenerateRequest request, Delivery delivery,
                            std::string request_id) {
  return impl_->Generate(std::move(request), delivery, std::move(request_id));
}

Generation Router::Chat(v1::ChatRequest request, Delivery delivery, std::string request_id) {
  return impl_->Generate(std::move(request), delivery, std::move(request_id));
}

void Router::CountRejection(absl::StatusCode code, std::string request_id) {
  impl_->CountRejection(code, std::move(request_id));
}

void Router::Tokenize(v1::TokenizeRequest request, Callback<v1::TokenizeResponse> done) {
  impl_->Answer<v1::TokenizeRequest, v1::TokenizeResponse>(std::move(request), std::move(done));
}

void Router::Detokenize(v1::DetokenizeRequest request, Callback<v1::DetokenizeResponse> done) {
  impl_->Answer<v1::DetokenizeRequest, v1::DetokenizeResponse>(std::move(request), std::move(done));
}

v1::ListModelsResponse Router::ListModels() const { return impl_->registry().List(); }

ModelOrError Router::FindModel(std::string_view name) const { return impl_->registry().Find(name); }

bool Router::ready() const { return impl_->ready(); }

void Router::GetStatus(Callback<v1::ClusterStatus> done) { impl_->GetStatus(std::move(done)); }

void Router::Drain(v1::DrainRequest request, Callback<v1::DrainResponse> done) {
  impl_->Drain(std::move(*request.mutable_worker()), std::move(done));
}

void Router::LoadAdapter(v1::LoadAdapterRequest request, Callback<v1::AdapterResponse> done) {
  impl_->ChangeAdapters(&AdapterCatalog::Load, std::move(request), std::move(done));
}

void Router::UnloadAdapter(v1::UnloadAdapterRequest request, Callback<v1::AdapterResponse> done) {
  impl_->ChangeAdapters(&AdapterCatalog::Unload, std::move(request), std::move(done));
}

void Router::BeginShutdown(absl::AnyInvocable<void() &&> on_idle) {
  impl_->BeginShutdown(std::move(on_idle));
}

void Router::AbortRequests() { impl_->AbortRequests(); }

WorkerId Router::AttachWorker(std::string address, v1::Hello hello,
                              std::shared_ptr<WorkerChannel> channel) {
  return impl_->AttachWorker(std::move(address), std::move(hello), std::move(channel));
}

void Router::DeliverReport(WorkerId worker, v1::Report report) {
  impl_->DeliverReport(worker, std::move(report));
}

void Router::DeliverPong(WorkerId worker) { impl_->DeliverPong(worker); }

void Router::DetachWorker(WorkerId worker, absl::Status cause) {
  impl_->DetachWorker(worker, std::move(cause));
}

}  // namespace baton
