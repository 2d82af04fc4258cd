// Times a back end's ops, and whole forward passes, at the shape of one model; see kUsage.
//
// Weights, activations and KV are random. Each figure is the median of several graph replays.
#include <chrono>
#include <cstdio>
#include <map>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "tests/bench/support/op_bench.h"
#include "worker/model/decoder.h"
#include "worker/model/modules.h"

namespace baton {
namespace {

constexpr char kUsage[] = R"(usage: kernel_bench MODEL_FOLDER [FLAG...] SECTION...
sections:
  attention, sample   that op
  linear              each of a layer's four matrix products
  gemms               those of all layers, in one graph
  decode, prefill     whole steps
flags:
  --rows N,N,...             the tokens of linear and gemms, and the sequences of decode
  --quantization NAME        the weights' encoding
  --kv-cache-dtype fp8
  --tensor-parallel-size N   rank 0's share of the work, with the collective left out
  --deterministic
  --device cpu)";

constexpr int kMaxTokens = 8192;
constexpr int kMaxSeqs = 256;
constexpr DType kDType = DType::kBF16;

struct Options {
  std::string model;
  std::vector<std::string> sections;
  std::vector<int> rows;  // Empty is each section's own.
  std::string quantization;
  bool fp8_kv_cache = false;
  int tensor_parallel_size = 1;
  bool deterministic = false;
  bool on_cpu = false;
};

int ParseCount(std::string_view text) {
  int count = 0;
  QCHECK(absl::SimpleAtoi(text, &count) && count > 0 && count <= kMaxTokens)
      << text << " is not a number from 1 to " << kMaxTokens;
  return count;
}

Options ParseOptions(const std::vector<std::string>& words) {
  QCHECK_GE(words.size(), 2U) << kUsage;
  Options options = {.model = words[0]};
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (!word.starts_with("--")) {
      options.sections.push_back(word);
      continue;
    }
    if (word == "--deterministic") {
      options.deterministic = true;
      continue;
    }
    QCHECK_LT(++i, words.size()) << word << " needs a value";
    const std::string& value = words[i];
    if (word == "--rows") {
      for (const std::string_view count : absl::StrSplit(value, ',')) {
        options.rows.push_back(ParseCount(count));
      }
    } else if (word == "--quantization") {
      options.quantization = value;
    } else if (word == "--kv-cache-dtype" && value == "fp8") {
      options.fp8_kv_cache = true;
    } else if (word == "--tensor-parallel-size") {
      options.tensor_parallel_size = ParseCount(value);
    } else {
      QCHECK(word == "--device" && value == "cpu") << kUsage;
      options.on_cpu = true;
    }
  }
  return options;
}

// Leaves the other ranks out, so that one rank's own work can be timed on one device.
class NoCollective final : public Collective {
 public:
  std::string id() const override { return ""; }
  absl::Status Join(std::chrono::milliseconds /*timeout*/) override { return absl::OkStatus(); }
  void AllReduce(const Matrix& /*matrix*/) override {}
  void AllGather(const AllGatherArgs& /*args*/) override {}
  void Abort() override {}
  absl::Status status() const override { return absl::OkStatus(); }
};

class Bench : public OpBench {
 public:
  explicit Bench(const Options& options)
      : OpBench(options.on_cpu),
        rows_(options.rows),
        whole_spec_(OrDie(ReadModelSpec(options.model))),
        shard_(OrDie(PlanShard(whole_spec_, 0, options.tensor_parallel_size))),
        spec_(LocalSpec(whole_spec_, shard_)),
        checkpoint_(OrDie(OpenCheckpoint(options.model, {true, options.quantization, kDType}))) {
    OpShapes shapes = OpShapesOf(spec_, {kMaxTokens, kMaxSeqs}, kDType);
    shapes.batch_invariant = options.deterministic;
    shapes.fp8_kv_cache = options.fp8_kv_cache;
    QCHECK_OK(backend_->Prepare(shapes));
    cache_ = LayerCache(spec_, backend_->kv_dtype());
    cache_.num_blocks = kCacheBlocks;
    cache_.data =
        Normal(kCacheBlocks, static_cast<int>(cache_.block_elements()), cache_.dtype).data;
    absl::PrintF("%s; %s weights, %s KV, rank 0 of %d\n", backend_->device().name,
                 options.quantization.empty() ? NameOf(kDType) : options.quantization,
                 NameOf(cache_.dtype), shard_.size);
  }

  ~Bench() { backend_->Synchronize(); }

