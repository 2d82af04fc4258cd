// The baton.v1.Admin service, as a thin layer over the router.
#pragma once

#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace baton {

class Router;

// For GrpcServer::Start. `router` must outlive the server.
std::shared_ptr<grpc::Service> MakeAdminService(Router& router);

}  // namespace baton
