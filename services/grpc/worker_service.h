// The baton.v1.Worker service, as a thin layer over an engine. gRPC's threads only post to the
// engine, and the engine's thread never waits on a socket: reports that arise while a write is
// under way are merged into the next one. Safe from any thread.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace baton {

class Engine;

struct WorkerServiceOptions {
  // A router that leaves more than this unread, as serialized, loses its stream and its sequences.
  // It is about a million tokens without logprobs. A stream's first report does not count.
  size_t max_unread_bytes = size_t{16} << 20;
  // Pings go unanswered while the engine has been at one step for this long.
  std::chrono::duration<double> stuck_after = std::chrono::seconds(120);
};

class WorkerService {
 public:
  explicit WorkerService(WorkerServiceOptions options = {});

  // For GrpcServer::Start.
  std::shared_ptr<grpc::Service> grpc_service() const;

  // Until then, routers get UNAVAILABLE. `engine` must outlive the server.
  void Open(Engine& engine);
  // Refuses new routers, and ends each stream once the reports so far have been written.
  void Close();

  int num_routers() const;

 private:
  class Impl;
  const std::shared_ptr<Impl> impl_;
};

}  // namespace baton
