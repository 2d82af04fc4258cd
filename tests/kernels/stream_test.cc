// Memory, copies, events and graphs.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"

namespace baton {
namespace {

using ::testing::ElementsAre;

using StreamTest = OpTest;
BATON_INSTANTIATE_OP_TEST(StreamTest, AllBackends());

TEST_P(StreamTest, DescribesItsDevice) {
  const bool is_cpu = GetParam().cpu_target != 0;
  EXPECT_EQ(backend().device().is_host, is_cpu);
  EXPECT_FALSE(backend().device().name.empty());
  EXPECT_EQ(dtype(), is_cpu ? DType::kF32 : GetParam().dtype);
  const MemoryInfo memory = backend().memory();
  EXPECT_GT(memory.free_bytes, 0);
  EXPECT_GT(memory.used_bytes, 0);
  EXPECT_LE(memory.free_bytes, memory.total_bytes);
}

TEST_P(StreamTest, AlignsAllocations) {
  for (const size_t bytes : {1, 1000, 3 << 20}) {
    for (const auto& buffer : {backend().Allocate(bytes), backend().AllocateHost(bytes)}) {
      ABSL_ASSERT_OK(buffer);
      EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer->get()) % 256, 0);
    }
  }
}

// Each word of the pool starts as its own index. Blocks leave it for host memory on the stream, and
// for device memory by a copier; then each set comes back by the other way, in new places.
TEST_P(StreamTest, CopiesBlocksOutAndBackIn) {
  constexpr int kLayers = 3;
  constexpr int kBlocks = 900;
  constexpr int kMoved = 200;
  constexpr int kWords = 4100;  // Of a block in one layer.
  std::vector<int32_t> expected(size_t{kLayers} * kBlocks * kWords);
  std::iota(expected.begin(), expected.end(), 0);
  const DeviceArray words(backend(), expected);
  const KvPool pool = {words.data(), kLayers, kBlocks, kWords * sizeof(int32_t)};
  const DeviceArray<char> device(backend(), kMoved * pool.block_bytes());
  const absl::StatusOr<Buffer> host = backend().AllocateHost(kMoved * pool.block_bytes());
  ABSL_ASSERT_OK(host);
  const std::vector<int32_t> blocks = random_.Permutation(kBlocks);
  const auto copies = [&](int set, void* outside) {
    std::vector<BlockCopy> list(kMoved);
    for (int i = 0; i < kMoved; ++i) {
      list[i] = {blocks[set * kMoved + i], static_cast<char*>(outside) + i * pool.block_bytes()};
    }
    return list;
  };
  const std::unique_ptr<BlockCopier> copier = backend().CreateBlockCopier();
  const auto copy_beside = [&](CopyDirection direction, const std::vector<BlockCopy>& list) {
    std::jthread([&] { copier->Copy({pool, direction, list}); }).join();
  };

  backend().Synchronize();
  backend().CopyBlocks({pool, CopyDirection::kOutOfPool, copies(0, host->get())});
  copy_beside(CopyDirection::kOutOfPool, copies(1, device.data()));
  backend().Synchronize();
  EXPECT_EQ(static_cast<int32_t*>(host->get())[(kLayers + 2) * kWords + 7],
            (2 * kBlocks + blocks[1]) * kWords + 7);
  copy_beside(CopyDirection::kIntoPool, copies(2, host->get()));
  backend().CopyBlocks({pool, CopyDirection::kIntoPool, copies(3, device.data())});

  for (int layer = 0; layer < kLayers; ++layer) {
    const auto start = [&](int i) {
      return &expected[(layer * kBlocks + blocks[i]) * size_t{kWords}];
    };
    for (int i = 0; i < 2 * kMoved; ++i) std::copy_n(start(i), kWords, start(2 * kMoved + i));
  }
  EXPECT_TRUE(words.Read() == expected);
}

TEST_P(StreamTest, ZeroesOnlyItsRange) {
  const DeviceArray<int32_t> array(backend(), std::vector<int32_t>{1, 2, 3, 4, 5});
  backend().Zero(array.data() + 1, 3 * sizeof(int32_t));
  EXPECT_THAT(array.Read(), ElementsAre(1, 0, 0, 0, 5));
}

