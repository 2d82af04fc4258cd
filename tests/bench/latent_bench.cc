// Times latent attention at DeepSeek's sizes; see kUsage. Each figure covers the whole op: storing
// the tokens, attending, and the products before and after.
#include <cmath>
#include <cstdio>
#include <string_view>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "kernels/latent_ops.h"
#include "tests/bench/support/op_bench.h"

namespace baton {
namespace {

constexpr char kUsage[] = "usage: latent_bench [--heads N] [--fp8] [--deterministic] [--cpu]";

constexpr int kLength = 2048;
constexpr int kMaxSeqs = 128;
constexpr int kCalls = 8;

struct Options {
  int num_heads = 16;  // DeepSeek-V2-Lite's.
  bool fp8_kv_cache = false;
  bool deterministic = false;
  bool on_cpu = false;
};

Options ParseOptions(int argc, char** argv) {
  Options options;
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    if (word == "--fp8") {
      options.fp8_kv_cache = true;
    } else if (word == "--deterministic") {
      options.deterministic = true;
    } else if (word == "--cpu") {
      options.on_cpu = true;
    } else {
      QCHECK(word == "--heads" && i + 1 < argc) << kUsage;
      QCHECK(absl::SimpleAtoi(argv[++i], &options.num_heads)) << kUsage;
    }
  }
  return options;
}

class Bench : public OpBench {
 public:
  explicit Bench(const Options& options) : OpBench(options.on_cpu) {
    const LatentShape shape = {options.num_heads, 512, 64, 128, 128};
    QCHECK_OK(backend_->Prepare({.max_num_tokens = kLength,
                                 .max_num_seqs = kMaxSeqs,
                                 .batch_invariant = options.deterministic,
                                 .fp8_kv_cache = options.fp8_kv_cache,
                                 .latent_attention = true}));
    QCHECK_OK(backend_->latent_ops()->Prepare(shape));
    key_up_ = Load(shape.num_heads * shape.latent_dim, shape.key_dim);
    value_up_ = Load(shape.num_heads * shape.value_dim, shape.latent_dim);
    const int head_dim = shape.latent_dim + shape.rotary_dim;
    const Matrix cache = Normal(kCacheBlocks * kBlockSize, head_dim, backend_->kv_dtype());
    args_ = {.out = Normal(kLength, shape.num_heads * shape.value_dim),
             .queries = Normal(kLength, shape.num_heads * (shape.key_dim + shape.rotary_dim)),
             .latents = Normal(kLength, head_dim),
             .cache = {cache.data, cache.dtype, kCacheBlocks, 1, head_dim, /*latent=*/true},
             .shape = shape,
             .key_up = key_up_.weight,
             .value_up = value_up_.weight,
             .latent_gain = Floats(1, shape.latent_dim),
             .epsilon = 1e-6F,
             .cos_sin = Floats(kLength, shape.rotary_dim),
             .scale = 1 / std::sqrt(static_cast<float>(shape.key_dim + shape.rotary_dim))};
    absl::PrintF("%s; %d heads, %s KV\n", backend_->device().name, shape.num_heads,
                 NameOf(cache.dtype));
  }

  // A few sequences stay in L2 from one call to the next, so their figures show only latency.
  void Decode(int count) {
    const double seconds = Time({{count, 1, kLength}});
    const double bytes = 1.0 * count * kLength / kBlockSize * args_.cache.block_bytes();
    absl::PrintF("decode %d x %d: %.1f us, %.0f GB/s\n", count, kLength, seconds * 1e6,
                 bytes / seconds / 1e9);
  }

  // Counts the multiply-adds of the absorbed form, over the causal half.
  void Prompt(int length) {
    const double seconds = Time({{1, length, length}});
    const LatentShape& shape = args_.shape;
    const double per_head = (2 * shape.latent_dim + shape.rotary_dim) * (length + 1) / 2.0 +
                            shape.latent_dim * (shape.key_dim + shape.value_dim);
    absl::PrintF("prompt of %d: %.1f us, %.2f TFLOP/s\n", length, seconds * 1e6,
                 2 * per_head * shape.num_heads * length / seconds / 1e12);
  }

 private:
  LoadedWeight Load(int rows, int cols) {
    return OrDie(backend_->LoadWeight({.parts = {{.rows = rows, .random_seed = 1}}, .cols = cols}));
  }

  const float* Floats(int rows, int cols) {
    return static_cast<const float*>(Normal(rows, cols, DType::kF32).data);
  }

  double Time(const std::vector<Sequences>& groups) {
    LatentAttentionArgs args = args_;
    args.batch = MakeBatch(groups);
    args.out.rows = args.queries.rows = args.latents.rows = args.batch.num_tokens;
    LatentOps& ops = *backend_->latent_ops();
    ops.Plan(args.batch);
    return Seconds(backend_->device().is_host ? 1 : kCalls, [&](int) { ops.Attend(args); });
  }

  LoadedWeight key_up_;
  LoadedWeight value_up_;
  LatentAttentionArgs args_;
};

}  // namespace
}  // namespace baton

int main(int argc, char** argv) {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  baton::Bench bench(baton::ParseOptions(argc, argv));
  for (const int count : {1, 8, baton::kMaxSeqs}) bench.Decode(count);
  bench.Prompt(baton::kLength);
}
