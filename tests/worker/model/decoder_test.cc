// What the decoder computes is checked against transformers in tests/e2e/parity_test.py, and
// across ranks in sharded_parity_test.py. These tests cover loading, and what the decoder asks of a
// back end.
#include "worker/model/decoder.h"

#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/formats/named_encodings.h"
#include "tests/support/safetensors_file.h"
#include "tests/support/temp_dir.h"
#include "worker/model/layer_decoder.h"

namespace baton {
namespace {

using ::absl_testing::IsOk;
using ::testing::Each;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Pointwise;

constexpr int kVocab = 32;
constexpr int kHidden = 64;
constexpr DecoderLimits kLimits = {.max_num_tokens = 8, .max_num_seqs = 2, .max_model_len = 16};

// Notes the name of each call, and computes nothing.
class RecordingBackend final : public Backend {
 public:
  DeviceInfo device() const override { return {}; }
  MemoryInfo memory() const override { return {}; }
  absl::Status Prepare(const OpShapes& /*shapes*/) override { return absl::OkStatus(); }
  DType activation_dtype() const override { return DType::kBF16; }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    calls += "Allocate ";
    if (bytes > max_allocation) return absl::ResourceExhaustedError("out of device memory");
    return Buffer(std::malloc(bytes), [](void* memory) { std::free(memory); });
  }
  absl::StatusOr<Buffer> AllocateHost(size_t bytes) override { return Allocate(bytes); }
  absl::StatusOr<LoadedWeight> LoadWeight(const WeightSource& source) override {
    calls += "LoadWeight ";
    size_t rows = 0;
    for (const WeightPart& part : source.parts) rows += part.rows;
    matrix_bytes += rows * source.cols * SizeOf(DType::kBF16);
    return LoadedWeight{};
  }

  void CopyToDevice(void*, const void*, size_t) override { calls += "CopyToDevice "; }
  void CopyToHost(void*, const void*, size_t) override { calls += "CopyToHost "; }
  void Zero(void*, size_t) override { calls += "Zero "; }
  void CopyBlocks(const CopyBlocksArgs&) override { calls += "CopyBlocks "; }
  std::unique_ptr<BlockCopier> CreateBlockCopier() override { return nullptr; }
  std::unique_ptr<Event> CreateEvent() override { return nullptr; }
  void Synchronize() override { calls += "Synchronize "; }
  std::unique_ptr<Graph> Capture(absl::FunctionRef<void()>) override { return nullptr; }

  void Embed(const EmbedArgs&) override { calls += "Embed "; }
  void AddNorm(const AddNormArgs&) override { calls += "AddNorm "; }
  void Linear(const LinearArgs&) override { calls += "Linear "; }
  void RopeStore(const RopeStoreArgs&) override { calls += "RopeStore "; }
  void PlanAttention(const Batch&) override { calls += "PlanAttention "; }
  void Attention(const AttentionArgs&) override { calls += "Attention "; }
  void Sample(const SampleArgs&) override { calls += "Sample "; }
  void Adapt(const AdaptArgs&) override { calls += "Adapt "; }
  void Activate(const ActivateArgs&) override { calls += "Activate "; }

  std::string calls;
  size_t matrix_bytes = 0;
  size_t max_allocation = SIZE_MAX;
};

// Notes its ops among a back end's calls.
class RecordingCollective final : public Collective {
 public:
  explicit RecordingCollective(std::string& calls) : calls_(calls) {}

  std::string id() const override { return ""; }
  absl::Status Join(std::chrono::milliseconds /*timeout*/) override { return absl::OkStatus(); }
  void AllReduce(const Matrix&) override { calls_ += "AllReduce "; }
  void AllGather(const AllGatherArgs&) override { calls_ += "AllGather "; }
  void Abort() override {}
  absl::Status status() const override { return absl::OkStatus(); }

 private:
  std::string& calls_;
};

class DecoderTest : public testing::Test {
 protected:
  DecoderTest() {
    dir_.Write("config.json", R"({"model_type": "llama", "vocab_size": 32, "hidden_size": 64,
        "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1})");
    spec_ = ReadModelSpec(dir_.path()).value();
    dummy_ = OpenCheckpoint(dir_.path(), {.dummy = true}).value();
  }

