// What only the CPU back end has: its thread pool, and its reading of the host's limits.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>
#include <latch>
#include <limits>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/support/temp_dir.h"

namespace baton::cpu {
namespace {

using ::absl_testing::StatusIs;
using ::testing::HasSubstr;

constexpr size_t kMiB = 1 << 20;

TEST(CpuThreadPoolTest, RunsEachTaskOnceAndOneAtATimeOnAThread) {
  for (const int num_threads : {1, 2, 5, 32}) {
    ThreadPool pool(num_threads);
    std::vector<std::atomic<bool>> busy(num_threads);
    for (int round = 0; round < 500; ++round) {
      std::vector<int> runs(round % 70);
      pool.ParallelFor(std::ssize(runs), [&](int task, int thread) {
        EXPECT_FALSE(busy.at(thread).exchange(true));
        ++runs.at(task);
        busy[thread] = false;
      });
      ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
    }
  }
}

TEST(CpuThreadPoolTest, SleepsWhenIdleAndWakesEveryThread) {
  constexpr int kNumThreads = 4;
  ThreadPool pool(kNumThreads);
  for (int round = 0; round < 2; ++round) {
    // No task ends until all have begun.
    std::latch begun(kNumThreads);
    pool.ParallelFor(kNumThreads, [&](int, int) { begun.arrive_and_wait(); });

    const std::clock_t start = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 50);
  }
}

// A host of four cores with two threads each, and 1,000 MiB of which 800 are available.
class CpuHostTest : public testing::Test {
 protected:
  CpuHostTest() {
    for (int cpu = 0; cpu < 8; ++cpu) {
      root_.Write(absl::StrCat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"),
                  absl::StrCat(cpu % 4, ",", cpu % 4 + 4, "\n"));
    }
    root_.Write("proc/meminfo", "MemTotal: 1024000 kB\nMemFree: 1 kB\nMemAvailable: 819200 kB\n");
    root_.Write("proc/self/status", "Name:\tbaton\nVmRSS:\t    2048 kB\n");
  }

  int Cores(const std::vector<int>& cpus = {0, 1, 2, 3, 4, 5, 6, 7}) const {
    return CountUsableCores(cpus, root_.path());
  }

  void ExpectMemory(size_t total_mib, size_t free_mib) const {
    const MemoryInfo memory = ReadHostMemory(root_.path());
    EXPECT_EQ(memory.total_bytes, total_mib * kMiB);
    EXPECT_EQ(memory.free_bytes, free_mib * kMiB);
    EXPECT_EQ(memory.used_bytes, 2 * kMiB);
  }

  TempDir root_;
};

TEST_F(CpuHostTest, SpreadsThreadsOverNodesOnlyIfNoneHoldsThemAll) {
  using Places = std::vector<std::vector<int>>;
  const auto spread = [&](int num_threads, const std::vector<int>& cpus) {
    return SpreadOverNodes(num_threads, cpus, root_.path());
  };
  const std::vector<int> all = {0, 1, 2, 3, 4, 5, 6, 7};
  EXPECT_EQ(spread(8, all), Places());

  for (const int cpu : all) {
    root_.Write(absl::StrCat("sys/devices/system/cpu/cpu", cpu, "/node", cpu % 2, "/cpulist"), "");
  }
  const std::vector<int> even = {0, 2, 4, 6};
  const std::vector<int> odd = {1, 3, 5, 7};
  EXPECT_EQ(spread(2, all), Places());
  EXPECT_EQ(spread(4, all), (Places{even, even, odd, odd}));
  EXPECT_EQ(spread(3, {0, 1, 3, 4}), (Places{{0, 4}, {1, 3}, {1, 3}}));
  EXPECT_EQ(spread(4, even), Places());
}

TEST(CpuPinTest, PinsTheCallingThreadAlone) {
  const std::vector<int> all = AllowedCpus();
  std::jthread([last = std::vector{all.back()}] {
    PinThread(last);
    EXPECT_EQ(AllowedCpus(), last);
  }).join();
  EXPECT_EQ(AllowedCpus(), all);
}

TEST_F(CpuHostTest, CountsPhysicalCoresInTheAffinityMask) {
  EXPECT_EQ(Cores(), 4);
  EXPECT_EQ(Cores({1, 5, 6}), 2);
  EXPECT_EQ(Cores({20, 21, 22}), 3);  // No topology is known.
  ExpectMemory(1000, 800);
}

TEST_F(CpuHostTest, HonoursVersion2LimitsOfAnAncestor) {
  root_.Write("proc/self/cgroup", "0::/pod/app\n");
  root_.Write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  root_.Write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  EXPECT_EQ(Cores(), 4);
  ExpectMemory(1000, 800);

  root_.Write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  root_.Write("sys/fs/cgroup/pod/memory.max", absl::StrCat(500 * kMiB));
  root_.Write("sys/fs/cgroup/pod/memory.current", absl::StrCat(300 * kMiB));
  root_.Write("sys/fs/cgroup/pod/memory.stat",
              absl::StrCat("anon 5\ninactive_file ", 70 * kMiB, "\nactive_file ", 30 * kMiB));
  EXPECT_EQ(Cores(), 2);
  ExpectMemory(500, 300);
}

TEST_F(CpuHostTest, HonoursVersion1LimitsInAContainer) {
  // The container sees its own group at the top, under a path that names the host's.
  root_.Write("proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n");
  root_.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root_.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root_.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(Cores(), 4);
  ExpectMemory(1000, 800);

  root_.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  root_.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", absl::StrCat(200 * kMiB));
  root_.Write("sys/fs/cgroup/memory/memory.usage_in_bytes", absl::StrCat(250 * kMiB));
  EXPECT_EQ(Cores(), 1);
  ExpectMemory(200, 0);
}

TEST(CpuBackendTest, AllocatesLazilyAndRefusesTheImpossible) {
  const std::unique_ptr<Backend> backend = CreateCpuBackend(1);
  const size_t used_before = backend->memory().used_bytes;
  const absl::StatusOr<Buffer> untouched = backend->Allocate(512 * kMiB);
  ABSL_ASSERT_OK(untouched);
  EXPECT_LT(backend->memory().used_bytes, used_before + 64 * kMiB);

  for (const size_t bytes : {size_t{1} << 60, std::numeric_limits<size_t>::max()}) {
    EXPECT_THAT(backend->Allocate(bytes).status(), StatusIs(absl::StatusCode::kResourceExhausted));
  }
}

TEST(CpuBackendTest, RefusesShapesByName) {
  const auto refusal = [](const char* cause) {
    return StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(cause));
  };
  const std::unique_ptr<Backend> backend = CreateCpuBackend(0);
  EXPECT_THAT(backend->Prepare({.num_heads = 4, .num_kv_heads = 2, .head_dim = 20}),
              refusal("head_dim"));
  EXPECT_THAT(backend->Prepare({.num_heads = 4, .num_kv_heads = 3, .head_dim = 64}),
              refusal("3 KV heads"));
  EXPECT_THAT(backend->LoadWeight({.cols = 8}).status(), refusal("empty"));
  EXPECT_THAT(backend->LoadWeight({.parts = {{.rows = 3}}, .cols = 8, .gated = true}).status(),
              refusal("even number"));
}

}  // namespace
}  // namespace baton::cpu
