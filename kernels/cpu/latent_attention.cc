// Latent attention is paged attention with one KV head, between two products for each head.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/op_context.h"
#include "kernels/cpu/panels.h"
#include "kernels/cpu/rowwise.h"
#include "kernels/latent_ops.h"

namespace baton::cpu {
namespace {

// The tokens of one task of a product.
constexpr int kTaskTokens = 96;

// The first `size` of every `stride` columns of a matrix.
struct HeadColumns {
  float* Of(int token, int head) const { return RowOf(matrix, token) + head * stride; }

  Matrix matrix;
  int stride;
  int size;
};

// What one thread needs to run Linear by itself.
class HeadMultiplier {
 public:
  explicit HeadMultiplier(int max_size)
      : in_(kTaskTokens * max_size),
        out_(kTaskTokens * (max_size + kPanelRows)),
        workspace_(LinearWorkspaceBytes({.cols = max_size}) / sizeof(float)) {}

  // Multiplies some tokens' `head` by that head's rows of `weight`.
  void Multiply(const HeadColumns& out, const HeadColumns& in, const Weight& weight, int head,
                int first_token, int num_tokens) {
    for (int i = 0; i < num_tokens; ++i) {
      std::copy_n(in.Of(first_token + i, head), in.size, &in_[i * in.size]);
    }
    // A head's rows may begin inside a panel.
    const int first_row = head * out.size;
    const int skipped = first_row % kPanelRows;
    Weight panels = weight;
    panels.data = static_cast<const char*>(weight.data) +
                  PanelRowOffset(weight, first_row / kPanelRows, 0) * SizeOf(weight.dtype);
    panels.rows = skipped + out.size;
    Linear({.out = {out_.data(), DType::kF32, num_tokens, panels.rows},
            .in = {in_.data(), DType::kF32, num_tokens, in.size},
            .weight = panels},
           workspace_.data(), this_thread_);
    for (int i = 0; i < num_tokens; ++i) {
      std::copy_n(&out_[i * panels.rows + skipped], out.size, out.Of(first_token + i, head));
    }
  }

 private:
  ThreadPool this_thread_{1};
  hwy::AlignedVector<float> in_;
  hwy::AlignedVector<float> out_;
  hwy::AlignedVector<float> workspace_;
};

class CpuLatentOps final : public LatentOps {
 public:
  explicit CpuLatentOps(const OpContext& context) : context_(context) {}

  absl::Status Prepare(const LatentShape& shape) override {
    const auto is_multiple = [](int size) { return size > 0 && size % kHeadDimMultiple == 0; };
    if (std::min({shape.num_heads, shape.key_dim, shape.value_dim}) <= 0 ||
        !is_multiple(shape.latent_dim) || !is_multiple(shape.rotary_dim)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the CPU back end needs latent and rotary sizes that are multiples of %d, and no size of "
          "0; this has %d heads with latent %d, rotary %d, key %d and value %d",
          kHeadDimMultiple, shape.num_heads, shape.latent_dim, shape.rotary_dim, shape.key_dim,
          shape.value_dim));
    }
    const int head_dim = shape.latent_dim + shape.rotary_dim;
    absorbed_ = {nullptr, DType::kF32, context_.shapes.max_num_tokens, shape.num_heads * head_dim};
    ABSL_ASSIGN_OR_RETURN(storage_, MapMemory(absorbed_.size_bytes()));
    absorbed_.data = storage_.get();
    attention_.emplace(
        OpShapes{.num_heads = shape.num_heads, .num_kv_heads = 1, .head_dim = head_dim},
        shape.latent_dim, context_.pool);
    multipliers_.resize(context_.pool.num_threads());
    for (std::unique_ptr<HeadMultiplier>& multiplier : multipliers_) {
      multiplier = std::make_unique<HeadMultiplier>(
          std::max({shape.latent_dim, shape.key_dim, shape.value_dim}));
    }
    return absl::OkStatus();
  }

  void Plan(const Batch& batch) override {
    context_.stream.Enqueue([this, batch] { attention_.value().Plan(batch); });
  }

  void Attend(const LatentAttentionArgs& args) override {
    CHECK(args.cache.latent && args.key_up.layout == nullptr && args.value_up.layout == nullptr);
    CHECK_LE(args.batch.num_tokens, absorbed_.rows);
    context_.stream.Enqueue([this, args] { Run(args); });
  }

 private:
  void Run(const LatentAttentionArgs& args) {
    const LatentShape& shape = args.shape;
    const Matrix absorbed = absorbed_.Top(args.batch.num_tokens);
    const HeadColumns queries = {args.queries, shape.key_dim + shape.rotary_dim, shape.key_dim};
    const HeadColumns latents = {absorbed, args.cache.head_dim, shape.latent_dim};
    LatentStore(args, absorbed, context_.pool);
    MultiplyHeads(latents, queries, args.key_up, absorbed.rows);
    attention_.value().Run({.out = absorbed,
                            .qkv = absorbed,
                            .batch = args.batch,
                            .cache = args.cache,
                            .num_heads = shape.num_heads,
                            .scale = args.scale});
    MultiplyHeads({args.out, shape.value_dim, shape.value_dim}, latents, args.value_up,
                  absorbed.rows);
  }

  void MultiplyHeads(const HeadColumns& out, const HeadColumns& in, const Weight& weight,
                     int num_tokens) {
    const int tasks_per_head = CeilDiv(num_tokens, kTaskTokens);
    context_.pool.ParallelFor(weight.rows / out.size * tasks_per_head, [&](int task, int thread) {
      const int first_token = task % tasks_per_head * kTaskTokens;
      multipliers_[thread]->Multiply(out, in, weight, task / tasks_per_head, first_token,
                                     std::min(kTaskTokens, num_tokens - first_token));
    });
  }

  OpContext context_;
  Buffer storage_;
  // Each head's query as the cache's tokens meet it, and then its weighted sum of their latents.
  Matrix absorbed_;
  std::optional<PagedAttention> attention_;
  std::vector<std::unique_ptr<HeadMultiplier>> multipliers_;  // By thread.
};

}  // namespace

std::shared_ptr<LatentOps> CreateLatentOps(const OpContext& context) {
  return std::make_shared<CpuLatentOps>(context);
}

}  // namespace baton::cpu
