// PlanAttention and Attention, also replayed from a graph.
#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

// One of each head size, small enough for the reference to do long prompts.
constexpr Heads kSmallHeads[] = {{3, 1, 64}, {4, 2, 128}, {1, 1, 256}};
// As models have them.
constexpr Heads kModelHeads[] = {{9, 3, 64}, {8, 2, 128}, {8, 1, 256}};

std::string Describe(const BatchShape& shape) {
  std::string text = absl::StrFormat("decodes [%s], prefills", absl::StrJoin(shape.decodes, " "));
  for (const PrefillShape& prefill : shape.prefills) {
    absl::StrAppendFormat(&text, " (%d after %d)", prefill.num_tokens, prefill.num_cached);
  }
  return text;
}

class AttentionTest : public OpTest {
 protected:
  void Use(const Heads& heads, int num_threads = kNumThreads) {
    Restart(heads, num_threads);
    heads_ = heads;
    // Not the usual value, which a kernel might assume.
    scale_ = 1.2F / std::sqrt(static_cast<float>(heads.head_dim));
  }

  DeviceMatrix NewOutput(int num_tokens) {
    return {backend(), dtype(), num_tokens, heads_.num_heads * heads_.head_dim};
  }

  void Enqueue(const DeviceMatrix& out, const DeviceMatrix& qkv, const DeviceBatch& batch,
               const DeviceMatrix& cache, int window) {
    backend().Attention({.out = out.view(),
                         .qkv = qkv.view(),
                         .batch = batch.view(),
                         .cache = heads_.AsCache(cache.view()),
                         .num_heads = heads_.num_heads,
                         .scale = scale_,
                         .sliding_window = window,
                         .softcap = softcap_});
  }

  // Plans once, as a step does, then attends twice in a row with each window.
  void Check(const BatchShape& shape, const std::vector<int>& windows = {0}) {
    const HostBatch batch(shape, random_);
    const HostMatrix cache = RandomCache(batch, heads_, kv_dtype(), random_);
    const DeviceBatch device_batch(backend(), batch);
    const DeviceMatrix device_cache(backend(), kv_dtype(), cache);
    backend().PlanAttention(device_batch.view());
    for (const int window : windows) {
      SCOPED_TRACE(absl::StrFormat("%d/%d heads of %d, window %d, %s", heads_.num_heads,
                                   heads_.num_kv_heads, heads_.head_dim, window, Describe(shape)));
      const HostMatrix qkv = AimedQueries(batch, heads_, cache, scale_, window, dtype(), random_);
      const DeviceMatrix device_qkv(backend(), dtype(), qkv);
      const DeviceMatrix first = NewOutput(qkv.rows);
      const DeviceMatrix second = NewOutput(qkv.rows);
      Enqueue(first, device_qkv, device_batch, device_cache, window);
      Enqueue(second, device_qkv, device_batch, device_cache, window);

      const ExpectedMatrix expected =
          ReferenceAttention(qkv, cache, batch, heads_, scale_, window, dtype(), softcap_);
      const absl::Status first_call = Compare(first.Read(), expected);
      ABSL_EXPECT_OK(first_call);
      if (first_call.ok()) {
        ABSL_EXPECT_OK(Compare(second.Read(), expected));
      }
    }
  }

  void CheckEveryHeadShape(const BatchShape& shape) {
    for (const int head_dim : {64, 128, 256}) {
      for (const int group_size : {1, 3, 4, 7, 8, 16, 32}) {
        const int num_kv_heads = group_size <= 7 ? 2 : 1;
        Use({group_size * num_kv_heads, num_kv_heads, head_dim});
        Check(shape);
      }
    }
  }

  Heads heads_;
  float scale_ = 0;
  float softcap_ = 0;
};
BATON_INSTANTIATE_OP_TEST(AttentionTest, AllKernelChoices());

TEST_P(AttentionTest, DecodesOneSequence) {
  for (const Heads& heads : kModelHeads) {
    Use(heads);
    for (const int length : {1, 15, 16, 17, 256, 1000, 5003}) Check({.decodes = {length}});
  }
}

TEST_P(AttentionTest, DecodesAVeryLongContext) {
  Use({5, 1, 64});
  Check({.decodes = {33000}}, {0, 4096});
}

TEST_P(AttentionTest, DecodesEveryHeadShape) {
  CheckEveryHeadShape({.decodes = {1, 15, 16, 17, 64, 65, 700}});
}

