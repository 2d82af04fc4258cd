// The CPU's collective, with a back end for each rank in this one process. NCCL needs a process for
// each rank, so tests/bench/collective_bench.cc checks it.
#include "kernels/collective.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/support/host_matrix.h"

namespace baton {
namespace {

using ::absl_testing::IsOk;
using ::absl_testing::StatusIs;
using ::testing::Each;
using ::testing::HasSubstr;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// No test waits for this; one that did would run into its own time limit.
constexpr std::chrono::milliseconds kForever = 1h;

// The CPU's device memory is the host's.
Matrix View(HostMatrix& matrix) {
  return {matrix.values.data(), DType::kF32, matrix.rows, matrix.cols};
}

class CollectiveTest : public testing::Test {
 protected:
  void Create(int size, std::chrono::milliseconds op_timeout = kForever) {
    ranks_.clear();
    backends_.clear();
    for (int rank = 0; rank < size; ++rank) {
      const std::string id = rank == 0 ? "" : ranks_[0]->id();
      Backend& backend = *backends_.emplace_back(CreateCpuBackend(1));
      ranks_.push_back(backend.CreateCollective({rank, size, id, op_timeout}).value());
    }
  }

  void CreateAndJoin(int size, std::chrono::milliseconds op_timeout = kForever) {
    Create(size, op_timeout);
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (const auto& rank : ranks_) {
      threads.emplace_back([&rank] { EXPECT_THAT(rank->Join(kForever), IsOk()); });
    }
  }

  // Ops only enqueue, so one thread can drive all the ranks.
  void RunOnAll(const std::function<void(int rank)>& enqueue) {
    for (size_t rank = 0; rank < ranks_.size(); ++rank) enqueue(static_cast<int>(rank));
    for (const auto& backend : backends_) backend->Synchronize();
    for (const auto& rank : ranks_) EXPECT_THAT(rank->status(), IsOk());
  }

  absl::Status CreateRankOne(const std::string& id, int size = 2) {
    return CreateCpuBackend(1)->CreateCollective({.rank = 1, .size = size, .id = id}).status();
  }

