// How one fetch is divided among ranks, and put together again, with the agents played by hand.
#include "worker/transfer/group_transfer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "worker/transfer/handoff_wire.h"

namespace baton {
namespace {

using absl_testing::StatusIs;
using testing::ElementsAre;
using testing::IsEmpty;
using Heads = std::vector<HeadRange>;
using Piece = TransferPiece;

TEST(PlanPiecesTest, GivesEachRankEachOfItsHeadsOnce) {
  const Heads one = {{0, 3}};
  const Heads two = {{0, 2}, {2, 1}};
  const Heads five = {{0, 1}, {0, 1}, {1, 1}, {1, 1}, {2, 1}};
  EXPECT_THAT(PlanPieces(two, one), ElementsAre(Piece{0, 0, {0, 2}}, Piece{1, 0, {2, 1}}));
  EXPECT_THAT(PlanPieces(one, two), ElementsAre(Piece{0, 0, {0, 2}}, Piece{0, 1, {2, 1}}));
  EXPECT_THAT(PlanPieces(two, five),
              ElementsAre(Piece{0, 0, {0, 1}}, Piece{0, 2, {1, 1}}, Piece{1, 4, {2, 1}}));
  EXPECT_THAT(PlanPieces(Heads{{0, 4}, {4, 4}}, Heads{{0, 3}, {3, 3}, {6, 2}}),
              ElementsAre(Piece{0, 0, {0, 3}}, Piece{0, 1, {3, 1}}, Piece{1, 1, {4, 2}},
                          Piece{1, 2, {6, 2}}));
  for (const Piece& piece : PlanPieces(five, five)) EXPECT_EQ(piece.peer_rank, piece.rank);
  EXPECT_THAT(PlanPieces(one, Heads{{0, 1}, {2, 1}, {1, 0}}), IsEmpty());
}

TEST(RankAddressesTest, AreReadWholeOrNotAtAll) {
  const std::string bytes = EncodeRankAddresses(std::vector<RankAddress>{{{0, 2}, "a"}, {{2, 1}}});
  const std::vector<RankAddress> ranks = DecodeRankAddresses(bytes);
  ASSERT_EQ(ranks.size(), 2);
  EXPECT_EQ(ranks[0].address, "a");
  EXPECT_EQ(ranks[1].heads, (HeadRange{2, 1}));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(DecodeRankAddresses(bytes.substr(0, size)), IsEmpty());
  }
  EXPECT_THAT(DecodeRankAddresses(bytes + '\0'), IsEmpty());
  EXPECT_THAT(DecodeRankAddresses(bytes.substr(0, 1) + "\xff\xff\xff\x7f"), IsEmpty());
}

struct FakeAgent final : TransferCommands {
  void Fetch(FetchOrder order) override { orders.push_back(std::move(order)); }
  void Cancel(LeaseId lease) override { cancelled.push_back(lease); }
  void Pinned(LeaseId lease, std::vector<int32_t> blocks) override {
    pinned.emplace_back(lease, std::move(blocks));
  }

  std::vector<FetchOrder> orders;
  std::vector<LeaseId> cancelled;
  std::vector<std::pair<LeaseId, std::vector<int32_t>>> pinned;
};

class GroupTransferTest : public testing::Test {
 protected:
  void Fetch(const std::string& peer_address) {
    transfer_.Fetch({.lease = 9,
                     .peer_address = peer_address,
                     .hashes = std::vector<BlockHash>(4),
                     .blocks = {4, 5, 6, 7}});
  }

  const std::string peer_ =
      EncodeRankAddresses(std::vector<RankAddress>{{{0, 1}, "a"}, {{1, 1}, "b"}, {{2, 1}, "c"}});
  std::array<FakeAgent, 2> agents_;
  std::vector<TransferEvent> events_;
  GroupTransfer transfer_{{{{0, 2}, agents_.data()}, {{2, 1}, &agents_[1]}},
                          [this](TransferEvent event) { events_.push_back(std::move(event)); }};
};

TEST_F(GroupTransferTest, AFetchHasTheBlocksThatEveryPieceBrought) {
  Fetch(peer_);
  ASSERT_EQ(agents_[0].orders.size(), 2);
  EXPECT_EQ(agents_[0].orders[1].peer_address, "b");
  EXPECT_EQ(agents_[0].orders[1].heads, (HeadRange{1, 1}));
  EXPECT_EQ(agents_[1].orders.at(0).heads, std::nullopt);
  transfer_.On(0, FetchDone{agents_[0].orders[0].lease, 4});
  transfer_.On(1, FetchDone{agents_[1].orders[0].lease, 2});
  EXPECT_THAT(events_, IsEmpty());
  transfer_.On(0, FetchDone{agents_[0].orders[1].lease, 3});
  EXPECT_THAT(
      events_,
      ElementsAre(testing::VariantWith<FetchDone>(testing::FieldsAre(9, 2, absl::OkStatus(), 0))));
}

TEST_F(GroupTransferTest, AFailedPieceCancelsTheRestButTheBlocksStayTheirsUntilTheyEnd) {
  Fetch(peer_);
  transfer_.On(0, FetchDone{agents_[0].orders[0].lease, 1, absl::UnavailableError("reset")});
  EXPECT_THAT(agents_[0].cancelled, ElementsAre(agents_[0].orders[1].lease));
  EXPECT_THAT(agents_[1].cancelled, ElementsAre(agents_[1].orders[0].lease));
  transfer_.On(0, FetchDone{agents_[0].cancelled[0], 3, absl::CancelledError()});
  EXPECT_THAT(events_, IsEmpty());
  transfer_.On(1, FetchDone{agents_[1].cancelled[0], 4});
  EXPECT_THAT(events_, ElementsAre(testing::VariantWith<FetchDone>(
                           testing::FieldsAre(9, 1, absl::UnavailableError("reset"), 0))));
}

TEST_F(GroupTransferTest, ADamagedAddressFailsAtOnce) {
  Fetch(peer_.substr(1));
  EXPECT_THAT(std::get<FetchDone>(events_.at(0)).status, StatusIs(absl::StatusCode::kUnavailable));
  EXPECT_THAT(agents_[0].orders, IsEmpty());
}

TEST_F(GroupTransferTest, APeerMayUseOneLeaseWithTwoRanks) {
  transfer_.On(0, PinBlocks{5});
  transfer_.On(1, PinBlocks{5});
  const LeaseId second = std::get<PinBlocks>(events_.at(1)).lease;
  EXPECT_NE(std::get<PinBlocks>(events_[0]).lease, second);
  transfer_.Pinned(second, {3});
  EXPECT_THAT(agents_[0].pinned, IsEmpty());
  EXPECT_THAT(agents_[1].pinned, ElementsAre(testing::Pair(5, ElementsAre(3))));
  transfer_.On(1, UnpinBlocks{5, 1});
  EXPECT_EQ(std::get<UnpinBlocks>(events_.at(2)).lease, second);
}

}  // namespace
}  // namespace baton
