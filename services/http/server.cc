// The only file that sees Asio and Beast. Beast parses requests; a response is a head and bytes.
//
// The threads share one io_context, so a handler that parses a large body holds up no connection
// but its own. Each connection is a coroutine on its own strand.
#include "services/http/server.h"

#include <fcntl.h>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/cancel_at.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <chrono>
#include <exception>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <thread>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/any_invocable.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "services/http/errors.h"
#include "services/http/framing.h"
#include "services/http/route_table.h"
#include "services/http/socket_stream.h"
#include "services/log/request_log.h"
#include "services/security/gate.h"

namespace baton {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;

using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Strand = asio::strand<asio::io_context::executor_type>;
using Socket = asio::basic_stream_socket<tcp, Strand>;
using Acceptor = asio::basic_socket_acceptor<tcp, Strand>;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Strand>;
using Parser = http::request_parser<http::string_body>;
template <typename T>
using Task = asio::awaitable<T, Strand>;

// What is kept of the requests that a client sends while it still waits for a response.
constexpr size_t kMaxPipelinedBytes = size_t{256} << 10;
constexpr absl::Duration kLingerTime = absl::Seconds(5);
constexpr std::chrono::milliseconds kAcceptRetryTime{50};

Clock::time_point After(absl::Duration duration) {
  return Clock::now() + absl::ToChronoMilliseconds(duration);
}

// A child process that inherited a socket would keep it open.
void CloseOnExec(int descriptor) { ::fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

// Lets any thread wake one coroutine. It refers to the io_context only while the coroutine waits,
// so it may outlive the server.
class Wakeup {
 public:
  void Notify() {
    const std::scoped_lock lock(mutex_);
    notified_ = true;
    if (resume_) std::exchange(resume_, nullptr)();
  }

  // Returns once Notify was called since the last return. It always yields to other connections.
  Task<void> Wait() {
    co_await asio::async_initiate<const asio::deferred_t&, void()>(
        [this](auto handler) {
          const std::scoped_lock lock(mutex_);
          resume_ = [handler = std::move(handler)]() mutable { asio::post(std::move(handler)); };
          if (notified_) std::exchange(resume_, nullptr)();
        },
        asio::deferred);
    const std::scoped_lock lock(mutex_);
    notified_ = false;
  }

 private:
  std::mutex mutex_;
  bool notified_ = false;
  absl::AnyInvocable<void()> resume_;
};

std::string_view ReasonOf(const HttpResponse& response) {
  return http::obsolete_reason(http::int_to_status(response.status));
}

Socket::wait_type EventFor(SocketStream::State state) {
  return state == SocketStream::State::kNeedsRoom ? Socket::wait_write : Socket::wait_read;
}

// Beast takes a body in an unknown encoding for plain bytes, or for the next request.
std::optional<HttpResponse> CheckEncodings(const Parser& parser) {
  const std::string_view transfer = parser.get()[http::field::transfer_encoding];
  if (!transfer.empty() && !absl::EqualsIgnoreCase(transfer, "chunked")) {
    return ErrorResponse(400, "the only Transfer-Encoding supported is chunked");
  }
  const std::string_view content = parser.get()[http::field::content_encoding];
  if (!content.empty() && !absl::EqualsIgnoreCase(content, "identity")) {
    return ErrorResponse(415, "Content-Encoding is not supported; send the body uncompressed");
  }
  return std::nullopt;
}

Framing FramingOf(const Parser::value_type& message) {
  return {.head_only = message.method() == http::verb::head,
          .can_chunk = message.version() >= 11,
          .keep_alive = message.keep_alive(),
          .request_id = ChooseRequestId(message[kRequestIdHeader])};
}

WebCaller WebCallerOf(const Parser::value_type& message) {
  return {.origin = message[http::field::origin],
          .host = message[http::field::host],
          .fetch_site = message["Sec-Fetch-Site"]};
}

// A browser asks with no key whether a page may send a request. Empty for any other request.
std::optional<HttpResponse> AnswerPreflight(const Parser::value_type& message, const Cors& cors) {
  const std::string_view method = message["Access-Control-Request-Method"];
  if (message.method() != http::verb::options || method.empty()) return std::nullopt;
  absl::StatusOr<HeaderFields> fields =
      cors.PreflightFields(WebCallerOf(message), method, message["Access-Control-Request-Headers"]);
  if (!fields.ok()) return ErrorResponse(fields.status());
  return HttpResponse{.content_type = "text/plain", .headers = *std::move(fields)};
}

bool ExpectsContinue(const Parser& parser) {
  return parser.is_header_done() && parser.get().version() >= 11 &&
         absl::EqualsIgnoreCase(parser.get()[http::field::expect], "100-continue");
}

// One client's socket. Everything here runs on its strand.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, const HttpServerOptions& options, const RouteTable& routes)
      : socket_(std::move(socket)),
        stream_(socket_.native_handle(), options.tls.get()),
        options_(options),
        routes_(routes) {
    // These fail only on a socket that is already dead, which the first read will show.
    error_code ignored;
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    std::ignore = socket_.non_blocking(true, ignored);
    CloseOnExec(socket_.native_handle());
  }

  Strand strand() { return socket_.get_executor(); }

  Task<void> Serve() {
    while (socket_.is_open() && !closing_) co_await ServeRequest();
    if (input_dropped_ || input_.size() > 0) co_await Linger();
  }

  // Answers without reading the rest of the request, and ends the connection.
  Task<void> Refuse(HttpResponse response, Framing framing = {}) {
    framing.keep_alive = false;
    co_await Send(std::move(response), std::move(framing));
    co_await Linger();
  }

  void CloseWhenIdle() {
    closing_ = true;
    if (idle_) Close();
  }

  // Also ends whatever the coroutine waits for.
  void Close() {
    stream_.Finish();
    error_code ignored;
    std::ignore = socket_.close(ignored);
    wakeup_->Notify();
  }

 private:
  Task<void> ServeRequest() {
    Parser parser;
    parser.header_limit(options_.max_header_bytes);
    parser.body_limit(options_.max_body_bytes);
    if (!co_await AwaitRequest()) co_return Close();
    const Clock::time_point deadline = After(options_.read_timeout);
    Framing framing;
    std::optional<HttpResponse> refusal;
    error_code error = co_await ReadUntil(&Parser::is_header_done, parser, deadline);
    if (!error) {
      framing = FramingOf(parser.get());
      refusal = CheckCaller(parser.get(), framing.request_id);
    }
    // Also after an error, such as a Content-Length over the limit.
    if (options_.gate != nullptr) {
      framing.cors_fields = options_.gate->cors().ResponseFields(parser.get()[http::field::origin]);
    }
    if (!error && !refusal) {
      error = co_await ReadUntil(&Parser::is_done, parser, deadline);
      if (!error) refusal = CheckEncodings(parser);
    }
    if (error) refusal = Explain(error);
    if (refusal) co_return co_await Refuse(*std::move(refusal), framing);
    if (error) co_return Close();

    HttpReply reply = Handle(parser.get(), framing.request_id);
    if (auto* response = std::get_if<HttpResponse>(&reply)) {
      co_await Send(std::move(*response), framing);
    } else {
      WatchForDisconnect();
      co_await SendPending(*std::get<std::unique_ptr<PendingResponse>>(reply), framing);
      StopWatching();
    }
  }

  // The answer to a request that is to reach no route.
  std::optional<HttpResponse> CheckCaller(const Parser::value_type& message,
                                          std::string_view id) const {
    if (options_.gate == nullptr) return std::nullopt;
    if (auto answer = AnswerPreflight(message, options_.gate->cors())) return answer;
    const Caller caller{.authorization = message[http::field::authorization],
                        .has_certificate = stream_.has_client_certificate(),
                        .request_id = id,
                        .web = WebCallerOf(message)};
    const absl::Status status = options_.gate->CheckHttp(PathOfTarget(message.target()), caller);
    return status.ok() ? std::nullopt : std::optional(ErrorResponse(status));
  }

  // The body is freed on return, not held while the response streams.
  HttpReply Handle(Parser::value_type& message, const std::string& id) {
    const HttpRequest request{.path = PathOfTarget(message.target()),
                              .body = std::move(message.body()),
                              .wake = [wakeup = wakeup_] { wakeup->Notify(); },
                              .id = id};
    return routes_.Handle(message.method_string(), request);
  }

  // Waits for the first byte of a request, and returns whether it came.
  Task<bool> AwaitRequest() {
    const Clock::time_point deadline = After(options_.idle_timeout);
    while (true) {
      // Some clients end a body with a line break that they did not count.
      const std::string_view input(static_cast<const char*>(input_.data().data()), input_.size());
      input_.consume(std::min(input.find_first_not_of("\r\n"), input.size()));
      if (input_.size() > 0) co_return true;
      idle_ = true;
      const error_code error = co_await ReadMore(deadline);
      idle_ = false;
      if (error) co_return false;
    }
  }

  Task<error_code> ReadUntil(bool (Parser::*is_done)() const, Parser& parser,
                             Clock::time_point deadline) {
    bool continued = false;
    while (!(parser.*is_done)()) {
      if (input_.size() > 0) {
        error_code error;
        input_.consume(parser.put(input_.data(), error));
        if (!error) continue;
        if (error != http::error::need_more) co_return error;
        // The parser's own limit does not cover a chunk's header.
        if (input_.size() > options_.max_header_bytes) co_return http::error::header_limit;
      }
      if (!continued && ExpectsContinue(parser)) {
        continued = true;
        co_await Write("HTTP/1.1 100 Continue\r\n\r\n");
      }
      if (const error_code error = co_await ReadMore(deadline)) co_return error;
    }
    co_return error_code();
  }

  // The reply to a request that could not be read, unless the client is gone.
  std::optional<HttpResponse> Explain(const error_code& error) const {
    if (error == http::error::body_limit) {
      return ErrorResponse(
          413, absl::StrCat("the request body is over ", options_.max_body_bytes, " bytes"));
    }
    if (error == http::error::header_limit) {
      return ErrorResponse(
          431, absl::StrCat("the request header is over ", options_.max_header_bytes, " bytes"));
    }
    if (error == asio::error::timed_out) {
      return ErrorResponse(408, absl::StrCat("the request did not arrive within ",
                                             absl::FormatDuration(options_.read_timeout)));
    }
    if (error.category() == make_error_code(http::error::need_more).category()) {
      return ErrorResponse(400, absl::StrCat("the request is not valid HTTP/1: ", error.message()));
    }
    return std::nullopt;
  }

  Task<void> Send(HttpResponse response, Framing framing) {
    DecideKeepAlive(framing);
    std::string wire = FormatHead(response, ReasonOf(response), framing, response.body.size());
    if (!framing.head_only) wire += response.body;
    co_await Write(wire);
  }

  Task<void> SendPending(PendingResponse& pending, Framing framing) {
    HttpResponse response;
    bool done = pending.Poll(response);
    while (!done && response.body.empty()) {
      co_await wakeup_->Wait();
      if (!socket_.is_open()) co_return;
      done = pending.Poll(response);
    }
    if (done) co_return co_await Send(std::move(response), framing);

    framing.keep_alive = framing.keep_alive && framing.can_chunk;
    DecideKeepAlive(framing);
    std::string wire = FormatHead(response, ReasonOf(response), framing, std::nullopt);
    while (true) {
      AppendStreamPart(response.body, done, framing, wire);
      co_await Write(wire);
      if (done || framing.head_only) co_return;
      wire.clear();
      response.body.clear();
      co_await wakeup_->Wait();
      if (!socket_.is_open()) co_return;
      done = pending.Poll(response);
    }
  }

  void DecideKeepAlive(Framing& framing) {
    closing_ = closing_ || !framing.keep_alive;
    framing.keep_alive = !closing_;
  }

  // Only a read shows that the client has closed, so the socket is read while a response is
  // pending.
  void WatchForDisconnect() {
    socket_.async_wait(read_event_,
                       [self = shared_from_this(), watch = watch_](const error_code& error) {
                         if (!error && watch == self->watch_) self->ReadWhileWatching();
                       });
  }

  void ReadWhileWatching() {
    const error_code error = ReadAvailable();
    if (error) return Close();
    if (input_dropped_ || input_.size() > kMaxPipelinedBytes) {
      input_.clear();
      input_dropped_ = true;
      closing_ = true;
    }
    WatchForDisconnect();
  }

  void StopWatching() {
    ++watch_;
    error_code ignored;
    std::ignore = socket_.cancel(ignored);
  }

  // Closing with input unread would reset the connection, and could take the response with it.
  Task<void> Linger() {
    stream_.EndWrites();
    error_code error;
    const Clock::time_point deadline = After(kLingerTime);
    while (!error) {
      input_.clear();
      error = co_await ReadMore(deadline);
    }
    Close();
  }

  // Waits for input and adds it to input_. It may add nothing.
  Task<error_code> ReadMore(Clock::time_point deadline) {
    const error_code error = co_await WaitFor(read_event_, deadline);
    co_return error ? error : ReadAvailable();
  }

  error_code ReadAvailable() {
    constexpr size_t kSize = SocketStream::kReadBytes;
    auto* const room = static_cast<char*>(input_.prepare(kSize).data());
    const auto [state, bytes] = stream_.Read(std::span<char, kSize>(room, kSize));
    input_.commit(bytes);
    read_event_ = EventFor(state);
    return state == SocketStream::State::kClosed ? asio::error::eof : error_code();
  }

  // Closes the socket on failure. While the client keeps up, this is one system call and no timer.
  Task<void> Write(std::string_view data) {
    while (!data.empty()) {
      const SocketStream::Result result = stream_.Write(data);
      data.remove_prefix(result.bytes);
      if (result.state == SocketStream::State::kOk) continue;
      if (result.state == SocketStream::State::kClosed) co_return Close();
      const error_code error =
          co_await WaitFor(EventFor(result.state), After(options_.write_timeout));
      if (error) co_return Close();
    }
  }

  Task<error_code> WaitFor(Socket::wait_type event, Clock::time_point deadline) {
    if (Clock::now() >= deadline) co_return asio::error::timed_out;
    const auto [error] = co_await socket_.async_wait(
        event, asio::cancel_at(deadline, asio::as_tuple(asio::deferred)));
    if (error == asio::error::operation_aborted && socket_.is_open()) {
      co_return asio::error::timed_out;
    }
    co_return error;
  }

  Socket socket_;
  SocketStream stream_;
  // What the next read waits for.
  Socket::wait_type read_event_ = Socket::wait_read;
  const HttpServerOptions& options_;
  const RouteTable& routes_;
  const std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  // Bytes that were read and not yet parsed.
  boost::beast::flat_buffer input_;
  // Tells the current disconnect watch from earlier ones whose handlers are still queued.
  uint64_t watch_ = 0;
  // Between requests.
  bool idle_ = false;
  // No further request will be read.
  bool closing_ = false;
  bool input_dropped_ = false;
};

// A failure such as std::bad_alloc costs one connection, not the process.
void LogFailure(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const std::exception& exception) {
    LOG(ERROR) << "An HTTP connection failed: " << exception.what();
  }
}