  void Attention() {
    QCHECK(!spec_.is_latent()) << "latent_bench times this model's attention";
    const Matrix qkv = Normal(kMaxTokens, spec_.qkv_size());
    const Matrix out = Normal(kMaxTokens, spec_.query_size());
    const auto time = [&](Sequences sequences) {
      const Batch batch = MakeBatch({sequences});
      backend_->PlanAttention(batch);
      const float scale = spec_.layers[0].attention_scale;
      return Seconds(10, [&](int) {
        backend_->Attention({out.Top(batch.num_tokens), qkv.Top(batch.num_tokens), batch, cache_,
                             spec_.num_heads, scale});
      });
    };
    for (const Sequences s :
         {Sequences{1, 1, 1024}, {1, 1, 131072}, {32, 1, 1024}, {128, 1, 2048}, {256, 1, 1500}}) {
      const double seconds = time(s);
      const double bytes = 2.0 * s.count * s.seq_len * spec_.kv_size() * SizeOf(cache_.dtype);
      absl::PrintF("decode attention %d x %d: %.1f us, %.0f GB/s\n", s.count, s.seq_len,
                   seconds * 1e6, bytes / seconds / 1e9);
    }
    for (const Sequences s : {Sequences{1, 1024, 1024}, {8, 1024, 1024}, {1, 8192, 8192}}) {
      const double seconds = time(s);
      const double operations = 2.0 * s.count * s.seq_len * s.seq_len * spec_.query_size();
      absl::PrintF("causal attention %d x %d: %.1f us, %.0f TFLOP/s\n", s.count, s.seq_len,
                   seconds * 1e6, operations / seconds / 1e12);
    }
  }

  void Linear() {
    const int hidden = spec_.hidden_size;
    TimeLinear("qkv_proj", spec_.qkv_size(), hidden, Activation::kNone);
    TimeLinear("o_proj", hidden, spec_.query_size(), Activation::kNone);
    TimeLinear("up_proj", spec_.up_size(), hidden, spec_.activation);
    TimeLinear("down_proj", hidden, spec_.intermediate_size, Activation::kNone);
  }

  // Each product prepares its own input, which in a step the op before it may have done.
  void Gemms() {
    QCHECK(!spec_.is_latent() && !spec_.has_experts()) << "gemms needs a plain, dense model";
    ModelSpec layers_only = whole_spec_;
    layers_only.vocab_size = shard_.size;
    const Shard shard = OrDie(PlanShard(layers_only, 0, shard_.size));
    const ModelWeights weights =
        OrDie(LoadWeights({layers_only, *checkpoint_, NamesIn(layers_only, *checkpoint_), shard},
                          *backend_, /*host=*/nullptr));
    const Matrix normed = Normal(kMaxTokens, spec_.hidden_size);
    const Matrix qkv = Normal(kMaxTokens, spec_.qkv_size());
    const Matrix attended = Normal(kMaxTokens, spec_.query_size());
    const Matrix up = Normal(kMaxTokens, spec_.up_size());
    const Matrix activated = Normal(kMaxTokens, spec_.intermediate_size);
    const Matrix delta = Normal(kMaxTokens, spec_.hidden_size);
    const double num_weights =
        static_cast<double>(spec_.num_layers()) * spec_.hidden_size *
        (spec_.qkv_size() + spec_.query_size() + spec_.up_size() + spec_.intermediate_size);
    for (const int rows : RowsOr({1, 16, 32, 256, kMaxTokens})) {
      const double seconds = Seconds(1, [&](int) {
        for (const auto& [mixer, feed_forward] : weights.layers) {
          backend_->Linear({qkv.Top(rows), normed.Top(rows), mixer.qkv.weight});
          backend_->Linear({delta.Top(rows), attended.Top(rows), mixer.output.weight});
          backend_->Linear({activated.Top(rows), normed.Top(rows), feed_forward.up.weight, nullptr,
                            spec_.activation, spec_.gated(), up.data, feed_forward.down.weight});
          backend_->Linear({.out = delta.Top(rows),
                            .in = activated.Top(rows),
                            .weight = feed_forward.down.weight,
                            .in_is_prepared = true});
        }
      });
      absl::PrintF("all layers' GEMMs, %d rows: %.3f ms, %.0f GB/s, %.0f TFLOP/s\n", rows,
                   seconds * 1e3, weights.storage.size_bytes / seconds / 1e9,
                   2 * num_weights * rows / seconds / 1e12);
    }
  }

  void Sample() {
    SampleArgs args = {.logits = Normal(kMaxSeqs, spec_.vocab_size, DType::kF32)};
    args.scratch = static_cast<float*>(Allocate(args.logits.size_bytes()));
    args.token_table = Upload(std::vector<int32_t>(1));
    args.results = Upload(std::vector<SampleResult>(kMaxSeqs));
    const std::pair<const char*, SampleParams> settings[] = {
        {"greedy", {}},
        {"top-p", {.temperature = 0.8F, .top_p = 0.95F}},
        {"top-k and top-p", {.temperature = 0.8F, .top_k = 50, .top_p = 0.95F}},
        {"20 logprobs", {.num_logprobs = 20}}};
    for (const auto& [name, params] : settings) {
      args.params = Upload(std::vector<SampleParams>(kMaxSeqs, params));
      for (const int rows : {1, kMaxSeqs}) {
        args.logits.rows = rows;
        absl::PrintF("sample %d rows, %s: %.1f us\n", rows, name,
                     Seconds(4, [&](int) { backend_->Sample(args); }) * 1e6);
      }
    }
  }