TEST_P(AttentionTest, DecodesManySequencesOfSkewedLengths) {
  for (const Heads& heads : kSmallHeads) {
    BatchShape shape{.decodes = random_.Integers(heads.head_dim == 64 ? kMaxNumSeqs : 70, 50)};
    shape.decodes[3] = 3000;
    shape.decodes[40] = 513;
    shape.decodes.back() = 1025;
    Use(heads);
    Check(shape);
  }
}

TEST_P(AttentionTest, ZeroesPaddingSequences) {
  for (const Heads& heads : kModelHeads) {
    Use(heads);
    Check({.decodes = {40, 600, 0, 0}}, {0, 20});
    Check({.decodes = {0, 17, 0, 1}});
    Check({.decodes = {0, 0}});
  }
}

TEST_P(AttentionTest, PrefillsRoundTheTileEdges) {
  for (const Heads& heads : kSmallHeads) {
    Use(heads);
    for (const int length : {1, 2, 17, 63, 64, 65, 127, 128, 129, 300, 700}) {
      Check({.prefills = {{length, 0}}});
    }
  }
}

TEST_P(AttentionTest, PrefillsAfterACachedPrefix) {
  for (const Heads& heads : kSmallHeads) {
    Use(heads);
    for (const PrefillShape prefill : std::vector<PrefillShape>{{1, 600},
                                                                {5, 2000},
                                                                {63, 1},
                                                                {64, 64},
                                                                {65, 16},
                                                                {127, 37},
                                                                {128, 128},
                                                                {129, 255},
                                                                {300, 100}}) {
      Check({.prefills = {prefill}});
    }
  }
}

TEST_P(AttentionTest, MixesDecodeAndPrefillInEveryHeadShape) {
  CheckEveryHeadShape({.decodes = {5, 300}, .prefills = {{17, 0}, {1, 40}, {66, 9}}});
}

TEST_P(AttentionTest, PrefillsManyShortSequencesBesideALongOne) {
  BatchShape shape{.decodes = {100}, .prefills = {{200, 0}}};
  for (int i = 0; i < 60; ++i) shape.prefills.push_back({1 + random_.Below(9), random_.Below(40)});
  Use(kModelHeads[0]);
  Check(shape);
}

TEST_P(AttentionTest, SlidesTheWindowInDecode) {
  for (const Heads& heads : kModelHeads) {
    Use(heads);
    Check({.decodes = {1, 19, 20, 21, 100, 101, 116, 300, 301, 556, 1000}}, {1, 20, 100, 300, 0});
    Check({.decodes = {3000}}, {1, 20, 100, 300});
  }
}

TEST_P(AttentionTest, SlidesTheWindowInPrefill) {
  for (const Heads& heads : kSmallHeads) {
    Use(heads);
    Check({.decodes = {400}, .prefills = {{330, 0}, {1, 350}, {70, 490}}}, {1, 20, 100, 300});
  }
}

TEST_P(AttentionTest, ReplaysFromAGraphWithOtherLengths) {
  Use(kModelHeads[1]);
  const HostBatch largest({.decodes = {1000, 1000, 1000, 1000}}, random_);
  DeviceBatch device_batch(backend(), largest);
  DeviceMatrix device_cache(backend(), kv_dtype(), heads_.CacheRows(largest.num_blocks),
                            heads_.head_dim);
  DeviceMatrix device_qkv(backend(), dtype(), largest.num_tokens(), heads_.qkv_cols());
  DeviceMatrix out = NewOutput(largest.num_tokens());
  const auto step = [&] {
    backend().PlanAttention(device_batch.view());
    Enqueue(out, device_qkv, device_batch, device_cache, /*window=*/0);
  };
  // As the engine does, warm up and capture on a batch of padding.
  device_batch.Write(HostBatch({.decodes = {0, 0, 0, 0}}, random_));
  step();
  const std::unique_ptr<Graph> graph = backend().Capture(step);

  for (const BatchShape& shape : std::vector<BatchShape>{{.decodes = {3, 17, 1, 40}},
                                                         {.decodes = {3500, 0, 0, 0}},
                                                         {.decodes = {300, 900, 16, 0}}}) {
    const HostBatch batch(shape, random_);
    const HostMatrix cache = RandomCache(batch, heads_, kv_dtype(), random_);
    const HostMatrix qkv = AimedQueries(batch, heads_, cache, scale_, 0, dtype(), random_);
    device_batch.Write(batch);
    device_cache.Write(cache);
    device_qkv.Write(qkv);
    out.Write(HostMatrix(qkv.rows, out.view().cols, NAN));
    graph->Launch();
    ABSL_EXPECT_OK(
        Compare(out.Read(), ReferenceAttention(qkv, cache, batch, heads_, scale_, 0, dtype())))
        << Describe(shape);
  }
}

