// Drives the server over loopback with plain sockets, so that every byte on the wire is checked.
#include "services/http/server.h"

#include <arpa/inet.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

// Only a failing test waits this long.
constexpr absl::Duration kPatience = absl::Seconds(30);
constexpr std::string_view kGetHello = "GET /hello HTTP/1.1\r\n\r\n";
constexpr std::string_view kGetFeed = "GET /feed HTTP/1.1\r\n\r\n";

class Client {
 public:
  Client() {
    const timeval patience = absl::ToTimeval(kPatience);
    CHECK_EQ(setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)), 0);
  }
  Client(int port, std::string_view request) : Client() { Start(port, request); }
  Client(const Client&) = delete;
  ~Client() { close(socket_); }

  void Start(int port, std::string_view request) {
    const sockaddr_in address{
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    CHECK_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
    Send(request);
  }

  void Send(std::string_view bytes) {
    EXPECT_EQ(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }

  // Up to and including `end`.
  std::string ReadThrough(std::string_view end) {
    std::string text;
    char byte = 0;
    while (!text.ends_with(end) && recv(socket_, &byte, 1, 0) == 1) text += byte;
    EXPECT_THAT(text, EndsWith(std::string(end)));
    return text;
  }

  std::string ReadUntilClosed() {
    std::string text;
    char byte = 0;
    ssize_t size = 0;
    while ((size = recv(socket_, &byte, 1, 0)) == 1) text += byte;
    EXPECT_EQ(size, 0) << "the connection was reset or left open";
    return text;
  }

 private:
  const int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

// The one pending response of a test, which the test writes by hand.
class Feed {
 public:
  HttpReply Open(const HttpRequest& request) {
    wake_ = request.wake;
    opened_.Notify();
    return std::make_unique<Response>(*this);
  }

  void Write(std::string_view bytes, bool last = false) {
    ASSERT_TRUE(WaitUntilOpened());
    {
      const std::scoped_lock lock(mutex_);
      unsent_ += bytes;
      done_ = last;
    }
    wake_();
  }

  bool WaitUntilOpened() { return opened_.WaitForNotificationWithTimeout(kPatience); }
  bool WaitUntilDropped() { return dropped_.WaitForNotificationWithTimeout(kPatience); }

 private:
  class Response final : public PendingResponse {
   public:
    explicit Response(Feed& feed) : feed_(feed) {}
    ~Response() override { feed_.dropped_.Notify(); }

    bool Poll(HttpResponse& response) override {
      const std::scoped_lock lock(feed_.mutex_);
      response.body += std::exchange(feed_.unsent_, "");
      return feed_.done_;
    }

   private:
    Feed& feed_;
  };

  std::function<void()> wake_;
  absl::Notification opened_;
  absl::Notification dropped_;
  std::mutex mutex_;
  std::string unsent_;
  bool done_ = false;
};

class HttpServerTest : public testing::Test {
 protected:
  int Start(HttpServerOptions options = {}) {
    options.port = 0;
    auto server = HttpServer::Start(
        options,
        {{"GET", "/hello", [](const HttpRequest&) { return HttpResponse{.body = "<hello>"}; }},
         {"GET", "/name/*", [](const HttpRequest& in) { return HttpResponse{.body = in.path}; }},
         {"POST", "/echo", [](const HttpRequest& in) { return HttpResponse{.body = in.body}; }},
         {"GET", "/feed", [this](const HttpRequest& in) { return feed_.Open(in); }}});
    CHECK_OK(server);
    server_ = *std::move(server);
    return server_->port();
  }

  Feed feed_;
  std::unique_ptr<HttpServer> server_;
};

TEST_F(HttpServerTest, AnswersEachFormOfRequest) {
  const int port = Start({.max_header_bytes = 1000, .max_body_bytes = 10});
  const std::string last = " HTTP/1.1\r\nConnection: close\r\n";
  const std::string chunked = "POST /echo" + last + "Transfer-Encoding: chunked\r\n\r\n";
  const struct {
    std::string request;
    int status;
    std::string expected;
  } cases[] = {
      {"GET /hello?x=1" + last + "\r\n", 200, "Content-Length: 7\r\n\r\n<hello>"},
      {"\r\nGET http://localhost/hello" + last + "\r\n", 200, "<hello>"},
      {"GET /hello HTTP/1.0\r\n\r\n", 200, "Connection: close"},
      {"GET /name/a%2Fb%20%zz%4" + last + "\r\n", 200, "\r\n/name/a/b %zz%4"},
      {"POST /echo" + last + "Content-Length: 10\r\n\r\n0123456789", 200, "\r\n0123456789"},
      {chunked + "2\r\nab\r\n1;x=y\r\nc\r\n0\r\n\r\n", 200, "\r\nabc"},
      {"GET /%22%ff" + last + "\r\n", 404, "there is no route /\\\"\uFFFD"},
      {"GET /echo" + last + "\r\n", 405, "Allow: POST\r\n"},
      {"DELETE /hello" + last + "\r\n", 405, "Allow: GET, HEAD\r\n"},
      {"what is this\r\n\r\n", 400, "not valid HTTP"},
      {"POST /echo HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400, "Length"},
      {"POST /echo HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n", 400, "Transfer-Encoding"},
      {"POST /echo HTTP/1.1\r\nContent-Encoding: gzip\r\n\r\n", 415, "Content-Encoding"},
      {"POST /echo HTTP/1.1\r\nContent-Length: 11\r\nExpect: 100-continue\r\n\r\n", 413,
       "10 bytes"},
      // The client is still sending when it is refused, and must get the reply all the same.
      {"POST /echo HTTP/1.1\r\nContent-Length: 8000000\r\n\r\n" + std::string(8000000, 'a'), 413,
       "10 bytes"},
      {chunked + "6\r\nabcdef\r\n6\r\nabcdef\r\n0\r\n\r\n", 413, "10 bytes"},
      {"GET /hello HTTP/1.1\r\nX: " + std::string(1000, 'a') + "\r\n\r\n", 431, "1000 bytes"},
      {chunked + "1;" + std::string(2000, 'a'), 431, "1000 bytes"},
  };
  for (const auto& [request, status, expected] : cases) {
    SCOPED_TRACE(request.substr(0, 100));
    EXPECT_THAT(Client(port, request).ReadUntilClosed(),
                AllOf(StartsWith(absl::StrCat("HTTP/1.1 ", status)), HasSubstr(expected)));
  }
}

TEST_F(HttpServerTest, KeepsConnectionsAliveAndSendsNoBodyForHead) {
  Client client(Start(), "HEAD /hello HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
  EXPECT_THAT(client.ReadThrough("\r\n\r\n"),
              AllOf(HasSubstr("Content-Length: 7"), HasSubstr("Connection: keep-alive")));
  client.Send(kGetHello);
  EXPECT_THAT(client.ReadThrough("<hello>"), StartsWith("HTTP/1.1 200 OK\r\n"));
}

TEST_F(HttpServerTest, AsksForTheBodyWhenTheClientExpectsContinue) {
  Client client(Start(),
                "POST /echo HTTP/1.1\r\nContent-Length: 4\r\nExpect: 100-Continue\r\n\r\n");
  EXPECT_EQ(client.ReadThrough("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  client.Send("<hi>");
  EXPECT_THAT(client.ReadThrough("<hi>"), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, AnswersLaterWithALength) {
  Client client(Start(), kGetFeed);
  feed_.Write("<late>", /*last=*/true);
  EXPECT_THAT(client.ReadThrough("<late>"), HasSubstr("Content-Length: 6\r\n"));
}

TEST_F(HttpServerTest, StreamsChunksAndThenServesAPipelinedRequest) {
  Client client(Start(), kGetFeed);
  feed_.Write("0123456789");
  EXPECT_THAT(client.ReadThrough("\r\n\r\n"), HasSubstr("Transfer-Encoding: chunked\r\n"));
  EXPECT_EQ(client.ReadThrough("9\r\n"), "a\r\n0123456789\r\n");
  client.Send(kGetHello);
  feed_.Write("");
  feed_.Write("z", /*last=*/true);
  EXPECT_EQ(client.ReadThrough("\r\n\r\n"), "1\r\nz\r\n0\r\n\r\n");
  EXPECT_THAT(client.ReadThrough("<hello>"), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, EndsAnHttp10StreamByClosing) {
  Client client(Start(), "GET /feed HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
  feed_.Write("<one>");
  EXPECT_THAT(client.ReadThrough("\r\n\r\n<one>"),
              AllOf(HasSubstr("Connection: close"), Not(HasSubstr("chunked"))));
  feed_.Write("<two>", /*last=*/true);
  EXPECT_EQ(client.ReadUntilClosed(), "<two>");
}

TEST_F(HttpServerTest, NoticesADisconnectBeforeAnythingIsWritten) {
  {
    Client client(Start(), kGetFeed);
    ASSERT_TRUE(feed_.WaitUntilOpened());
    // More than the server keeps, ahead of the end of the stream.
    client.Send(std::string(1 << 20, 'x'));
  }
  EXPECT_TRUE(feed_.WaitUntilDropped());
  server_.reset();
  feed_.Write("Waking a server that is gone does nothing.");
}

TEST_F(HttpServerTest, DropsAClientThatStopsReadingAndServesOthersMeanwhile) {
  const int port = Start({.threads = 1, .write_timeout = absl::Milliseconds(200)});
  const Client stalled(port, kGetFeed);
  feed_.Write(std::string(size_t{64} << 20, 'x'));
  Client(port, kGetHello).ReadThrough("<hello>");
  EXPECT_TRUE(feed_.WaitUntilDropped());
}

TEST_F(HttpServerTest, ClosesAnIdleConnection) {
  EXPECT_EQ(Client(Start({.idle_timeout = absl::Milliseconds(50)}), "").ReadUntilClosed(), "");
}

TEST_F(HttpServerTest, TimesOutHalfARequest) {
  Client client(Start({.read_timeout = absl::Milliseconds(50)}), "GET /hello HTTP/1.1\r\n");
  EXPECT_THAT(client.ReadUntilClosed(), AllOf(StartsWith("HTTP/1.1 408"), HasSubstr("50ms")));
}

TEST_F(HttpServerTest, RefusesConnectionsOverTheLimit) {
  const int port = Start({.max_connections = 1});
  Client first(port, kGetHello);
  first.ReadThrough("<hello>");
  EXPECT_THAT(Client(port, kGetHello).ReadUntilClosed(),
              AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("Retry-After: 1"),
                    HasSubstr("limit of 1 connections")));
  first.Send(kGetHello);
  first.ReadThrough("<hello>");
}

TEST_F(HttpServerTest, AcceptsAgainAfterRunningOutOfDescriptors) {
  const int port = Start();
  Client client;
  rlimit normal{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &normal), 0);
  const rlimit exhausted{.rlim_cur = 0, .rlim_max = normal.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &exhausted), 0);
  client.Start(port, kGetHello);
  absl::SleepFor(absl::Milliseconds(150));
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &normal), 0);
  client.ReadThrough("<hello>");
}

TEST_F(HttpServerTest, NamesThePortThatIsTaken) {
  const int port = Start();
  EXPECT_THAT(HttpServer::Start({.port = port}, {}).status(),
              StatusIs(absl::StatusCode::kUnavailable,
                       HasSubstr(absl::StrCat("127.0.0.1:", port, ": Address already in use"))));
  EXPECT_THAT(HttpServer::Start({.port = 65536}, {}).status(),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("65536")));
}

TEST_F(HttpServerTest, ShutdownClosesIdleConnectionsAndLetsAStreamFinish) {
  const int port = Start();
  Client idle(port, kGetHello);
  idle.ReadThrough("<hello>");
  Client streaming(port, kGetFeed);
  feed_.Write("<one>");
  streaming.ReadThrough("<one>\r\n");

  const std::jthread shutdown([this] { server_->Shutdown(kPatience); });
  EXPECT_EQ(idle.ReadUntilClosed(), "");
  feed_.Write("<two>", /*last=*/true);
  EXPECT_EQ(streaming.ReadUntilClosed(), "5\r\n<two>\r\n0\r\n\r\n");
}

TEST_F(HttpServerTest, ShutdownCutsAStreamThatOutlastsTheGrace) {
  Client client(Start(), kGetFeed);
  feed_.Write("<one>");
  client.ReadThrough("<one>\r\n");
  server_->Shutdown(absl::Milliseconds(10));
  EXPECT_TRUE(feed_.WaitUntilDropped());
  // With no last chunk, the client can tell that the body is incomplete.
  EXPECT_EQ(client.ReadUntilClosed(), "");
}

}  // namespace
}  // namespace baton
