#include "kernels/latent_ops.h"

#include <memory>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda/attention/planner.h"
#include "kernels/cuda/latent/launchers.h"
#include "kernels/cuda/op_context.h"

namespace baton::cuda {
namespace {

absl::Status CheckShape(const LatentShape& shape) {
  using Product = HeadProductArgs;
  const auto is_multiple = [](int size, int of) { return size > 0 && size % of == 0; };
  if (shape.num_heads > 0 && shape.latent_dim == kLatentDim && shape.rotary_dim == kRotaryDim &&
      is_multiple(shape.key_dim, Product::kInMultiple) && shape.key_dim <= Product::kMaxInSize &&
      is_multiple(shape.value_dim, Product::kOutMultiple)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "the CUDA back end needs a latent size of %d, a rotary size of %d, a key size that is a "
      "multiple of %d up to %d and a value size that is a multiple of %d; this has %d heads with "
      "latent %d, rotary %d, key %d and value %d; use --device cpu",
      kLatentDim, kRotaryDim, Product::kInMultiple, Product::kMaxInSize, Product::kOutMultiple,
      shape.num_heads, shape.latent_dim, shape.rotary_dim, shape.key_dim, shape.value_dim));
}

class CudaLatentOps final : public LatentOps {
 public:
  explicit CudaLatentOps(OpContext context) : context_(std::move(context)) {}

  absl::Status Prepare(const LatentShape& shape) override {
    ABSL_RETURN_IF_ERROR(CheckShape(shape));
    OpShapes shapes = context_.shapes;
    shapes.num_heads = shape.num_heads;
    shapes.num_kv_heads = 1;
    shapes.head_dim = kLatentDim;
    // An SM holds one wide block or two narrow ones. Each sequence rounds its splits up, so aiming
    // lower keeps most batches of narrow blocks to one wave.
    const int rows = LatentDecodeRows(shape.num_heads);
    const int num_sms = context_.stream().num_sms;
    const int target_blocks = rows == kNarrowRows ? num_sms * 3 / 2 : num_sms;
    Backend& backend = context_.backend;
    ABSL_RETURN_IF_ERROR(planner_.Reserve(backend, shapes, rows, target_blocks));
    ABSL_ASSIGN_OR_RETURN(split_results_,
                          backend.Allocate(shapes.max_num_seqs * sizeof(SplitResults)));
    absorbed_ = {nullptr, shapes.dtype, shapes.max_num_tokens, shape.num_heads * kEntryDim};
    ABSL_ASSIGN_OR_RETURN(storage_, backend.Allocate(absorbed_.size_bytes()));
    absorbed_.data = storage_.get();
    return absl::OkStatus();
  }

  void Plan(const Batch& batch) override { planner_.Plan(context_.stream(), batch); }

  void Attend(const LatentAttentionArgs& args) override {
    CHECK(args.cache.latent && args.key_up.layout == nullptr && args.value_up.layout == nullptr);
    CHECK(args.queries.cols % 8 == 0 && args.latents.cols % 8 == 0 && args.latent_col % 8 == 0);
    CHECK_LE(args.batch.num_tokens, absorbed_.rows);
    const Stream& stream = context_.stream();
    const LatentShape& shape = args.shape;
    const Matrix absorbed = absorbed_.Top(args.batch.num_tokens);
    LaunchLatentStore(stream, args, absorbed);
    LaunchHeadProduct(stream,
                      {.out = absorbed,
                       .out_stride = kEntryDim,
                       .out_size = kLatentDim,
                       .in = args.queries.Top(absorbed.rows),
                       .in_stride = shape.key_dim + kRotaryDim,
                       .weight = args.key_up},
                      stream.carveout);
    const AbsorbedAttentionArgs attention = {
        .absorbed = absorbed,
        .batch = planner_.AsPlanned(args.batch),
        .cache = args.cache,
        .scale = args.scale,
        .work = planner_.work(),
        .split_results = static_cast<SplitResults*>(split_results_.get())};
    LaunchAbsorbedAttention(stream, attention);
    if (attention.batch.num_decode_seqs > 0) LaunchMergeSplits(stream, attention);
    // With attention's carveout this fetches its weights beside it. A prompt gains more from L1.
    const bool only_decodes = args.batch.num_decode_seqs == args.batch.num_seqs;
    LaunchHeadProduct(stream,
                      {.out = args.out,
                       .out_stride = shape.value_dim,
                       .out_size = shape.value_dim,
                       .in = absorbed,
                       .in_stride = kEntryDim,
                       .weight = args.value_up},
                      only_decodes ? kLargestCarveout : kSkinnyCarveout);
  }

 private:
  OpContext context_;
  AttentionPlanner planner_;
  Buffer split_results_;
  Buffer storage_;
  Matrix absorbed_;
};

}  // namespace

std::shared_ptr<LatentOps> CreateLatentOps(const OpContext& context) {
  return std::make_shared<CudaLatentOps>(context);
}

}  // namespace baton::cuda