TEST_P(AttentionTest, ReadsAnFp8Cache) {
  fp8_kv_cache_ = true;
  for (const Heads& heads : kSmallHeads) {
    Use(heads);
    ASSERT_EQ(kv_dtype(), DType::kFp8);
    Check({.decodes = {1, 17, 0, 2500}}, {0, 20});
    Check({.decodes = {300}, .prefills = {{17, 0}, {1, 40}, {140, 265}}}, {0, 150});
  }
  // More tiles than a GPU has SMs, and two blocks for each KV head's decoding queries.
  Use({20, 1, 128});
  Check({.decodes = {40}, .prefills = std::vector<PrefillShape>(140, {1, 2})});
}

TEST_P(AttentionTest, CapsScores) {
  // The first bends every score; the second is Gemma 2's.
  for (const float softcap : {3.0F, 50.0F}) {
    softcap_ = softcap;
    fp8_kv_cache_ = softcap == 3;
    for (const Heads& heads : kSmallHeads) {
      Use(heads);
      Check({.decodes = {1, 17, 0, 700}, .prefills = {{17, 0}, {70, 130}}}, {0, 20});
    }
  }
}

TEST_P(AttentionTest, TakesOtherHeadSizes) {
  for (const bool fp8 : {false, true}) {
    fp8_kv_cache_ = fp8;
    for (const Heads& heads :
         {Heads{20, 1, 32}, Heads{2, 2, 80}, Heads{6, 2, 96}, Heads{1, 1, 144}}) {
      Use(heads);
      Check({.decodes = {1, 17, 0, 900}, .prefills = {{17, 0}, {1, 40}, {70, 130}}}, {0, 20});
    }
  }
}

class OddAttentionTest : public AttentionTest {};
BATON_INSTANTIATE_OP_TEST(OddAttentionTest, CpuBackends());

TEST_P(OddAttentionTest, TakesAnyMultipleOfEightAsHeadSize) {
  for (const int head_dim : {8, 16, 24, 80, 104}) {
    Use({10, 2, head_dim});
    Check({.decodes = {5, 300}, .prefills = {{70, 230}}}, {0, 20});
  }
}

class InvariantAttentionTest : public AttentionTest {
 protected:
  // Compares a whole prompt's outputs with those of pieces of it.
  void CheckChunks(const Heads& heads) {
    constexpr int kLength = 600;
    Use(heads);
    const HostMatrix qkv = random_.Normals(kLength, heads.qkv_cols(), dtype());
    const HostBatch whole({.prefills = {{kLength, 0}}}, random_);
    const HostMatrix cache = RandomCache(whole, heads, kv_dtype(), random_);
    const auto run = [&](HostBatch batch, int window, int num_threads) {
      Use(heads, num_threads);
      batch.block_tables = whole.block_tables;
      const DeviceBatch device_batch(backend(), batch);
      const DeviceMatrix device_cache(backend(), kv_dtype(), cache);
      const DeviceMatrix device_qkv(backend(), dtype(), GatherRows(qkv, batch.positions));
      const DeviceMatrix out = NewOutput(batch.num_tokens());
      backend().PlanAttention(device_batch.view());
      Enqueue(out, device_qkv, device_batch, device_cache, window);
      return out.Read();
    };
    const BatchShape pieces[] = {
        {.decodes = {71}}, {.decodes = {257}}, {.decodes = {kLength}}, {.prefills = {{90, 470}}}};
    for (const int window : {0, 300}) {
      const HostMatrix expected = run(whole, window, 1);
      for (const BatchShape& piece : pieces) {
        const HostBatch batch(piece, random_);
        ABSL_EXPECT_OK(
            Compare(run(batch, window, 16), ExpectedMatrix(GatherRows(expected, batch.positions))))
            << Describe(piece) << ", head size " << heads.head_dim << ", window " << window;
      }
    }
  }
};
BATON_INSTANTIATE_OP_TEST(InvariantAttentionTest, InvariantBackends());

TEST_P(InvariantAttentionTest, OutputsDependOnNeitherChunkingNorThreads) {
  for (const Heads& heads : kSmallHeads) CheckChunks(heads);
  CheckChunks({2, 1, 80});
  if (GetParam().cpu_target != 0) CheckChunks({6, 2, 72});
  fp8_kv_cache_ = true;
  CheckChunks(kSmallHeads[1]);
}

}  // namespace
}  // namespace baton
