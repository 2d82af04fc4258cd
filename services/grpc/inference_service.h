// The public baton.v1.Inference service, as a thin layer over the router.
#pragma once

#include <memory>
#include <string_view>

namespace grpc {
class Service;
}  // namespace grpc

namespace baton {

class Router;

// For GrpcServer::Start. `router` must outlive the server.
std::shared_ptr<grpc::Service> MakeInferenceService(Router& router);

// `method` is "/SERVICE/METHOD".
bool IsGenerationMethod(std::string_view method);

}  // namespace baton
