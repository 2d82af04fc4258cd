// Times the CUDA back end's ops, and whole forward passes, at the shape of one model.
//
//   kernel_bench MODEL_FOLDER [--deterministic] [attention] [linear] [sample] [decode] [prefill]
//
// Weights, activations and KV are random. Each figure is the median of several graph replays.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda_loader.h"
#include "kernels/float16.h"
#include "worker/model/decoder.h"

namespace baton {
namespace {

constexpr int kMaxTokens = 8192;
constexpr int kMaxSeqs = 256;
constexpr int kCacheBlocks = kMaxSeqs * 2048 / kBlockSize;
constexpr DType kDType = DType::kBF16;

template <typename T>
T OrDie(absl::StatusOr<T> result) {
  QCHECK_OK(result.status());
  return *std::move(result);
}

// `count` sequences that each add `query_len` tokens to reach `seq_len`.
struct Sequences {
  int count;
  int query_len;
  int seq_len;
};

class Bench {
 public:
  Bench(ModelSpec spec, bool batch_invariant)
      : spec_(std::move(spec)), backend_(OrDie(CreateCudaBackend(0))) {
    QCHECK_OK(backend_->Prepare({kDType, spec_.num_heads, spec_.num_kv_heads, spec_.head_dim,
                                 kMaxTokens, kMaxSeqs, batch_invariant}));
    cache_ = {nullptr, kDType, kCacheBlocks, spec_.num_kv_heads, spec_.head_dim};
    cache_.data = Normal(kCacheBlocks, static_cast<int>(cache_.block_elements())).data;
    absl::PrintF("%s\n", backend_->device().name);
  }

  ~Bench() { backend_->Synchronize(); }

