// The router's threads. One, the loop, owns all that changes; the others post events to it, one per
// request and one per worker step. Slow work goes from the loop to the text pool and back.
#include "router/router.h"

#include <atomic>
#include <chrono>
#include <map>
#include <optional>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "router/active_request.h"
#include "router/coordinator.h"
#include "router/model_registry.h"
#include "router/output_buffer.h"
#include "router/prepare.h"
#include "router/served_model.h"
#include "router/task_queue.h"

namespace baton {
namespace {

using ModelOrError = absl::StatusOr<std::shared_ptr<const ServedModel>>;

TimePoint Now() { return std::chrono::steady_clock::now(); }

}  // namespace

class Router::Impl {
 public:
  explicit Impl(RouterOptions options)
      : options_(std::move(options)),
        coordinator_(options_),
        loop_("baton-router", 1),
        text_pool_("baton-text", options_.num_text_threads) {}

  ~Impl() {
    Post([this] {
      const absl::Status status = absl::UnavailableError("the router is shutting down");
      while (!attachments_.empty()) Remove(attachments_.begin()->first, status);
    });
    // With no worker left the loop admits nothing, so it gives the pool no more work. The members'
    // destructors then drain the pool, and after it the loop.
    loop_.WaitUntilIdle();
  }

  const ModelRegistry& registry() const { return registry_; }

  template <typename Request>
  Generation Generate(Request request, Delivery delivery) {
    const RequestId id = next_id_++;
    auto buffer = std::make_shared<OutputBuffer>(options_.max_stream_buffer_bytes, [this, id] {
      Post([this, id] { coordinator_.Cancel(id, Now()); });
    });
    Arrival arrival{.id = id, .time = Now(), .delivery = delivery, .buffer = buffer};
    Post([this, arrival = std::move(arrival), request = std::move(request)]() mutable {
      Admit(std::move(arrival), std::move(request));
    });
    return Generation(std::move(buffer));
  }

  template <typename Request, typename Response>
  void Answer(Request request, Callback<Response> done) {
    ModelOrError model = registry_.Find(request.model());
    if (!model.ok()) return std::move(done)(model.status());
    if (text_pool_.backlog() - options_.num_text_threads > options_.max_queued_requests) {
      return std::move(done)(
          absl::ResourceExhaustedError("the tokenizer's queue is full; try again later"));
    }
    text_pool_.Post([this, model = *std::move(model), request = std::move(request),
                     done = std::move(done)]() mutable {
      std::move(done)(Preparer(*model, options_.escape_special_tokens).Answer(request));
    });
  }

  WorkerId AttachWorker(std::string address, v1::Hello hello,
                        std::shared_ptr<WorkerChannel> channel) {
    const WorkerId id = next_id_++;
    Attachment attachment{.address = std::move(address), .channel = std::move(channel)};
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
    Post([this, id, report = std::move(report)]() mutable {
      const auto found = attachments_.find(id);
      if (found == attachments_.end()) return;
      if (found->second.model.has_value()) {
        coordinator_.ApplyReport(id, report, Now());
      } else {
        found->second.early_report = std::move(report);
      }
    });
  }

  void DetachWorker(WorkerId id, absl::Status cause) {
    Post([this, id, cause = std::move(cause)] {
      const auto found = attachments_.find(id);
      if (found == attachments_.end()) return;
      const std::string message =
          absl::StrCat("worker ", found->second.address, " was lost: ", cause.message());
      if (Remove(id, absl::UnavailableError(message))) NotifyWorkersChanged();
    });
  }

 private:
  struct Attachment {
    std::string address;
    std::shared_ptr<WorkerChannel> channel;
    // The name of its model, once that has loaded and the worker serves.
    std::optional<std::string> model;
    // The last that came before then: the load that other routers put on it.
    v1::Report early_report;
  };

  // Runs `event` on the loop.
  template <typename Event>
  void Post(Event event) {
    loop_.Post([this, event = std::move(event)]() mutable {
      event();
      coordinator_.Settle(Now());
    });
  }