  // Loads tensors_ into recorder_.
  absl::Status Load() {
    dir_.Write("model.safetensors", SafetensorsFile(tensors_));
    ABSL_ASSIGN_OR_RETURN(const auto checkpoint, OpenCheckpoint(dir_.path(), {}));
    recorder_.matrix_bytes = 0;
    return Decoder::Load(spec_, *checkpoint, recorder_, kLimits).status();
  }

  // Loads one rank's part of dummy_ into recorder_.
  std::unique_ptr<Decoder> LoadRank(int rank, int size) {
    recorder_.matrix_bytes = 0;
    const Shard shard = PlanShard(spec_, rank, size).value();
    return Decoder::Load(spec_, *dummy_, recorder_, kLimits, shard, &collective_).value();
  }

  TempDir dir_;
  ModelSpec spec_;
  std::unique_ptr<Checkpoint> dummy_;
  RecordingBackend recorder_;
  RecordingCollective collective_{recorder_.calls};
  std::vector<TestTensor> tensors_ = {
      {"model.embed_tokens.weight", {kVocab, kHidden}},
      {"model.layers.0.input_layernorm.weight", {kHidden}},
      {"model.layers.0.self_attn.q_proj.weight", {kHidden, kHidden}},
      {"model.layers.0.self_attn.k_proj.weight", {kHidden, kHidden}},
      {"model.layers.0.self_attn.v_proj.weight", {kHidden, kHidden}},
      {"model.layers.0.self_attn.o_proj.weight", {kHidden, kHidden}},
      {"model.layers.0.post_attention_layernorm.weight", {kHidden}},
      {"model.layers.0.mlp.gate_proj.weight", {128, kHidden}},
      {"model.layers.0.mlp.up_proj.weight", {128, kHidden}},
      {"model.layers.0.mlp.down_proj.weight", {kHidden, 128}},
      {"model.norm.weight", {kHidden}},
      {"lm_head.weight", {kVocab, kHidden}},
  };
};

TEST_F(DecoderTest, AnyMissingOrMisshapenTensorStopsTheLoadBeforeItAllocates) {
  for (TestTensor& tensor : tensors_) {
    const TestTensor sound = tensor;
    tensor.name = "something.else";
    EXPECT_THAT(Load().message(), HasSubstr(absl::StrCat("no tensor ", sound.name)));
    tensor = sound;
    --tensor.shape.back();
    EXPECT_THAT(Load().message(), HasSubstr(absl::StrCat(sound.name, " has shape")));
    tensor = sound;
  }
  EXPECT_EQ(recorder_.calls, "");
  EXPECT_THAT(Load(), IsOk());
}

TEST_F(DecoderTest, ABiasThatTheConfigPromisesMustBeThere) {
  spec_.qkv_bias = true;
  EXPECT_THAT(Load().message(), HasSubstr("no tensor model.layers.0.self_attn.q_proj.bias"));
}

TEST_F(DecoderTest, TiedEmbeddingsAreHeldOnceUnlessTheCopiesDiffer) {
  const size_t untied_bytes = 2 * kHidden * (2 * kVocab + 4 * kHidden + 3 * 128);
  ASSERT_THAT(Load(), IsOk());
  EXPECT_EQ(recorder_.matrix_bytes, untied_bytes);

  spec_.tied_embeddings = true;
  const size_t tied_bytes = untied_bytes - 2 * kHidden * kVocab;
  ASSERT_THAT(Load(), IsOk());
  EXPECT_EQ(recorder_.matrix_bytes, tied_bytes);

  tensors_.back().value = 2;
  ASSERT_THAT(Load(), IsOk());
  EXPECT_EQ(recorder_.matrix_bytes, untied_bytes);

  tensors_.pop_back();
  ASSERT_THAT(Load(), IsOk());
  EXPECT_EQ(recorder_.matrix_bytes, tied_bytes);
}

TEST_F(DecoderTest, RefusesWhatCannotBeLoaded) {
  recorder_.max_allocation = 1024;
  EXPECT_TRUE(absl::IsResourceExhausted(Load()));
  spec_.max_context = kLimits.max_model_len - 1;
  EXPECT_THAT(Load().message(), HasSubstr("16 is more than the model's context of 15"));
}

TEST_F(DecoderTest, AStepOnlyEnqueuesOps) {
  spec_.layers.resize(2);
  const auto decoder = Decoder::Load(spec_, *dummy_, recorder_, kLimits).value();
  const std::vector<KvCache> caches(2);
  const std::string_view layer = "AddNorm Linear RopeStore Attention Linear AddNorm Linear Linear ";
  const std::string body = absl::StrCat("PlanAttention Embed ", layer, layer);
  for (const int num_logit_rows : {0, 2}) {
    recorder_.calls.clear();
    const Matrix logits =
        decoder->Forward({.num_tokens = 3}, nullptr, nullptr, nullptr, num_logit_rows, caches);
    EXPECT_EQ(recorder_.calls, num_logit_rows == 0 ? body : body + "AddNorm Linear ");
    EXPECT_EQ(logits.dtype, DType::kF32);
    EXPECT_EQ(logits.rows, num_logit_rows);
    EXPECT_EQ(logits.cols, kVocab);
  }
}

TEST_F(DecoderTest, ARankSumsTwiceALayerAndGathersTheLogits) {
  spec_.layers.resize(2);
  const std::vector<KvCache> caches(2);
  // The model has one head, which rank 1 only repeats.
  for (const int rank : {0, 1}) {
    const std::unique_ptr<Decoder> decoder = LoadRank(rank, 2);
    const std::string layer =
        absl::StrCat("AddNorm Linear RopeStore ", rank == 0 ? "Attention Linear" : "Zero",
                     " AllReduce AddNorm Linear Linear AllReduce ");
    recorder_.calls.clear();
    const Matrix logits = decoder->Forward({.num_tokens = 3}, nullptr, nullptr, nullptr, 2, caches);
    EXPECT_EQ(recorder_.calls, absl::StrCat("PlanAttention Embed AllReduce ", layer, layer,
                                            "AddNorm Linear AllGather "));
    EXPECT_EQ(logits.cols, kVocab);
  }
}

TEST_F(DecoderTest, TheRanksOfLlama8BHoldEachWeightOnce) {
  dir_.Write("config.json", R"({"model_type": "llama", "vocab_size": 128256,
      "intermediate_size": 14336, "num_key_value_heads": 8})");
  spec_ = ReadModelSpec(dir_.path()).value();
  // The published count of parameters, less the norms.
  const size_t whole_bytes = 2 * (8'030'261'248 - 65 * 4096);
  for (const int size : {2, 3, 4, 8}) {
    size_t total_bytes = 0;
    for (int rank = 0; rank < size; ++rank) {
      LoadRank(rank, size);
      EXPECT_LE(recorder_.matrix_bytes, 1.05 * whole_bytes / size);
      total_bytes += recorder_.matrix_bytes;

      const Shard shard = PlanShard(spec_, rank, size).value();
      EXPECT_EQ(ForecastWeightBytes(spec_, *dummy_, shard, DType::kBF16).value(),
                recorder_.matrix_bytes + 65 * 4096 * sizeof(float));
    }
    EXPECT_EQ(total_bytes, whole_bytes) << "size " << size;
  }
}

TEST_F(DecoderTest, TheForecastForGpt2IsItsPublishedSize) {
  dir_.Write("config.json", R"({"model_type": "gpt2"})");
  spec_ = ReadModelSpec(dir_.path()).value();
  EXPECT_EQ(
      ForecastWeightBytes(spec_, *dummy_, PlanShard(spec_, 0, 1).value(), DType::kF32).value(),
      sizeof(float) * 124'439'808);
}

TEST_F(DecoderTest, TheForecastsForMixturesAreTheirPublishedSizes) {
  const auto forecast = [](std::string_view name) {
    const auto folder = std::filesystem::path(BATON_BENCH) / name;
    const ModelSpec spec = ReadModelSpec(folder).value();
    const auto dummy = OpenCheckpoint(folder, {.dummy = true}).value();
    return ForecastWeightBytes(spec, *dummy, PlanShard(spec, 0, 1).value(), DType::kF32).value();
  };
  EXPECT_EQ(forecast("qwen3-30b-a3b"), sizeof(float) * 30'532'122'624);
  EXPECT_EQ(forecast("deepseek-v2-lite"), sizeof(float) * 15'706'484'224);
}

TEST_F(DecoderTest, RandomExpertsHaveTheTypesThatLlamaCppGivesThem) {
  dir_.Write("config.json", R"({"num_hidden_layers": 32, "num_local_experts": 8})");
  dummy_ = OpenCheckpoint(dir_.path(), {.dummy = true, .quantization = "q4_k_m"}).value();
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"6.mlp.experts.7.down_proj", "q6_k"},
      {"7.mlp.experts.6.down_proj", "q4_k"},
      {"6.mlp.experts.6.up_proj", "q4_k"},
      {"7.self_attn.k_proj", "q8_0"},
      {"7.self_attn.o_proj", "q5_k"}};
  for (const auto& [module, type] : cases) {
    const auto part = dummy_->GetMatrix(absl::StrCat("model.layers.", module), {16, 256});
    EXPECT_EQ(part->quantized->encoding(), FindEncoding(type)) << module;
  }
}

TEST_F(DecoderTest, QuantizedTiedEmbeddingsAreHeldOnce) {
  dummy_ = OpenCheckpoint(dir_.path(), {.dummy = true, .quantization = "q8_0"}).value();
  ASSERT_NE(dummy_->GetMatrix("lm_head", {kVocab, kHidden, false, true})->quantized, nullptr);
  LoadRank(0, 2);
  const size_t untied_bytes = recorder_.matrix_bytes;
  spec_.tied_embeddings = true;
  LoadRank(0, 2);
  EXPECT_EQ(recorder_.matrix_bytes, untied_bytes - 2 * kHidden * kVocab / 2);
}

// One prompt on the CPU, whose device memory is the host's.
class CpuPrompt {
 public:
  CpuPrompt(const ModelSpec& spec, std::vector<int32_t> prompt)
      : tokens(std::move(prompt)), query_starts_{0, static_cast<int32_t>(tokens.size())} {
    EXPECT_THAT(backend->Prepare(OpShapesOf(spec, kLimits, DType::kBF16)), IsOk());
    KvPool pool = {.num_layers = spec.num_layers(),
                   .num_blocks = 1,
                   .layer_block_bytes = LayerCache(spec, backend->kv_dtype()).block_bytes()};
    storage_ = backend->Allocate(pool.block_bytes()).value();
    pool.data = storage_.get();
    caches = LayerCaches(spec, backend->kv_dtype(), pool);
  }

