// The baton.v1.Worker service, as a thin layer over an engine. gRPC's threads only post to the
// engine, and the engine's thread never waits on a socket: reports that arise while a write is
// under way are merged into the next one.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace baton {

class Engine;

// Output that a router may leave unread, as serialized: about a million tokens without logprobs.
inline constexpr size_t kMaxUnreadReportBytes = size_t{16} << 20;

// For GrpcServer::Start. `engine` is called from any thread. It returns null while the model is
// loading, when routers get UNAVAILABLE, and after that an engine that outlives the server.
// A router that falls more than `max_unread_bytes` behind loses its stream and its sequences.
std::shared_ptr<grpc::Service> MakeWorkerService(std::function<Engine*()> engine,
                                                 size_t max_unread_bytes = kMaxUnreadReportBytes);

}  // namespace baton