  void Decode() {
    for (const int count : RowsOr({1, 4, 8, 16, 32, 128, 256})) {
      if (count > kMaxSeqs) continue;
      absl::PrintF("decode step %d x 1024: %.3f ms\n", count, Forward({{count, 1, 1024}}) * 1e3);
    }
  }

  void Prefill() {
    for (const int tokens : {1024, kMaxTokens}) {
      absl::PrintF("prefill step %d: %.2f ms\n", tokens, Forward({{1, tokens, tokens}}) * 1e3);
    }
    absl::PrintF("mixed step 255 x 1500 + 1000: %.2f ms\n",
                 Forward({{255, 1, 1500}, {1, 1000, 1000}}) * 1e3);
  }

 private:
  std::vector<int> RowsOr(const std::vector<int>& usual) const {
    return rows_.empty() ? usual : rows_;
  }

  // Goes round several weights, since one would stay in L2.
  void TimeLinear(const char* name, int rows, int cols, Activation activation) {
    const bool gated = activation != Activation::kNone && spec_.gated();
    std::vector<LoadedWeight> weights(8);
    for (size_t layer = 0; layer < weights.size(); ++layer) {
      const WeightPart part =
          OrDie(checkpoint_->GetMatrix(absl::StrCat(layer, ".", name), {rows, cols}));
      weights[layer] = OrDie(backend_->LoadWeight({{part}, cols, gated}));
    }
    const Matrix in = Normal(kMaxTokens, cols);
    const Matrix out = Normal(kMaxTokens, gated ? rows / 2 : rows);
    void* scratch = Allocate(Matrix{nullptr, in.dtype, kMaxTokens, rows}.size_bytes());
    for (const int tokens : RowsOr({1, 16, 32, 256, kMaxTokens})) {
      const double seconds = Seconds(static_cast<int>(weights.size()), [&](int call) {
        backend_->Linear({out.Top(tokens), in.Top(tokens), weights[call].weight, nullptr,
                          activation, gated, scratch});
      });
      absl::PrintF("linear %s, %d rows: %.1f us, %.0f GB/s, %.0f TFLOP/s\n", name, tokens,
                   seconds * 1e6, weights[0].size_bytes / seconds / 1e9,
                   2.0 * rows * cols * tokens / seconds / 1e12);
    }
  }

  void LoadDecoder() {
    decoder_ = OrDie(Decoder::Load(whole_spec_, *checkpoint_, *backend_,
                                   {kMaxTokens, kMaxSeqs, kMaxTokens}, shard_,
                                   shard_.size > 1 ? &no_collective_ : nullptr));
    absl::PrintF("weights held: %.3f GB\n", decoder_->weight_bytes() / 1e9);
  }

  // Every layer uses the same cache, which the weights push out of L2 in between.
  double Forward(const std::vector<Sequences>& groups) {
    if (decoder_ == nullptr) LoadDecoder();
    const Batch batch = MakeBatch(groups);
    std::vector<int32_t> counting(kMaxTokens);
    std::iota(counting.begin(), counting.end(), 0);
    const int32_t* indices = Upload(counting);
    const std::vector<KvCache> caches(spec_.num_layers(), cache_);
    return Seconds(1, [&](int) {
      decoder_->Forward(batch, indices, indices, indices, batch.num_seqs, caches);
    });
  }

  const std::vector<int> rows_;
  const ModelSpec whole_spec_;
  const Shard shard_;
  const ModelSpec spec_;  // The shard's.
  const std::unique_ptr<Checkpoint> checkpoint_;
  NoCollective no_collective_;
  std::unique_ptr<Decoder> decoder_;
  KvCache cache_;
};

}  // namespace
}  // namespace baton

int main(int argc, char** argv) {
  using baton::Bench;
  const std::map<std::string, void (Bench::*)()> sections = {
      {"attention", &Bench::Attention}, {"linear", &Bench::Linear}, {"gemms", &Bench::Gemms},
      {"sample", &Bench::Sample},       {"decode", &Bench::Decode}, {"prefill", &Bench::Prefill}};
  const baton::Options options = baton::ParseOptions({argv + 1, argv + argc});
  for (const std::string& name : options.sections) {
    QCHECK(sections.contains(name)) << "there is no section called " << name;
  }
  setvbuf(stdout, nullptr, _IOLBF, 0);
  Bench bench(options);
  for (const std::string& name : options.sections) (bench.*sections.at(name))();
}