  Batch batch() const {
    return {.num_tokens = query_starts_[1],
            .num_seqs = 1,
            .positions = kCountUp,
            .slots = kCountUp,
            .query_starts = query_starts_,
            .seq_lens = &query_starts_[1],
            .block_table_starts = kCountUp,
            .block_tables = kCountUp};
  }

  std::vector<float> Read(const Matrix& matrix) const {
    backend->Synchronize();
    const auto* values = static_cast<const float*>(matrix.data);
    return {values, values + matrix.rows * matrix.cols};
  }

  static constexpr int32_t kCountUp[] = {0, 1, 2, 3, 4, 5, 6, 7};
  const std::unique_ptr<Backend> backend = CreateCpuBackend(1);
  const std::vector<int32_t> tokens;
  std::vector<KvCache> caches;

 private:
  const int32_t query_starts_[2];
  Buffer storage_;
};

std::vector<float> LogitsOf(const ModelSpec& spec, const Checkpoint& checkpoint,
                            CpuPrompt& prompt) {
  const auto decoder = Decoder::Load(spec, checkpoint, *prompt.backend, kLimits).value();
  return prompt.Read(decoder->Forward(prompt.batch(), prompt.tokens.data(), CpuPrompt::kCountUp,
                                      &CpuPrompt::kCountUp[prompt.tokens.size() - 1], 1,
                                      prompt.caches));
}

std::vector<float> DummyLogits(const ModelSpec& spec, const Checkpoint& dummy,
                               const std::vector<int32_t>& tokens) {
  CpuPrompt prompt(spec, tokens);
  return LogitsOf(spec, dummy, prompt);
}

// What a layer has cached depends on all the layers before it.
TEST_F(DecoderTest, OneLayerAtATimeCachesWhatTheWholeDecoderDoes) {
  spec_.layers.resize(3, spec_.layers[0]);
  CpuPrompt whole(spec_, {1, 2, 3});
  LogitsOf(spec_, *dummy_, whole);

  CpuPrompt parts(spec_, whole.tokens);
  const auto decoder = LayerDecoder::Create(spec_, *parts.backend, kLimits).value();
  const Buffer storage = parts.backend->Allocate(sizeof(float) * 3 * kHidden).value();
  const Matrix hidden = {storage.get(), DType::kF32, 3, kHidden};
  ASSERT_THAT(decoder->LoadEmbeddings(*dummy_), IsOk());
  decoder->Embed(parts.batch(), parts.tokens.data(), CpuPrompt::kCountUp, hidden);
  for (int layer = 0; layer < 3; ++layer) {
    ASSERT_THAT(decoder->LoadLayer(*dummy_, layer), IsOk());
    std::string shown;
    decoder->Run(parts.batch(), parts.caches[0], hidden, [&](const ProjectionInput& input) {
      absl::StrAppend(&shown, ModulesOf(spec_.names, 0, input.projection).back(), " ",
                      input.in.cols, " ");
    });
    EXPECT_EQ(shown,
              "model.layers.0.self_attn.v_proj 64 model.layers.0.self_attn.o_proj 64 "
              "model.layers.0.mlp.up_proj 64 model.layers.0.mlp.down_proj 128 ");
    const auto block = [](const KvCache& cache) {
      return Matrix{cache.data, cache.dtype, 1, static_cast<int>(cache.block_elements())};
    };
    EXPECT_EQ(parts.Read(block(parts.caches[0])), whole.Read(block(whole.caches[layer])));
  }
}

// Attention that averages a sequence would leave its tokens with the same 8 experts.
TEST_F(DecoderTest, RandomWeightsSpreadTheRoutesOfADeepModel) {
  dir_.Write("config.json", R"({"model_type": "qwen3_moe", "vocab_size": 32, "hidden_size": 1024,
      "num_hidden_layers": 16, "num_attention_heads": 16, "moe_intermediate_size": 32,
      "num_experts": 64})");
  spec_ = ReadModelSpec(dir_.path()).value();
  dummy_ = OpenCheckpoint(dir_.path(), {.dummy = true}).value();
  CpuPrompt prompt(spec_, {1, 2, 3, 4, 5, 6, 7, 8});
  const auto decoder = LayerDecoder::Create(spec_, *prompt.backend, kLimits).value();
  const Buffer storage = prompt.backend->Allocate(sizeof(float) * 8 * 1024).value();
  const Matrix hidden = {storage.get(), DType::kF32, 8, 1024};
  ASSERT_THAT(decoder->LoadEmbeddings(*dummy_), IsOk());
  decoder->Embed(prompt.batch(), prompt.tokens.data(), CpuPrompt::kCountUp, hidden);
  std::set<int32_t> experts;
  for (int layer = 0; layer < spec_.num_layers(); ++layer) {
    ASSERT_THAT(decoder->LoadLayer(*dummy_, layer), IsOk());
    decoder->Run(prompt.batch(), prompt.caches[0], hidden, [&](const ProjectionInput& input) {
      if (input.projection != Projection::kExpertUp) return;
      prompt.backend->Synchronize();
      experts = {input.routes.experts, input.routes.experts + 8 * input.routes.top_k};
    });
  }
  prompt.backend->Synchronize();  // The last layer still uses the buffers.
  // Independent choices would reach 42 on average.
  EXPECT_GE(experts.size(), 34);
}

TEST_F(DecoderTest, RandomWeightsGiveRepeatableLogitsThatDependOnThePrompt) {
  const std::vector<float> logits = DummyLogits(spec_, *dummy_, {1, 2, 3});
  EXPECT_EQ(DummyLogits(spec_, *dummy_, {1, 2, 3}), logits);
  EXPECT_THAT(DummyLogits(spec_, *dummy_, {9, 2, 3}), Not(Pointwise(FloatNear(1e-4), logits)));
  // With gains of 1, each logit is a sum of kHidden weights times inputs whose mean square is 1.
  const float deviation = kRandomWeightStddev * std::sqrt(static_cast<float>(kHidden));
  EXPECT_THAT(logits, Each(FloatNear(0, 6 * deviation)));
  EXPECT_THAT(logits, Not(Each(FloatNear(0, deviation))));
}

}  // namespace
}  // namespace baton
