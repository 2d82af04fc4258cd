#include "router/dispatch/fair_queue.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"

namespace baton {
namespace {

using ::testing::ElementsAre;

class FairQueueTest : public testing::Test {
 protected:
  void PushMany(RequestId first, int count, std::string_view caller) {
    for (int i = 0; i < count; ++i) queue_.Push(first + i, 0, caller);
  }

  RequestId Serve(int64_t num_tokens) {
    const RequestId id = queue_.Front();
    queue_.Pop();
    queue_.Charge(id, num_tokens);
    return id;
  }

  std::vector<RequestId> ServeMany(int count) {
    std::vector<RequestId> ids(count);
    std::ranges::generate(ids, [this] { return Serve(100); });
    return ids;
  }

  FairQueue queue_;
};

TEST_F(FairQueueTest, LowerPriorityValuesGoFirstAndEqualsInOrder) {
  queue_.Push(1, 5, "a");
  queue_.Push(2, 0, "a");
  queue_.Push(3, -5, "b");
  queue_.Push(4, 0, "a");
  queue_.Push(5, -5, "b");
  EXPECT_EQ(queue_.size(), 5);
  EXPECT_THAT(ServeMany(5), ElementsAre(3, 5, 2, 4, 1));
  EXPECT_TRUE(queue_.empty());
}

TEST_F(FairQueueTest, QueueingMoreGainsNothing) {
  PushMany(100, 50, "flood");
  PushMany(200, 2, "modest");
  EXPECT_THAT(ServeMany(5), ElementsAre(100, 200, 101, 201, 102));
}

TEST_F(FairQueueTest, SharesTokensRatherThanRequests) {
  PushMany(100, 50, "long");
  PushMany(200, 50, "short");
  int num_long = 0;
  for (int i = 0; i < 44; ++i) {
    const bool is_long = queue_.Front() < 200;
    num_long += is_long ? 1 : 0;
    Serve(is_long ? 1000 : 100);
  }
  EXPECT_EQ(num_long, 4);
}

TEST_F(FairQueueTest, OutputTokensCountToo) {
  PushMany(100, 3, "a");
  PushMany(200, 4, "b");
  EXPECT_THAT(ServeMany(2), ElementsAre(100, 200));
  queue_.Charge(100, 150);
  EXPECT_THAT(ServeMany(3), ElementsAre(201, 202, 101));
}

TEST_F(FairQueueTest, IdlingBanksNoCredit) {
  queue_.Push(1, 0, "trickle");
  Serve(1);
  PushMany(100, 50, "busy");
  ServeMany(40);
  PushMany(200, 5, "trickle");
  PushMany(300, 5, "new");
  EXPECT_THAT(ServeMany(6), ElementsAre(140, 200, 300, 141, 201, 301));
}

TEST_F(FairQueueTest, EndlessNewCallersStarveNobody) {
  PushMany(0, 1000, "steady");
  RequestId next = 1000;
  for (; next < 1003; ++next) queue_.Push(next, 0, absl::StrCat(next));
  int num_steady = 0;
  for (int i = 0; i < 400; ++i) {
    const RequestId id = Serve(100);
    queue_.Remove(id);
    if (id < 1000) {
      ++num_steady;
    } else {
      queue_.Push(next, 0, absl::StrCat(next));
      ++next;
    }
  }
  // It is one of four callers at any time.
  EXPECT_NEAR(num_steady, 100, 25);
  EXPECT_EQ(queue_.num_callers(), 4);
}

TEST_F(FairQueueTest, ResumedRequestsGoBeforeAllOthers) {
  PushMany(1, 3, "a");
  ServeMany(3);
  queue_.Push(4, -10, "b");
  for (const RequestId id : {3, 1, 2, 1, 4}) queue_.Resume(id);
  queue_.Remove(2);
  EXPECT_EQ(queue_.size(), 3);
  EXPECT_THAT(ServeMany(3), ElementsAre(1, 3, 4));
}

TEST_F(FairQueueTest, ForgetsCallersWithTheirLastRequest) {
  PushMany(1, 4, "a");
  queue_.Push(5, 1, "b");
  queue_.Remove(1);
  queue_.Remove(3);
  EXPECT_EQ(Serve(100), 2);
  EXPECT_EQ(queue_.Front(), 4);
  queue_.Remove(4);
  EXPECT_EQ(queue_.num_callers(), 2);
  for (const RequestId id : {2, 5, 5, 99}) queue_.Remove(id);
  queue_.Charge(2, 100);
  EXPECT_EQ(queue_.num_callers(), 0);
  EXPECT_TRUE(queue_.empty());
}

}  // namespace
}  // namespace baton
