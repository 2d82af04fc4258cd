// gRPC reports a passed deadline as a cancellation, so OnCancel honours both. A reactor deletes
// itself in OnDone, which gRPC calls only after Finish and after every other reaction has returned.
#include "services/grpc/inference_service.h"

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/strip.h"
#include "baton/v1/inference.grpc.pb.h"
#include "grpcpp/grpcpp.h"
#include "router/generation.h"
#include "router/router.h"
#include "services/grpc/channel.h"
#include "services/log/request_log.h"

namespace baton {
namespace {

template <typename Response>
Router::Callback<Response> FinishWith(grpc::ServerUnaryReactor* reactor, Response* response) {
  return [reactor, response](absl::StatusOr<Response> result) {
    const grpc::Status status = ToGrpcStatus(result.status());
    if (result.ok()) *response = *std::move(result);
    reactor->Finish(status);
  };
}

// Chooses the call's request id, and tells the client.
std::string Identify(grpc::CallbackServerContext& context) {
  const auto& metadata = context.client_metadata();
  const auto offered = metadata.find(kRequestIdHeader);
  std::string id = ChooseRequestId(
      offered == metadata.end() ? ""
                                : std::string_view(offered->second.data(), offered->second.size()));
  context.AddInitialMetadata(kRequestIdHeader, id);
  return id;
}

class WholeReactor final : public grpc::ServerUnaryReactor {
 public:
  WholeReactor(Generation generation, v1::Completion* response)
      : generation_(std::move(generation)) {
    generation_.Next(FinishWith(this, response));
  }

  void OnCancel() override { generation_.Cancel(); }
  void OnDone() override { delete this; }

 private:
  Generation generation_;
};

// Either a Next or a write is pending, never both, so a slow client's output waits in the router's
// bounded buffer and not in gRPC.
class StreamReactor final : public grpc::ServerWriteReactor<v1::Completion> {
 public:
  explicit StreamReactor(Generation generation) : generation_(std::move(generation)) { ReadNext(); }

  void OnWriteDone(bool ok) override {
    if (!ok) generation_.Cancel();
    ReadNext();
  }
  void OnCancel() override { generation_.Cancel(); }
  void OnDone() override { delete this; }

 private:
  void ReadNext() {
    generation_.Next([this](absl::StatusOr<v1::Completion> output) {
      if (!output.ok()) return Finish(ToGrpcStatus(output.status()));
      delta_ = *std::move(output);
      if (delta_.has_usage()) return StartWriteAndFinish(&delta_, {}, grpc::Status::OK);
      StartWrite(&delta_);
    });
  }

  Generation generation_;
  // gRPC reads it until the write is done.
  v1::Completion delta_;
};

class InferenceService final : public v1::Inference::CallbackService {
 public:
  explicit InferenceService(Router& router) : router_(router) {}

  grpc::ServerUnaryReactor* Generate(grpc::CallbackServerContext* context,
                                     const v1::GenerateRequest* request,
                                     v1::Completion* response) override {
    return new WholeReactor(router_.Generate(*request, Delivery::kWhole, Identify(*context)),
                            response);
  }

  grpc::ServerWriteReactor<v1::Completion>* GenerateStream(
      grpc::CallbackServerContext* context, const v1::GenerateRequest* request) override {
    return new StreamReactor(router_.Generate(*request, Delivery::kStream, Identify(*context)));
  }

  grpc::ServerUnaryReactor* Chat(grpc::CallbackServerContext* context,
                                 const v1::ChatRequest* request,
                                 v1::Completion* response) override {
    return new WholeReactor(router_.Chat(*request, Delivery::kWhole, Identify(*context)), response);
  }

  grpc::ServerWriteReactor<v1::Completion>* ChatStream(grpc::CallbackServerContext* context,
                                                       const v1::ChatRequest* request) override {
    return new StreamReactor(router_.Chat(*request, Delivery::kStream, Identify(*context)));
  }

  grpc::ServerUnaryReactor* Tokenize(grpc::CallbackServerContext* context,
                                     const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    router_.Tokenize(*request, FinishWith(reactor, response));
    return reactor;
  }

  grpc::ServerUnaryReactor* Detokenize(grpc::CallbackServerContext* context,
                                       const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    router_.Detokenize(*request, FinishWith(reactor, response));
    return reactor;
  }

  grpc::ServerUnaryReactor* ListModels(grpc::CallbackServerContext* context,
                                       const v1::ListModelsRequest*,
                                       v1::ListModelsResponse* response) override {
    *response = router_.ListModels();
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

 private:
  Router& router_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeInferenceService(Router& router) {
  return std::make_shared<InferenceService>(router);
}

bool IsGenerationMethod(std::string_view method) {
  absl::ConsumeSuffix(&method, "Stream");
  return method == "/baton.v1.Inference/Generate" || method == "/baton.v1.Inference/Chat";
}

}  // namespace baton
