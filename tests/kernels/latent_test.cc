// LatentOps.
#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda_loader.h"
#include "kernels/latent_ops.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/latent_reference.h"
#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

using absl_testing::StatusIs;
using testing::HasSubstr;

constexpr LatentShape DeepSeek(int num_heads) { return {num_heads, 512, 64, 128, 128}; }

// One layer's arguments on the device.
class DeviceLayer {
 public:
  DeviceLayer(Backend& backend, const LatentInputs& inputs, const HostBatch& host_batch,
              const HostMatrix& host_cache)
      : batch(backend, host_batch),
        rows(backend, backend.activation_dtype(), inputs.rows),
        cache(backend, backend.kv_dtype(), host_cache),
        out(backend, backend.activation_dtype(), inputs.rows.rows, inputs.value_up.rows),
        ops_(*backend.latent_ops()),
        inputs_(inputs),
        key_up_(LoadParts(backend, std::vector<HostPart>{{inputs.key_up, DType::kBF16}})),
        value_up_(LoadParts(backend, std::vector<HostPart>{{inputs.value_up, DType::kF32}})),
        gain_(backend, inputs.latent_gain),
        cos_sin_(backend, inputs.cos_sin.values) {}

  // Attends twice on one plan, as two layers would.
  void Step() {
    const Matrix& slots = cache.view();
    ops_.Plan(batch.view());
    for (int layer = 0; layer < 2; ++layer) {
      ops_.Attend({.out = out.view(),
                   .queries = rows.view(),
                   .latents = rows.view(),
                   .latent_col = inputs_.latent_col,
                   .batch = batch.view(),
                   .cache = {slots.data, slots.dtype, slots.rows / kBlockSize, 1, slots.cols, true},
                   .shape = inputs_.shape,
                   .key_up = key_up_.weight,
                   .value_up = value_up_.weight,
                   .latent_gain = gain_.data(),
                   .epsilon = inputs_.epsilon,
                   .cos_sin = cos_sin_.data(),
                   .scale = inputs_.scale});
    }
  }

  DeviceBatch batch;
  DeviceMatrix rows;
  DeviceMatrix cache;
  DeviceMatrix out;

 private:
  LatentOps& ops_;
  const LatentInputs& inputs_;
  LoadedWeight key_up_;
  LoadedWeight value_up_;
  DeviceArray<float> gain_;
  DeviceArray<float> cos_sin_;
};

class LatentTest : public OpTest {
 protected:
  static constexpr int kMaxLength = 5000;

  // A back end that has no ordinary heads.
  absl::Status Start(const LatentShape& shape, int num_threads = kNumThreads) {
    device_.reset();
    device_ = GetParam().cpu_target != 0 ? CreateCpuBackend(num_threads) : *CreateCudaBackend(0);
    CHECK_OK(device_->Prepare({.dtype = GetParam().dtype,
                               .max_num_tokens = 512,
                               .max_num_seqs = kMaxNumSeqs,
                               .batch_invariant = GetParam().batch_invariant,
                               .fp8_kv_cache = fp8_kv_cache_,
                               .latent_attention = true}));
    return device_->latent_ops()->Prepare(shape);
  }

  void Use(const LatentShape& shape) {
    CHECK_OK(Start(shape));
    // Values that both 16-bit types hold.
    const auto weight = [&](int rows, int cols) {
      return RoundTo(DType::kF16, random_.Normals(rows, cols, DType::kBF16, 1 / std::sqrt(cols)));
    };
    const int head_dim = shape.latent_dim + shape.rotary_dim;
    inputs_ = {.shape = shape,
               .latent_col = shape.num_heads * (shape.key_dim + shape.rotary_dim) + 8,
               .key_up = weight(shape.num_heads * shape.latent_dim, shape.key_dim),
               .value_up = weight(shape.num_heads * shape.value_dim, shape.latent_dim),
               .latent_gain = random_.Floats(shape.latent_dim, 0.2F, 1),
               .epsilon = 0.1F,
               .cos_sin = CosSinTable(kMaxLength, shape.rotary_dim),
               // Scores so spread that a few tokens decide each output.
               .scale = 3 / std::sqrt(static_cast<float>(head_dim))};
  }

  // Draws the batch's tokens. Returns a cache of those before them, with NaN in every other slot.
  HostMatrix Draw(const HostBatch& batch) {
    const int head_dim = inputs_.shape.latent_dim + inputs_.shape.rotary_dim;
    inputs_.rows = random_.Normals(batch.num_tokens(), inputs_.latent_col + head_dim,
                                   device_->activation_dtype());
    HostMatrix cache(batch.num_blocks * kBlockSize, head_dim, NAN);
    for (int seq = 0; seq < batch.num_seqs(); ++seq) {
      for (int position = 0; position < batch.positions[batch.query_starts[seq]]; ++position) {
        std::ranges::copy(random_.Normals(1, head_dim, device_->kv_dtype()).values,
                          cache[batch.SlotOf(seq, position)].begin());
      }
    }
    return cache;
  }

  void Verify(const DeviceLayer& layer, const HostBatch& batch, const HostMatrix& before) {
    HostMatrix after = layer.cache.Read();
    after.rows = before.rows;
    after.values.resize(before.values.size());
    ABSL_ASSERT_OK(
        Compare(after, ReferenceLatentStore(inputs_, batch, before, device_->kv_dtype())));
    ABSL_EXPECT_OK(
        Compare(layer.out.Read(),
                ReferenceLatentAttention(inputs_, batch, after, device_->activation_dtype())));
  }