class AsioServer final : public HttpServer {
 public:
  AsioServer(HttpServerOptions options, std::vector<HttpRoute> routes)
      : options_(std::move(options)), routes_(std::move(routes)) {}

  ~AsioServer() override { AsioServer::Shutdown(absl::ZeroDuration()); }

  absl::Status Run() {
    try {
      Listen();
    } catch (const boost::system::system_error& failure) {
      return absl::UnavailableError(absl::StrCat("cannot listen for HTTP on ", options_.host, ":",
                                                 options_.port, ": ", failure.code().message()));
    }
    asio::co_spawn(acceptor_.get_executor(), Accept(), LogFailure);
    for (int i = 0; i < options_.threads; ++i) threads_.emplace_back([this] { io_.run(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  void Shutdown(absl::Duration grace) override {
    std::call_once(shutdown_once_, [&] {
      CloseEverything(grace);
      // The threads return when the last coroutine has.
      threads_.clear();
    });
  }

 private:
  void Listen() {
    const auto addresses =
        asio::ip::basic_resolver<tcp, Strand>(acceptor_.get_executor())
            .resolve(options_.host, absl::StrCat(options_.port), tcp::resolver::passive);
    // For a name with both kinds of address, such as localhost, IPv4 reaches more clients.
    tcp::endpoint endpoint = addresses.begin()->endpoint();
    for (const auto& address : addresses) {
      if (!endpoint.address().is_v4()) endpoint = address.endpoint();
    }
    acceptor_.open(endpoint.protocol());
    CloseOnExec(acceptor_.native_handle());
    acceptor_.set_option(Acceptor::reuse_address(true));
    acceptor_.bind(endpoint);
    acceptor_.listen();
    port_ = acceptor_.local_endpoint().port();
  }

  Task<void> Accept() {
    Timer pause(acceptor_.get_executor());
    while (acceptor_.is_open()) {
      auto [error, socket] =
          co_await acceptor_.async_accept(asio::make_strand(io_), asio::as_tuple(asio::deferred));
      if (!error) {
        Spawn(std::move(socket));
      } else if (acceptor_.is_open()) {
        // Usually the process is out of descriptors. Clients wait in the backlog meanwhile.
        LOG_EVERY_N_SEC(WARNING, 10) << "Cannot accept an HTTP connection: " << error.message();
        pause.expires_after(kAcceptRetryTime);
        co_await pause.async_wait(asio::deferred);
      }
    }
  }

  void Spawn(Socket socket) {
    auto connection = std::make_shared<Connection>(std::move(socket), options_, routes_);
    const absl::MutexLock lock(mutex_);
    if (stopping_) return;
    const bool admitted = num_admitted_ < options_.max_connections;
    num_admitted_ += admitted ? 1 : 0;
    connections_.insert(connection);
    Task<void> task = admitted ? connection->Serve() : connection->Refuse(TooManyConnections());
    asio::co_spawn(connection->strand(), std::move(task),
                   [this, connection, admitted](const std::exception_ptr& failure) {
                     LogFailure(failure);
                     connection->Close();
                     const absl::MutexLock lock(mutex_);
                     num_admitted_ -= admitted ? 1 : 0;
                     connections_.erase(connection);
                   });
  }

  HttpResponse TooManyConnections() const {
    return ErrorResponse(503, absl::StrCat("the server is at its limit of ",
                                           options_.max_connections, " connections"));
  }

  void CloseEverything(absl::Duration grace) {
    asio::post(acceptor_.get_executor(), [this] { acceptor_.close(); });
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    PostToEach(&Connection::CloseWhenIdle);
    const auto all_closed = [this] { return connections_.empty(); };
    mutex_.AwaitWithTimeout(absl::Condition(&all_closed), grace);
    PostToEach(&Connection::Close);
  }

  void PostToEach(void (Connection::*method)()) {
    for (const std::shared_ptr<Connection>& connection : connections_) {
      asio::post(connection->strand(), [connection, method] { (*connection.*method)(); });
    }
  }

  const HttpServerOptions options_;
  const RouteTable routes_;
  asio::io_context io_;
  Acceptor acceptor_{asio::make_strand(io_)};
  int port_ = 0;

  // Guards the three members below.
  absl::Mutex mutex_;
  absl::flat_hash_set<std::shared_ptr<Connection>> connections_;
  // The connections that are served, as against those that are being refused.
  int num_admitted_ = 0;
  bool stopping_ = false;

  std::once_flag shutdown_once_;
  std::vector<std::jthread> threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(HttpServerOptions options,
                                                              std::vector<HttpRoute> routes) {
  if (!std::in_range<uint16_t>(options.port)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the HTTP port must be from 0 to 65535, not ", options.port));
  }
  if (options.threads < 1) return absl::InvalidArgumentError("HTTP needs at least one thread");
  auto server = std::make_unique<AsioServer>(std::move(options), std::move(routes));
  ABSL_RETURN_IF_ERROR(server->Run());
  return server;
}

}  // namespace baton
