#include "services/grpc/server.h"

#include <mutex>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "grpc/health/v1/health.pb.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/impl/server_builder_option.h"
#include "grpcpp/impl/server_builder_plugin.h"
#include "grpcpp/impl/server_initializer.h"
#include "services/grpc/address.h"
#include "services/grpc/credentials.h"
#include "services/grpc/keepalive.h"

namespace baton {
namespace {

constexpr int kMaxPort = 65535;
// Finds a peer that vanished without closing, so that its work is cancelled.
constexpr int kKeepaliveMs = 20'000;
// How often a client may ping; well under what a Dialer's channel does.
constexpr int kShortestPingIntervalMs = 1000;
// As many as over HTTP. Further ones are closed at once.
constexpr int kMaxConnections = 8192;

// Learns the names of a server's services, which gRPC tells only to a plugin.
class NameCollector final : public grpc::ServerBuilderPlugin {
 public:
  explicit NameCollector(std::vector<std::string>& names) : names_(names) {}

  std::string name() override { return "baton_name_collector"; }
  void InitServer(grpc::ServerInitializer*) override {}
  void Finish(grpc::ServerInitializer* server) override { names_ = *server->GetServiceList(); }
  void ChangeArguments(const std::string&, void*) override {}

 private:
  std::vector<std::string>& names_;
};

class CollectNames final : public grpc::ServerBuilderOption {
 public:
  explicit CollectNames(std::vector<std::string>& names) : names_(names) {}

  void UpdateArguments(grpc::ChannelArguments*) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->push_back(std::make_unique<NameCollector>(names_));
  }

 private:
  std::vector<std::string>& names_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    const GrpcServerOptions& options, std::vector<std::shared_ptr<grpc::Service>> services) {
  const std::string address = JoinHostPort(options.host, options.port);
  if (options.host.empty() || options.port < 0 || options.port > kMaxPort) {
    return absl::InvalidArgumentError(absl::StrCat("\"", address, "\" is no host and port"));
  }
  static std::once_flag once;
  std::call_once(once, [] {
    grpc::EnableDefaultHealthCheckService(true);
    // Links in the descriptor that reflection gives out for the health service.
    std::ignore = grpc::health::v1::HealthCheckRequest::descriptor();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });

  int port = 0;
  std::vector<std::string> names;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, MakeServerCredentials(options.tls.get(), options.gate), &port);
  // With it, a second server would silently take some of the first one's connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  for (const auto& [name, value] : KeepaliveArguments(kKeepaliveMs)) {
    builder.AddChannelArgument(name, value);
  }
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kShortestPingIntervalMs);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, kMaxConnections);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, options.idle_timeout_ms);
  builder.SetMaxReceiveMessageSize(options.max_request_bytes);
  builder.SetOption(std::make_unique<CollectNames>(names));
  for (const auto& service : services) builder.RegisterService(service.get());

  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen for gRPC on ", address,
                     ": the port is in use or not permitted, or the host is not this machine"));
  }
  names.emplace_back();
  for (const std::string& name : names) {
    server->GetHealthCheckService()->SetServingStatus(name, false);
  }
  return std::unique_ptr<GrpcServer>(new GrpcServer(std::move(services), std::move(server), port));
}

GrpcServer::GrpcServer(std::vector<std::shared_ptr<grpc::Service>> services,
                       std::unique_ptr<grpc::Server> server, int port)
    : services_(std::move(services)), server_(std::move(server)), port_(port) {}

GrpcServer::~GrpcServer() { Shutdown(std::chrono::milliseconds(0)); }

void GrpcServer::SetServing(bool serving) {
  server_->GetHealthCheckService()->SetServingStatus(serving);
}

void GrpcServer::Shutdown(std::chrono::milliseconds grace) {
  // Tells those who watch the health, and makes later calls of SetServing do nothing.
  server_->GetHealthCheckService()->Shutdown();
  server_->Shutdown(std::chrono::system_clock::now() + grace);
}

}  // namespace baton
