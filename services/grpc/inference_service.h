// The public baton.v1.Inference service, as a thin layer over the router.
#pragma once

#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace baton {

class Router;

// For GrpcServer::Start. `router` must outlive the server.
std::shared_ptr<grpc::Service> MakeInferenceService(Router& router);

}  // namespace baton
