// How a router's callback reaches the connection that waits for it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "router/router.h"
#include "services/http/errors.h"
#include "services/http/server.h"

namespace baton {

// Carries one result at a time from a router callback to the connection, which may be gone by then.
// Safe from any thread.
template <typename T>
class ResultSlot : public std::enable_shared_from_this<ResultSlot<T>> {
 public:
  explicit ResultSlot(const HttpRequest& request) : wake_(request.wake) {}

  Router::Callback<T> Sender() {
    return [self = this->shared_from_this()](absl::StatusOr<T> result) {
      {
        const std::scoped_lock lock(self->mutex_);
        self->result_ = std::move(result);
      }
      self->wake_();
    };
  }

  std::optional<absl::StatusOr<T>> Take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(result_, std::nullopt);
  }

 private:
  const std::function<void()> wake_;
  std::mutex mutex_;
  std::optional<absl::StatusOr<T>> result_;
};

// Gives a response the head of a stream of server-sent events.
inline void MakeEventStream(HttpResponse& response) {
  response.content_type = "text/event-stream; charset=utf-8";
  // The second keeps nginx from holding events back.
  response.headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}};
}

// The response to a call that has one result.
template <typename Response>
class PendingCall final : public PendingResponse {
 public:
  using ToJson = std::string (*)(const Response&);

  PendingCall(const HttpRequest& request, ToJson to_json)
      : slot_(std::make_shared<ResultSlot<Response>>(request)), to_json_(to_json) {}

  Router::Callback<Response> Sender() { return slot_->Sender(); }

  bool Poll(HttpResponse& response) override {
    const std::optional<absl::StatusOr<Response>> result = slot_->Take();
    if (!result) return false;
    response =
        result->ok() ? HttpResponse{.body = to_json_(**result)} : ErrorResponse(result->status());
    return true;
  }

 private:
  const std::shared_ptr<ResultSlot<Response>> slot_;
  const ToJson to_json_;
};

// A route that is one call of the router.
template <typename Request, typename Response>
HttpRoute CallRoute(std::string path, Router& router,
                    absl::StatusOr<Request> (*parse)(std::string_view),
                    void (Router::*start)(Request, Router::Callback<Response>),
                    typename PendingCall<Response>::ToJson to_json) {
  return {"POST", std::move(path),
          [&router, parse, start, to_json](const HttpRequest& request) -> HttpReply {
            absl::StatusOr<Request> message = parse(request.body);
            if (!message.ok()) return ErrorResponse(message.status());
            auto pending = std::make_unique<PendingCall<Response>>(request, to_json);
            (router.*start)(*std::move(message), pending->Sender());
            return pending;
          }};
}

}  // namespace baton
