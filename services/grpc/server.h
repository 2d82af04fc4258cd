// A gRPC server with the standard health and reflection services, for router and worker alike. Safe
// from any thread.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace baton {

class Gate;
class TlsCredentials;

struct GrpcServerOptions {
  // A name, or an IPv4 or IPv6 address.
  std::string host = "127.0.0.1";
  // 0 picks a free one.
  int port = 0;
  // The largest message that a client may send.
  int max_request_bytes = 64 << 20;
  // A connection with no call for this long is told to go. A client connects again by itself.
  int idle_timeout_ms = 300'000;
  // Null is plaintext.
  std::shared_ptr<TlsCredentials> tls;
  // Null lets every call through.
  std::shared_ptr<const Gate> gate;
};

class GrpcServer {
 public:
  // Listens, or fails naming the address, as when its port is taken. Health starts as NOT_SERVING.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      const GrpcServerOptions& options, std::vector<std::shared_ptr<grpc::Service>> services);

  // Shuts down with no grace.
  ~GrpcServer();

  // The port that was bound.
  int port() const { return port_; }

  // Sets the health of the server as a whole ("") and of each of its services by name.
  void SetServing(bool serving);

  // Refuses new calls, cancels those still open after `grace`, and waits until all have ended.
  void Shutdown(std::chrono::milliseconds grace);

 private:
  GrpcServer(std::vector<std::shared_ptr<grpc::Service>> services,
             std::unique_ptr<grpc::Server> server, int port);

  std::vector<std::shared_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
  int port_;
};

}  // namespace baton