  void Check(const BatchShape& shape) {
    SCOPED_TRACE(absl::StrFormat("%d heads, latent %d, %d decodes, %d prefills",
                                 inputs_.shape.num_heads, inputs_.shape.latent_dim,
                                 shape.decodes.size(), shape.prefills.size()));
    const HostBatch batch(shape, random_);
    const HostMatrix cache = Draw(batch);
    DeviceLayer layer(*device_, inputs_, batch, cache);
    layer.Step();
    Verify(layer, batch, cache);
  }

  std::unique_ptr<Backend> device_;
  LatentInputs inputs_;
};
BATON_INSTANTIATE_OP_TEST(LatentTest, AllKernelChoices());

TEST_P(LatentTest, Decodes) {
  Use(DeepSeek(16));
  Check({.decodes = {1, 15, 16, 0, 17, 32, 33, 64, 65, 300, 0}});
  Check({.decodes = {kMaxLength}});
  Check({.decodes = {0, 0}});
}

TEST_P(LatentTest, DecodesManySequencesOfSkewedLengths) {
  Use(DeepSeek(2));
  BatchShape shape{.decodes = random_.Integers(150, 40)};
  shape.decodes[3] = 2000;
  shape.decodes.back() = 513;
  Check(shape);
}

TEST_P(LatentTest, Prefills) {
  Use(DeepSeek(1));
  Check({.prefills = {{200, 0}, {1, 0}, {63, 2}, {65, 31}}});
  Use(DeepSeek(16));
  Check({.prefills = {{35, 0}, {5, 300}}});
}

TEST_P(LatentTest, MixesDecodeAndPrefillWithAnyNumberOfHeads) {
  for (const int num_heads : {3, 20, 40, 128}) {
    Use(DeepSeek(num_heads));
    Check({.decodes = {5, 0, 270}, .prefills = {{1, 40}, {3, 31}}});
  }
}

TEST_P(LatentTest, TakesOtherKeyAndValueSizes) {
  for (const LatentShape& shape : {LatentShape{3, 512, 64, 192, 256}, {5, 512, 64, 32, 16}}) {
    Use(shape);
    Check({.decodes = {70}, .prefills = {{20, 3}}});
  }
}

TEST_P(LatentTest, KeepsAnFp8Cache) {
  fp8_kv_cache_ = true;
  Use(DeepSeek(5));
  Check({.decodes = {1, 17, 0, 700}, .prefills = {{17, 0}, {20, 130}}});
  Use(DeepSeek(36));
  Check({.decodes = {33, 270}});
}

TEST_P(LatentTest, ReplaysFromAGraphWithOtherLengths) {
  Use(DeepSeek(4));
  const HostBatch largest({.decodes = {500, 500, 500}}, random_);
  const HostMatrix room = Draw(largest);
  DeviceLayer layer(*device_, inputs_, largest, room);
  layer.batch.Write(HostBatch({.decodes = {0, 0, 0}}, random_));
  layer.Step();
  const std::unique_ptr<Graph> graph = device_->Capture([&] { layer.Step(); });
  for (const BatchShape& shape :
       std::vector<BatchShape>{{.decodes = {3, 400, 40}}, {.decodes = {1400, 0, 0}}}) {
    const HostBatch batch(shape, random_);
    const HostMatrix cache = Draw(batch);
    layer.batch.Write(batch);
    layer.rows.Write(inputs_.rows);
    layer.cache.Write(cache);
    graph->Launch();
    Verify(layer, batch, cache);
  }
}

TEST_P(LatentTest, RefusesASizeByName) {
  EXPECT_THAT(Start({16, 500, 64, 128, 128}),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("latent 500")));
  EXPECT_THAT(Start({16, 512, 64, 0, 128}),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("key 0")));
}

class OddLatentTest : public LatentTest {};
BATON_INSTANTIATE_OP_TEST(OddLatentTest, CpuBackends());

TEST_P(OddLatentTest, TakesSmallSizes) {
  for (const LatentShape& shape : {LatentShape{4, 16, 8, 16, 16}, {3, 40, 24, 7, 21}}) {
    Use(shape);
    Check({.decodes = {5, 300}, .prefills = {{110, 230}}});
  }
}

class InvariantLatentTest : public LatentTest {};
BATON_INSTANTIATE_OP_TEST(InvariantLatentTest, InvariantBackends());

TEST_P(InvariantLatentTest, OutputsDependOnNeitherChunkingNorThreads) {
  constexpr int kLength = 300;
  Use(DeepSeek(3));
  const HostBatch whole({.prefills = {{kLength, 0}}}, random_);
  HostMatrix cache = Draw(whole);
  const HostMatrix rows = inputs_.rows;
  const auto run = [&](HostBatch batch, int num_threads) {
    CHECK_OK(Start(inputs_.shape, num_threads));
    batch.block_tables = whole.block_tables;
    for (int i = 0; i < batch.num_tokens(); ++i) batch.slots[i] = whole.slots[batch.positions[i]];
    inputs_.rows = GatherRows(rows, batch.positions);
    DeviceLayer layer(*device_, inputs_, batch, cache);
    layer.Step();
    cache = layer.cache.Read();
    return layer.out.Read();
  };
  const HostMatrix expected = run(whole, 1);
  for (const BatchShape& piece :
       std::vector<BatchShape>{{.decodes = {71}}, {.decodes = {257}}, {.prefills = {{90, 205}}}}) {
    const HostBatch batch(piece, random_);
    ABSL_EXPECT_OK(Compare(run(batch, 8), ExpectedMatrix(GatherRows(expected, batch.positions))));
  }
}

}  // namespace
}  // namespace baton