  template <typename Request>
  void Admit(Arrival arrival, Request request) {
    ModelOrError found = registry_.Find(request.model());
    if (!found.ok()) return coordinator_.Reject(arrival, found.status(), Now());
    if (!coordinator_.Admit(arrival, **found, Now())) return;

    text_pool_.Post([this, arrival = std::move(arrival), model = *std::move(found),
                     request = std::move(request)]() mutable {
      absl::StatusOr<PreparedRequest> prepared = absl::CancelledError();
      if (!arrival.buffer->cancelled()) {
        prepared = Preparer(*model, options_.escape_special_tokens).Prepare(request);
      }
      Post([this, arrival = std::move(arrival), model = std::move(model),
            prepared = std::move(prepared)]() mutable {
        if (*registry_.Find(model->name()) != model) {
          prepared = absl::UnavailableError("the model was replaced while the request waited");
        }
        coordinator_.Start(std::move(arrival), std::move(model), std::move(prepared), Now());
      });
    });
  }

  // On the text pool.
  ModelOrError FindOrLoadModel(const v1::Hello& hello) const {
    if (hello.max_num_seqs() < 1) {
      return absl::InvalidArgumentError(absl::StrCat("max_num_seqs is ", hello.max_num_seqs()));
    }
    ModelOrError known = registry_.Find(hello.model().name());
    if (known.ok() && (*known)->CheckSameCard(hello.model()).ok()) return known;
    return ServedModel::Load(hello.model());
  }

  void AcceptOrRefuse(WorkerId id, const v1::Hello& hello, const ModelOrError& model) {
    const auto found = attachments_.find(id);
    // It left while its model was loading.
    if (found == attachments_.end()) return;
    Attachment& attachment = found->second;

    const absl::Status status = model.ok() ? registry_.AddWorker(*model) : model.status();
    if (!status.ok()) {
      attachment.channel->Refuse(status);
      if (options_.on_worker_refused) options_.on_worker_refused(attachment.address, status);
      attachments_.erase(found);
      return;
    }
    attachment.model = hello.model().name();
    coordinator_.AddWorker(id, hello, attachment.channel);
    coordinator_.ApplyReport(id, attachment.early_report, Now());
    LOG(INFO) << "Worker " << attachment.address << " serves " << *attachment.model;
    NotifyWorkersChanged();
  }

  // Returns whether the worker was serving.
  bool Remove(WorkerId id, const absl::Status& status) {
    const std::optional<std::string> model = attachments_.extract(id).mapped().model;
    if (!model.has_value()) return false;
    registry_.RemoveWorker(*model);
    coordinator_.RemoveWorker(id, status);
    return true;
  }

  void NotifyWorkersChanged() {
    // Whoever hears of it finds the metrics up to date.
    coordinator_.Settle(Now());
    if (options_.on_workers_changed) options_.on_workers_changed(registry_.num_workers());
  }

  const RouterOptions options_;
  ModelRegistry registry_;
  // For requests and workers alike.
  std::atomic<uint64_t> next_id_ = 1;

  // The loop's own.
  Coordinator coordinator_;
  std::map<WorkerId, Attachment> attachments_;

  // Last, and in this order, since their tasks use the members above them.
  TaskQueue loop_;
  TaskQueue text_pool_;
};

Router::Router(RouterOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}

Router::~Router() = default;

Generation Router::Generate(v1::GenerateRequest request, Delivery delivery) {
  return impl_->Generate(std::move(request), delivery);
}

Generation Router::Chat(v1::ChatRequest request, Delivery delivery) {
  return impl_->Generate(std::move(request), delivery);
}

void Router::Tokenize(v1::TokenizeRequest request, Callback<v1::TokenizeResponse> done) {
  impl_->Answer<v1::TokenizeRequest, v1::TokenizeResponse>(std::move(request), std::move(done));
}

void Router::Detokenize(v1::DetokenizeRequest request, Callback<v1::DetokenizeResponse> done) {
  impl_->Answer<v1::DetokenizeRequest, v1::DetokenizeResponse>(std::move(request), std::move(done));
}

v1::ListModelsResponse Router::ListModels() const { return impl_->registry().List(); }

bool Router::ready() const { return impl_->registry().num_workers() > 0; }

WorkerId Router::AttachWorker(std::string address, v1::Hello hello,
                              std::shared_ptr<WorkerChannel> channel) {
  return impl_->AttachWorker(std::move(address), std::move(hello), std::move(channel));
}

void Router::DeliverReport(WorkerId worker, v1::Report report) {
  impl_->DeliverReport(worker, std::move(report));
}

void Router::DetachWorker(WorkerId worker, absl::Status cause) {
  impl_->DetachWorker(worker, std::move(cause));
}

}  // namespace baton
