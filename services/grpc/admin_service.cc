#include "services/grpc/admin_service.h"

#include <atomic>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "baton/v1/admin.grpc.pb.h"
#include "grpcpp/grpcpp.h"
#include "router/router.h"
#include "services/grpc/channel.h"

namespace baton {
namespace {

// Ends with the router's answer or with the call's cancellation, whichever comes first. A drain may
// outlast its caller, and must not hold up the server's shutdown.
class AnswerReactor final : public grpc::ServerUnaryReactor {
 public:
  template <typename Response>
  Router::Callback<Response> AnswerInto(Response* response) {
    return [this, response, finished = finished_](absl::StatusOr<Response> result) {
      if (finished->exchange(true)) return;
      const grpc::Status status = ToGrpcStatus(result.status());
      if (result.ok()) *response = *std::move(result);
      Finish(status);
    };
  }

  void OnCancel() override {
    if (!finished_->exchange(true)) Finish(grpc::Status::CANCELLED);
  }
  void OnDone() override { delete this; }

 private:
  const std::shared_ptr<std::atomic<bool>> finished_ = std::make_shared<std::atomic<bool>>(false);
};

class AdminService final : public v1::Admin::CallbackService {
 public:
  explicit AdminService(Router& router) : router_(router) {}

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext*, const v1::GetStatusRequest*,
                                      v1::ClusterStatus* response) override {
    auto* reactor = new AnswerReactor;
    router_.GetStatus(reactor->AnswerInto(response));
    return reactor;
  }

  grpc::ServerUnaryReactor* Drain(grpc::CallbackServerContext*, const v1::DrainRequest* request,
                                  v1::DrainResponse* response) override {
    auto* reactor = new AnswerReactor;
    router_.Drain(*request, reactor->AnswerInto(response));
    return reactor;
  }

  grpc::ServerUnaryReactor* LoadAdapter(grpc::CallbackServerContext*,
                                        const v1::LoadAdapterRequest* request,
                                        v1::AdapterResponse* response) override {
    auto* reactor = new AnswerReactor;
    router_.LoadAdapter(*request, reactor->AnswerInto(response));
    return reactor;
  }

  grpc::ServerUnaryReactor* UnloadAdapter(grpc::CallbackServerContext*,
                                          const v1::UnloadAdapterRequest* request,
                                          v1::AdapterResponse* response) override {
    auto* reactor = new AnswerReactor;
    router_.UnloadAdapter(*request, reactor->AnswerInto(response));
    return reactor;
  }

 private:
  Router& router_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeAdminService(Router& router) {
  return std::make_shared<AdminService>(router);
}

}  // namespace baton