  std::vector<std::unique_ptr<Backend>> backends_;
  std::vector<std::unique_ptr<Collective>> ranks_;
  Random random_{1};
};

TEST_F(CollectiveTest, EveryRankGetsTheSumInTheOrderOfTheRanks) {
  for (const int size : {1, 2, 3, 5}) {
    CreateAndJoin(size);
    for (const int rows : {1, 700, 3}) {  // The second passes in several pieces.
      std::vector<HostMatrix> matrices;
      HostMatrix sum(rows, 203);
      for (int rank = 0; rank < size; ++rank) {
        matrices.push_back(random_.Normals(rows, sum.cols, DType::kF32));
        for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += matrices[rank].values[i];
      }
      RunOnAll([&](int rank) { ranks_[rank]->AllReduce(View(matrices[rank])); });
      for (const HostMatrix& matrix : matrices) EXPECT_TRUE(matrix.values == sum.values);
    }
  }
}

TEST_F(CollectiveTest, GatherPutsUnevenPartsSideBySide) {
  constexpr int kSize = 3;
  constexpr int kStride = 1000;
  constexpr int kCols = 2 * kStride + 337;
  CreateAndJoin(kSize);
  for (const int rows : {1, 150}) {
    const HostMatrix whole = random_.Normals(rows, kCols, DType::kF32);
    std::vector<HostMatrix> parts(kSize, HostMatrix(rows, kStride));
    std::vector<HostMatrix> scratches(kSize, HostMatrix(kSize * rows, kStride));
    std::vector<HostMatrix> results(kSize, HostMatrix(rows, kCols));
    RunOnAll([&](int rank) {
      Matrix in = View(parts[rank]);
      in.cols = std::min(kStride, kCols - rank * kStride);
      for (int row = 0; row < rows; ++row) {
        std::copy_n(&whole[row][rank * kStride], in.cols, &parts[rank].values[row * in.cols]);
      }
      ranks_[rank]->AllGather({View(results[rank]), in, kStride, scratches[rank].values.data()});
    });
    for (const HostMatrix& result : results) EXPECT_TRUE(result.values == whole.values);
  }
}

TEST_F(CollectiveTest, GraphsReplayInStepWhileRanksRaceAndSleep) {
  constexpr int kSize = 4;
  constexpr int kReplays = 200;
  CreateAndJoin(kSize);
  // Each replay has its own terms, so a rank that read a stale or an early piece would be caught.
  std::vector<HostMatrix> cells(kSize, HostMatrix(1, 1));
  std::vector<HostMatrix> history(kSize, HostMatrix(kReplays, 1));
  std::vector<std::unique_ptr<Graph>> graphs;
  RunOnAll([&](int rank) {
    Backend& backend = *backends_[rank];
    graphs.push_back(backend.Capture([&] { ranks_[rank]->AllReduce(View(cells[rank])); }));
    std::this_thread::sleep_for(5ms);  // The ranks before this one fall asleep.
    for (int replay = 0; replay < kReplays; ++replay) {
      float& term = history[rank][replay][0];
      term = static_cast<float>(replay * 10 + rank);
      backend.CopyToDevice(cells[rank].values.data(), &term, sizeof(float));
      graphs.back()->Launch();
      backend.CopyToHost(&term, cells[rank].values.data(), sizeof(float));
    }
  });
  for (const HostMatrix& sums : history) {
    for (int replay = 0; replay < kReplays; ++replay) ASSERT_EQ(sums[replay][0], replay * 40 + 6);
  }
}

TEST_F(CollectiveTest, JoinNamesTheRankThatDidNotCome) {
  Create(2);
  EXPECT_THAT(ranks_[0]->Join(20ms),
              StatusIs(absl::StatusCode::kDeadlineExceeded, HasSubstr("rank 1 did not join")));
  EXPECT_FALSE(ranks_[1]->Join(kForever).ok());
}

TEST_F(CollectiveTest, AbortEndsAJoin) {
  Create(2);
  const std::jthread aborter([&] {
    std::this_thread::sleep_for(20ms);
    ranks_[0]->Abort();
  });
  EXPECT_THAT(ranks_[0]->Join(kForever), StatusIs(absl::StatusCode::kAborted));
}

TEST_F(CollectiveTest, AnOpGivesUpOnAFrozenRank) {
  CreateAndJoin(3, /*op_timeout=*/500ms);
  std::vector<HostMatrix> matrices(3, HostMatrix(1, 8));
  for (const int rank : {0, 1}) ranks_[rank]->AllReduce(View(matrices[rank]));
  for (const int rank : {0, 1}) backends_[rank]->Synchronize();
  for (const auto& rank : ranks_) {
    EXPECT_THAT(rank->status(), StatusIs(absl::StatusCode::kDeadlineExceeded,
                                         "rank 2 kept the others waiting for 0.5 s"));
  }
}

TEST_F(CollectiveTest, AbortReleasesEveryRankFromThisOpAndAllLaterOnes) {
  CreateAndJoin(3);
  std::vector<HostMatrix> matrices(3, HostMatrix(1, 8));
  for (const int rank : {0, 1, 0, 1}) ranks_[rank]->AllReduce(View(matrices[rank]));
  std::this_thread::sleep_for(20ms);
  ranks_[1]->Abort();
  for (const int rank : {0, 1}) backends_[rank]->Synchronize();
  ranks_[0]->Abort();
  for (const auto& rank : ranks_) {
    EXPECT_THAT(rank->status(), StatusIs(absl::StatusCode::kAborted, HasSubstr("rank 1")));
  }
}

TEST_F(CollectiveTest, RefusesAGroupThatItCannotBePartOf) {
  Create(2);
  const std::string id = ranks_[0]->id();
  EXPECT_THAT(CreateRankOne("other" + id).message(), HasSubstr("all be on rank 0's host"));
  EXPECT_THAT(CreateRankOne(std::string(128, '\0')).message(), HasSubstr("rank 0 does not"));
  EXPECT_THAT(CreateRankOne(id, 3).message(), HasSubstr("another number of ranks"));
  Create(2);  // The new group's file is likely to get the old one's number.
  EXPECT_THAT(CreateRankOne(id).message(), HasSubstr("it has ended"));
}

// The files behind this process's shared mappings.
std::vector<std::string> SharedMappings() {
  std::vector<std::string> files;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(" rw-s ") != std::string::npos) files.push_back(line.substr(line.find('/')));
  }
  return files;
}

TEST_F(CollectiveTest, ItsMemoryHasNoNameThatCouldOutliveTheRanks) {
  const std::vector<std::string> before = SharedMappings();
  CreateAndJoin(2);
  std::vector<std::string> added = SharedMappings();
  for (const std::string& file : before) std::erase(added, file);
  EXPECT_EQ(added.size(), 2U);
  EXPECT_THAT(added, Each(testing::MatchesRegex("/memfd:.* \\(deleted\\)")));
  ranks_.clear();
  EXPECT_EQ(SharedMappings(), before);
}

}  // namespace
}  // namespace baton