TEST_P(StreamTest, EventWaitsForWhatCameBeforeIt) {
  // Large enough that the copies are still running when Wait is called.
  constexpr size_t kBytes = 16 << 20;
  const DeviceBytes device(backend(), kBytes);
  const absl::StatusOr<Buffer> source = backend().AllocateHost(kBytes);
  const absl::StatusOr<Buffer> target = backend().AllocateHost(kBytes);
  ABSL_ASSERT_OK(source);
  ABSL_ASSERT_OK(target);
  const std::unique_ptr<Event> event = backend().CreateEvent();
  event->Wait();  // Never recorded.

  for (const char value : {'a', 'b', 'c'}) {
    std::fill_n(static_cast<char*>(source->get()), kBytes, value);
    backend().CopyToDevice(device.data(), source->get(), kBytes);
    backend().CopyToHost(target->get(), device.data(), kBytes);
    event->Record();
    backend().Zero(device.data(), kBytes);
    event->Wait();
    EXPECT_EQ(static_cast<const char*>(target->get())[kBytes - 1], value);
  }
  backend().Synchronize();
}

// Each call adds one to what the one before it returned. The sizes take both ways of copying.
TEST_P(StreamTest, HostCallsFeedEachOtherInAndOutOfGraphs) {
  if (backend().device().is_host) GTEST_SKIP() << "the host does not call itself";
  for (const size_t count : {1, 1025, 8192, 8193}) {
    std::vector<int32_t> expected(count);
    std::iota(expected.begin(), expected.end(), 0);
    const DeviceArray device(backend(), expected);
    const absl::StatusOr<Buffer> host = backend().AllocateHost(count * sizeof(int32_t));
    ABSL_ASSERT_OK(host);
    std::span words(static_cast<int32_t*>(host->get()), count);
    const auto increment = [](void* argument) {
      for (int32_t& word : *static_cast<std::span<int32_t>*>(argument)) ++word;
    };
    const auto call_twice = [&] {
      for (int call = 0; call < 2; ++call) {
        backend().StartHostCall(
            {increment, &words, {{words.data(), device.data(), words.size_bytes()}}});
        backend().Zero(device.data(), words.size_bytes());
        backend().FinishHostCall({device.data(), words.data(), words.size_bytes()});
      }
    };

    call_twice();
    const std::unique_ptr<Graph> graph = backend().Capture(call_twice);
    for (int launch = 0; launch < 4; ++launch) graph->Launch();
    std::iota(expected.begin(), expected.end(), 10);
    EXPECT_EQ(device.Read(), expected);
  }
}

// Each launch embeds the token that the one before it sampled, with no wait between them.
TEST_P(StreamTest, GraphRunsOnlyWhenLaunchedAndFeedsItself) {
  constexpr int kSize = 64;
  constexpr int kStep = 5;
  // Token t embeds as the t-th unit vector, whose logits favour token t + kStep.
  std::vector<HostPart> table = {{HostMatrix(kSize, kSize)}};
  std::vector<HostPart> head = {{HostMatrix(kSize, kSize)}};
  for (int token = 0; token < kSize; ++token) {
    table[0].values[token][token] = 1;
    head[0].values[(token + kStep) % kSize][token] = 1;
  }
  const LoadedWeight table_weight = LoadParts(backend(), table);
  const LoadedWeight head_weight = LoadParts(backend(), head);
  const DeviceArray<int32_t> token(backend(), std::vector<int32_t>{0});
  const DeviceArray<int32_t> index(backend(), std::vector<int32_t>{0});
  const DeviceArray gain(backend(), std::vector<float>(kSize, 1));
  const DeviceArray params(backend(), std::vector<SampleParams>(1));
  const DeviceArray<SampleResult> results(backend(), 1);
  const DeviceArray<float> scratch(backend(), kSize);
  const DeviceMatrix hidden(backend(), dtype(), 1, kSize);
  const DeviceMatrix normed(backend(), dtype(), 1, kSize);
  const DeviceMatrix logits(backend(), DType::kF32, 1, kSize);
  const auto step = [&] {
    backend().Embed({.out = hidden.view(),
                     .table = table_weight.weight,
                     .token_table = token.data(),
                     .token_indices = index.data()});
    backend().AddNorm({.out = normed.view(), .residual = hidden.view(), .gain = gain.data()});
    backend().Linear({.out = logits.view(), .in = normed.view(), .weight = head_weight.weight});
    backend().Sample({.logits = logits.view(),
                      .params = params.data(),
                      .token_table = token.data(),
                      .results = results.data(),
                      .scratch = scratch.data()});
  };

  step();
  const std::unique_ptr<Graph> graph = backend().Capture(step);
  EXPECT_THAT(token.Read(), ElementsAre(kStep));
  for (int launch = 0; launch < 9; ++launch) graph->Launch();
  step();
  EXPECT_THAT(token.Read(), ElementsAre(11 * kStep));
}

}  // namespace
}  // namespace baton
