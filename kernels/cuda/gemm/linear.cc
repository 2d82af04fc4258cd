#include "kernels/cuda/gemm/linear.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "kernels/cuda/gemm/skinny_gemm.h"
#include "kernels/cuda/quantized/launchers.h"

namespace baton::cuda {
namespace {

// A piece this large is a full-speed product for cuBLASLt.
constexpr size_t kMaxWidenedBytes = size_t{128} << 20;

// From so many tokens on, cuBLASLt's speed repays writing the weight out and reading it back.
constexpr int kMinWidenedTokens = 192;
constexpr int kMinWidenedTokensSm90 = 1536;

// What cuBLASLt and the element-wise kernels need of a row's start and length.
constexpr int kColumnMultiple = 8;

size_t WideBandBytes(const Segment& segment) { return size_t{2} * kBandRows * segment.cols; }

int BandsPerPiece(const Segment& segment) {
  const size_t num_pieces = CeilDiv(segment.num_bands() * WideBandBytes(segment), kMaxWidenedBytes);
  return CeilDiv<int>(segment.num_bands(), num_pieces);
}

}  // namespace

LinearRunner::LinearRunner(const OpShapes& shapes, Allocator allocate, void* library_workspace)
    : shapes_(shapes),
      allocate_(std::move(allocate)),
      library_(library_workspace, shapes.batch_invariant) {}

absl::Status LinearRunner::ReserveFor(const Stream& stream, const Weight& weight) {
  const size_t num_tokens = shapes_.max_num_tokens;
  if (weight.dtype == DType::kFp8) {
    ABSL_RETURN_IF_ERROR(inputs_.Grow(num_tokens * weight.cols, allocate_));
    return input_scales_.Grow(num_tokens * sizeof(float), allocate_);
  }
  for (const Segment& segment : LayoutOf(weight).segments) {
    if (ShouldWiden(stream, weight, shapes_.max_num_tokens)) {
      ABSL_RETURN_IF_ERROR(
          widened_.Grow(BandsPerPiece(segment) * WideBandBytes(segment), allocate_));
    }
    if (segment.input_columns != nullptr) {
      ABSL_RETURN_IF_ERROR(
          inputs_.Grow(num_tokens * segment.cols * SizeOf(shapes_.dtype), allocate_));
    }
  }
  return absl::OkStatus();
}

bool LinearRunner::IsSkinny(int num_tokens) const {
  return num_tokens <= kMaxSkinnyRows && !shapes_.batch_invariant;
}

bool LinearRunner::ShouldWiden(const Stream& stream, const Weight& weight, int num_tokens) const {
  const auto is_aligned = [](const Segment& segment) {
    return segment.rows % kColumnMultiple == 0;
  };
  if (!std::ranges::all_of(LayoutOf(weight).segments, is_aligned)) return false;
  // The portable tile GEMM is too slow to take a long prompt.
  if (shapes_.batch_invariant) return !stream.use_sm90_kernels;
  return num_tokens >= (stream.use_sm90_kernels ? kMinWidenedTokensSm90 : kMinWidenedTokens);
}

Fp8Rows LinearRunner::fp8_input() const {
  return {static_cast<uint8_t*>(inputs_.data()), static_cast<float*>(input_scales_.data())};
}

Fp8Rows LinearRunner::PrepareInput(const Matrix& out, const Weight& reader) {
  const bool as_fp8 = reader.dtype == DType::kFp8 && !IsSkinny(out.rows);
  prepared_ = as_fp8 ? out.data : nullptr;
  return as_fp8 ? fp8_input() : Fp8Rows{};
}

void LinearRunner::Run(const Stream& stream, const LinearArgs& args) {
  CHECK(args.weight.layout == nullptr || args.in.rows <= shapes_.max_num_tokens);
  const bool is_prepared = std::exchange(prepared_, nullptr) == args.in.data && args.in_is_prepared;
  const QuantizedLayout& layout = LayoutOf(args.weight);
  const bool has_tiles = !layout.segments.empty();
  if (!has_tiles && IsSkinny(args.in.rows)) {
    return LaunchSkinnyGemm(stream, args, layout.fp8_scales);
  }
  const bool widens = has_tiles && ShouldWiden(stream, args.weight, args.in.rows);
  const bool interleaved = has_tiles && layout.segments[0].interleaved;
  if (has_tiles && !widens && args.gated == interleaved) return RunTileGemm(stream, args);

  const bool has_activation = args.activation != Activation::kNone;
  const Matrix product = has_activation
                             ? Matrix{args.scratch, shapes_.dtype, args.in.rows, args.weight.rows}
                             : args.out;
  if (widens) {
    MultiplyWidened(stream, args, product);
  } else if (has_tiles) {
    RunTileGemm(stream, {.out = product, .in = args.in, .weight = args.weight});
  } else if (layout.fp8_scales != nullptr) {
    MultiplyFp8(stream, args, product, is_prepared);
  } else {
    library_.Multiply(stream, {.out = product, .in = args.in, .weight = args.weight});
  }
  if (!has_activation && args.bias == nullptr) return;
  LaunchBiasActivation(stream, args, {product, interleaved}, PrepareInput(args.out, args.reader));
}

void LinearRunner::MultiplyFp8(const Stream& stream, const LinearArgs& args, const Matrix& product,
                               bool is_prepared) {
  const Fp8Rows input = fp8_input();
  if (!is_prepared) LaunchBiasActivation(stream, {.out = args.in}, {args.in}, input);
  library_.Multiply(stream, {.out = product,
                             .in = {input.codes, DType::kFp8, args.in.rows, args.in.cols},
                             .weight = args.weight,
                             .in_scales = input.scales,
                             .weight_scales = LayoutOf(args.weight).fp8_scales});
}

void LinearRunner::MultiplyWidened(const Stream& stream, const LinearArgs& args,
                                   const Matrix& product) {
  for (const Segment& segment : LayoutOf(args.weight).segments) {
    const Matrix in = OrderInput(stream, args.in, segment);
    const int bands_per_piece = BandsPerPiece(segment);
    for (int band = 0; band < segment.num_bands(); band += bands_per_piece) {
      const int rows = std::min(bands_per_piece * kBandRows, segment.rows - band * kBandRows);
      const Matrix wide = {widened_.data(), shapes_.dtype, rows, segment.cols};
      LaunchWiden(stream, wide, segment, band);
      library_.Multiply(stream, {.out = product,
                                 .in = in,
                                 .weight = {wide.data, wide.dtype, wide.rows, wide.cols},
                                 .first_out_col = segment.first_row + band * kBandRows});
    }
  }
}

void LinearRunner::RunTileGemm(const Stream& stream, const LinearArgs& args) {
  std::span<const Segment> rest = LayoutOf(args.weight).segments;
  while (!rest.empty()) {
    TileGemmArgs gemm = {.out = args.out,
                         .in = OrderInput(stream, args.in, rest[0]),
                         .bias = args.bias,
                         .activation = args.activation};
    // Segments share a launch if they read the same input.
    for (; !rest.empty() && gemm.num_segments < kMaxLaunchSegments; rest = rest.subspan(1)) {
      if (gemm.num_segments > 0 && rest[0].input_columns != gemm.segments[0].input_columns) break;
      gemm.segments[gemm.num_segments++] = rest[0];
    }
    if (stream.use_sm90_kernels) {
      LaunchTileGemmSm90(stream, gemm, shapes_.batch_invariant);
    } else {
      LaunchTileGemm(stream, gemm, shapes_.batch_invariant);
    }
  }
}

Matrix LinearRunner::OrderInput(const Stream& stream, const Matrix& in, const Segment& segment) {
  if (segment.input_columns == nullptr) return in;
  const Matrix ordered = {inputs_.data(), in.dtype, in.rows, segment.cols};
  LaunchGatherColumns(stream, ordered, in, segment.input_columns);
  return ordered;
}

}  // namespace baton::cuda
