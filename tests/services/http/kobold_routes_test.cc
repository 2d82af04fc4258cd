// The KoboldAI routes on a real router, whose worker the test steps by hand.
#include "services/http/kobold_routes.h"

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "services/http/route_table.h"
#include "tests/router/router_fixture.h"

namespace baton {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr char kWhole[] = "/api/v1/generate";
constexpr char kStream[] = "/api/extra/generate/stream";
constexpr char kNoText[] = R"({"results":[{"text":""}]})";

// Polls a reply as the server would.
class Exchange {
 public:
  Exchange(const RouteTable& routes, std::string path, std::string body) {
    HttpReply reply = routes.Handle("POST", {.path = std::move(path),
                                             .body = std::move(body),
                                             .wake = [wakes = wakes_] { wakes->Put(true); },
                                             .id = "from-client"});
    if (auto* response = std::get_if<HttpResponse>(&reply)) {
      response_ = *response;
    } else {
      pending_ = std::move(std::get<std::unique_ptr<PendingResponse>>(reply));
    }
  }

  // Waits for one wake-up.
  const HttpResponse& Advance() {
    wakes_->Take();
    if (pending_->Poll(response_)) pending_.reset();
    return response_;
  }

  const HttpResponse& Finish() {
    while (pending_ != nullptr) Advance();
    return response_;
  }

 private:
  std::shared_ptr<Mailbox<bool>> wakes_ = std::make_shared<Mailbox<bool>>();
  std::unique_ptr<PendingResponse> pending_;
  HttpResponse response_;
};

class KoboldRoutesTest : public RouterTest {
 protected:
  Exchange Post(std::string path, std::string_view fields = R"("genkey":"k")") {
    ++num_unseen_ends_;
    return {
        routes_, std::move(path),
        absl::StrCat(R"({"prompt":"Hi","max_context_length":20,"max_length":16,)", fields, "}")};
  }

  // Takes a request whose prompt fits as far as the worker, and returns its sequence.
  uint64_t Submit(Exchange& exchange) {
    exchange.Advance();
    return worker_->messages.Take().submits(0).sequence_id();
  }

  std::string Check(std::string body = R"({"genkey":"k"})") {
    return Exchange(routes_, "/api/extra/generate/check", std::move(body)).Finish().body;
  }

  void Abort(std::string body = R"({"genkey":"k"})") {
    EXPECT_EQ(Exchange(routes_, "/api/extra/abort", std::move(body)).Finish().body, "{}");
  }

  const RouteTable routes_{KoboldRoutes(*router_)};
};

TEST_F(KoboldRoutesTest, AGenkeyShowsTheTextSoFarWhileItsRequestIsOpen) {
  Exchange exchange = Post(kWhole);
  const uint64_t sequence = Submit(exchange);
  Step({Output(sequence, "a\"")});
  EXPECT_EQ(exchange.Advance().body, "");
  EXPECT_EQ(Check(), R"({"results":[{"text":"a\""}]})");
  EXPECT_EQ(Check(R"({"genkey":"other"})"), kNoText);
  EXPECT_THAT(Post(kWhole).Finish().body, HasSubstr("genkey belongs to a request"));

  Step({Output(sequence, "b", kLength)});
  EXPECT_EQ(exchange.Finish().body, R"({"results":[{"text":"a\"b"}]})");
  EXPECT_EQ(Check(), kNoText);
}

TEST_F(KoboldRoutesTest, ARequestWithoutAGenkeyIsOutOfReach) {
  Exchange exchange = Post(kWhole, R"("genkey":"")");
  const uint64_t sequence = Submit(exchange);
  Step({Output(sequence, "a")});
  exchange.Advance();
  EXPECT_EQ(Check(""), kNoText);
  Abort("");
  Step({Output(sequence, "b", kLength)});
  EXPECT_EQ(exchange.Finish().body, R"({"results":[{"text":"ab"}]})");
}

TEST_F(KoboldRoutesTest, AbortGivesTheTextSoFarAndFreesTheKeyAtOnce) {
  Exchange first = Post(kWhole);
  const uint64_t sequence = Submit(first);
  Step({Output(sequence, "a")});
  first.Advance();
  Abort();
  Exchange second = Post(kWhole);
  EXPECT_EQ(first.Finish().body, R"({"results":[{"text":"a"}]})");
  EXPECT_THAT(worker_->messages.Take().cancels(), ElementsAre(sequence));
  EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kAbort);

  Step({Output(Submit(second), "b")});
  second.Advance();
  EXPECT_EQ(Check(), R"({"results":[{"text":"b"}]})");
}

TEST_F(KoboldRoutesTest, AClientThatLeavesDuringTokenizingIsCountedAndFreesItsKey) {
  Post(kWhole);
  EXPECT_EQ(AwaitEnd().stats.request_id, "from-client");
  Exchange next = Post(kWhole);
  Step({Output(Submit(next), "a", kLength)});
  EXPECT_EQ(next.Finish().status, 200);
}

TEST_F(KoboldRoutesTest, AStreamHasWholeCharactersAndEndsWithItsError) {
  Exchange exchange = Post(kStream);
  const uint64_t sequence = Submit(exchange);
  Step({Output(sequence, "\xC3")});
  EXPECT_EQ(exchange.Advance().body, "");
  Step({Output(sequence, "\xA9\n")});
  const std::string event = "event: message\ndata: {\"token\":\"é\\n\"}\n\n";
  EXPECT_EQ(exchange.Advance().body, event);
  EXPECT_EQ(Check(), R"({"results":[{"text":"é\n"}]})");

  router_->AbortRequests();
  const HttpResponse& response = exchange.Finish();
  EXPECT_THAT(response.content_type, StartsWith("text/event-stream"));
  EXPECT_THAT(response.body, StartsWith(event + "event: error\ndata: {\"error\":"));
}

TEST_F(KoboldRoutesTest, ALongPromptKeepsBosAndMemory) {
  const std::shared_ptr<FakeWorker> worker = Attach(BosModelCard());
  worker_counts_.Take();
  Exchange exchange = Post(kWhole, R"("model":"bos", "memory":"/", "prompt":"aaaa<>")");
  exchange.Advance();
  exchange.Advance();
  EXPECT_THAT(worker->messages.Take().submits(0).token_ids(), ElementsAre(0, 4, 3, 6));
}

TEST_F(KoboldRoutesTest, EachRefusalIsCountedOnceAndNamesTheCallersField) {
  for (const auto& [fields, cause] : {
           std::pair(R"("top_k":"all")", "top_k must be"),
           std::pair(R"("rep_pen":0)", "rep_pen must be between"),
           std::pair(R"("stop_sequence":[""])", "stop_sequence strings must"),
           std::pair(R"("n":1000)", "n must be between"),
           std::pair(R"("memory":"abcd")", "memory has 4 tokens"),
           std::pair(R"("max_context_length":99, "max_length":64)", "max_length is 64"),
       }) {
    const HttpResponse response = Post(kWhole, fields).Finish();
    EXPECT_EQ(response.status, 400) << fields;
    EXPECT_THAT(response.body, HasSubstr(cause));
    EXPECT_EQ(AwaitEnd().stats.outcome, Outcome::kRejected);
  }
}

}  // namespace
}  // namespace baton
