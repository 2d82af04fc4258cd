// An HTTP/1.1 server with a route table. A handler answers at once, or returns a PendingResponse
// to answer later or to stream. HttpServer's methods may be called from any thread but its own.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace baton {

class Gate;
class TlsCredentials;

struct HttpRequest {
  // Percent-decoded, without the query.
  std::string path;
  std::string body;
  // Makes the server poll this request's PendingResponse. A copy may be called from any thread and
  // at any time, also after the server is gone. It never blocks on I/O.
  std::function<void()> wake;
  // The response has it in X-Request-Id.
  std::string id;
};

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  // Further header fields. They are sent as they are, so they must not hold a client's text.
  std::vector<std::pair<std::string, std::string>> headers;
};

// A response that is not ready yet. The server destroys it when it is complete, or as soon as the
// client is gone: the destructor is the place to cancel work.
class PendingResponse {
 public:
  virtual ~PendingResponse() = default;

  // Appends what is ready to `response.body`, and returns whether the response is complete. Status
  // and headers go out with the first bytes, and may be changed until then.
  //
  // Called once at the start and then after each HttpRequest::wake, but not before the socket has
  // taken the earlier bytes. So a slow client gets fewer, larger polls, and nothing queues up here.
  virtual bool Poll(HttpResponse& response) = 0;
};

using HttpReply = std::variant<HttpResponse, std::unique_ptr<PendingResponse>>;

struct HttpRoute {
  // "GET" also answers HEAD.
  std::string method;
  // An exact path, or a prefix followed by "*".
  std::string path;
  // Runs on the server's threads, several calls at once. It must not wait.
  std::function<HttpReply(const HttpRequest&)> handler;
};

struct HttpServerOptions {
  // An address or a host name.
  std::string host = "127.0.0.1";
  // 0 picks a free port.
  int port = 8000;
  int threads = 2;
  // Further connections get 503.
  int max_connections = 8192;
  // The request line and headers; more gets 431.
  size_t max_header_bytes = size_t{32} << 10;
  // More gets 413.
  size_t max_body_bytes = size_t{16} << 20;
  // A connection with no request for this long is closed. Longer than the 60 s of common load
  // balancers, which would otherwise reuse a connection just as it closes.
  absl::Duration idle_timeout = absl::Seconds(75);
  // From a request's first byte to its last; longer gets 408.
  absl::Duration read_timeout = absl::Seconds(60);
  // A client that takes no byte of its response for this long is disconnected.
  absl::Duration write_timeout = absl::Seconds(60);
  // Null is plain HTTP. With TLS, the process must ignore SIGPIPE.
  std::shared_ptr<const TlsCredentials> tls;
  // Sees each request before its body is read, and before any route, and gives each response its
  // CORS headers. Null lets all through.
  std::shared_ptr<const Gate> gate;
};

class HttpServer {
 public:
  // Listens, and serves `routes` until Shutdown. What the handlers refer to must outlive the
  // server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(HttpServerOptions options,
                                                           std::vector<HttpRoute> routes);

  // Shuts down with no grace.
  virtual ~HttpServer() = default;

  // The port that was bound.
  virtual int port() const = 0;

  // Stops accepting, gives responses under way `grace` to finish, closes every connection and joins
  // the threads. Later calls do nothing.
  virtual void Shutdown(absl::Duration grace) = 0;
};

}  // namespace baton