  void Attention() {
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
      const double bytes = 2.0 * s.count * s.seq_len * spec_.kv_size() * SizeOf(kDType);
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
    TimeLinear("qkv", spec_.qkv_size(), hidden, Activation::kNone);
    TimeLinear("output", hidden, spec_.query_size(), Activation::kNone);
    TimeLinear("up", spec_.up_size(), hidden, spec_.activation);
    TimeLinear("down", hidden, spec_.intermediate_size, Activation::kNone);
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
    for (const int count : {1, 4, 8, 16, 32, 128, 256}) {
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
  void* Allocate(size_t bytes) {
    return buffers_.emplace_back(OrDie(backend_->Allocate(bytes))).get();
  }

  template <typename T>
  T* Upload(const std::vector<T>& values) {
    void* device = Allocate(values.size() * sizeof(T));
    backend_->CopyToDevice(device, values.data(), values.size() * sizeof(T));
    backend_->Synchronize();
    return static_cast<T*>(device);
  }

  // Standard normal values. Zeros would flatter a GPU, which draws less power on them.
  Matrix Normal(int rows, int cols, DType dtype = kDType) {
    constexpr int kPatternSize = 1 << 20;
    std::vector<char> pattern(kPatternSize * SizeOf(dtype));
    std::normal_distribution<float> normal;
    for (int i = 0; i < kPatternSize; ++i) StoreElement(pattern.data(), dtype, i, normal(random_));
    Matrix matrix = {nullptr, dtype, rows, cols};
    matrix.data = Allocate(matrix.size_bytes());
    for (size_t offset = 0; offset < matrix.size_bytes(); offset += pattern.size()) {
      backend_->CopyToDevice(static_cast<char*>(matrix.data) + offset, pattern.data(),
                             std::min(pattern.size(), matrix.size_bytes() - offset));
    }
    backend_->Synchronize();
    return matrix;
  }

  // The sequences' blocks are scattered over the cache, as they are after a while under load.
  Batch MakeBatch(const std::vector<Sequences>& groups) {
    std::vector<int32_t> blocks(kCacheBlocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), random_);
    std::vector<int32_t> positions, slots, seq_lens, table_starts;
    std::vector<int32_t> query_starts = {0};
    Batch batch;
    int table_start = 0;
    for (const auto [count, query_len, seq_len] : groups) {
      for (int seq = 0; seq < count; ++seq) {
        for (int position = seq_len - query_len; position < seq_len; ++position) {
          positions.push_back(position);
          slots.push_back(blocks.at(table_start + position / kBlockSize) * kBlockSize +
                          position % kBlockSize);
        }
        query_starts.push_back(query_starts.back() + query_len);
        seq_lens.push_back(seq_len);
        table_starts.push_back(table_start);
        table_start += CeilDiv(seq_len, kBlockSize);
      }
      batch.num_seqs += count;
      if (query_len == 1) batch.num_decode_seqs += count;
    }
    batch.num_tokens = query_starts.back();
    batch.positions = Upload(positions);
    batch.slots = Upload(slots);
    batch.query_starts = Upload(query_starts);
    batch.seq_lens = Upload(seq_lens);
    batch.block_table_starts = Upload(table_starts);
    batch.block_tables = Upload(blocks);
    return batch;
  }

  // The time of one call, from a graph of enqueue(0) to enqueue(calls - 1).
  double Seconds(int calls, const std::function<void(int)>& enqueue) {
    using Clock = std::chrono::steady_clock;
    const auto enqueue_all = [&] {
      for (int call = 0; call < calls; ++call) enqueue(call);
    };
    enqueue_all();
    const std::unique_ptr<Graph> graph = backend_->Capture(enqueue_all);
    const auto replay = [&](int times) {
      const Clock::time_point start = Clock::now();
      for (int i = 0; i < times; ++i) graph->Launch();
      backend_->Synchronize();
      return std::chrono::duration<double>(Clock::now() - start).count() / times;
    };
    // Enough replays in a row that waking this thread up does not count.
    replay(1);
    const auto times = static_cast<int>(std::ceil(0.02 / replay(1)));
    std::vector<double> samples(5);
    for (double& sample : samples) sample = replay(times);
    std::ranges::sort(samples);
    return samples[samples.size() / 2] / calls;
  }

  // Goes round several weights, since one would stay in L2.
  void TimeLinear(const char* name, int rows, int cols, Activation activation) {
    const bool gated = activation != Activation::kNone && spec_.gated();
    std::vector<LoadedWeight> weights(8);
    for (LoadedWeight& weight : weights) {
      weight =
          OrDie(backend_->LoadWeight({{{.rows = rows, .random_seed = random_()}}, cols, gated}));
    }
    const Matrix in = Normal(kMaxTokens, cols);
    const Matrix out = Normal(kMaxTokens, gated ? rows / 2 : rows);
    void* scratch = Allocate(Matrix{nullptr, kDType, kMaxTokens, rows}.size_bytes());
    for (const int tokens : {1, 16, 32, 256, kMaxTokens}) {
      const double seconds = Seconds(static_cast<int>(weights.size()), [&](int call) {
        backend_->Linear({out.Top(tokens), in.Top(tokens), weights[call].weight, nullptr,
                          activation, gated, scratch});
      });
      absl::PrintF("linear %s, %d rows: %.1f us, %.0f GB/s, %.0f TFLOP/s\n", name, tokens,
                   seconds * 1e6, weights[0].size_bytes / seconds / 1e9,
                   2.0 * rows * cols * tokens / seconds / 1e12);
    }
  }

  // Every layer uses the same cache, which the weights push out of L2 in between.
  double Forward(const std::vector<Sequences>& groups) {
    if (decoder_ == nullptr) {
      decoder_ =
          OrDie(Decoder::Load(spec_, nullptr, *backend_, {kMaxTokens, kMaxSeqs, kMaxTokens}));
    }
    const Batch batch = MakeBatch(groups);
    std::vector<int32_t> counting(kMaxTokens);
    std::iota(counting.begin(), counting.end(), 0);
    const int32_t* indices = Upload(counting);
    const std::vector<KvCache> caches(spec_.num_layers(), cache_);
    return Seconds(1, [&](int) {
      decoder_->Forward(batch, indices, indices, indices, batch.num_seqs, caches);
    });
  }

  ModelSpec spec_;
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Decoder> decoder_;
  KvCache cache_;
  std::mt19937 random_;
};

}  // namespace
}  // namespace baton

int main(int argc, char** argv) {
  using baton::Bench;
  const std::map<std::string, void (Bench::*)()> sections = {{"attention", &Bench::Attention},
                                                             {"linear", &Bench::Linear},
                                                             {"sample", &Bench::Sample},
                                                             {"decode", &Bench::Decode},
                                                             {"prefill", &Bench::Prefill}};
  QCHECK_GE(argc, 3) << "usage: kernel_bench MODEL_FOLDER SECTION...";
  setvbuf(stdout, nullptr, _IOLBF, 0);
  const bool deterministic = std::string(argv[2]) == "--deterministic";
  Bench bench(baton::OrDie(baton::ReadModelSpec(argv[1])), deterministic);
  for (int i = deterministic ? 3 : 2; i < argc; ++i) {
    const auto section = sections.find(argv[i]);
    QCHECK(section != sections.end()) << "there is no section called " << argv[i];
    (bench.*section->second)();
  }
}
