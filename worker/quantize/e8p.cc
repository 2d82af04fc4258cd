#include "worker/quantize/e8p.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/formats/e8p_codebook.h"
#include "kernels/formats/e8p_matrix.h"
#include "kernels/formats/rotation.h"
#include "kernels/sampling_noise.h"

namespace baton {
namespace {

// A rotation is two products with small matrices, which this keeps of about equal order.
constexpr int kMaxChunk = 128;
// The root mean squares of the weights that are tried, in the codebook's units. The first is the
// best for plain rounding; errors that are fed back need more room.
constexpr float kSpreads[] = {1.03F, 0.9F, 0.78F};

// Turns each column of a contiguous matrix by the inverse of a side's rotation.
absl::Status RotateColumns(const E8pSide& side, const View& matrix, Device& device) {
  const Rotation rotation = MakeRotation(side.size(), side.odd_mix, Turn::kInverse, kMaxChunk);
  const int chunk = rotation.chunk;
  const int count = rotation.num_chunks();
  std::vector<float> signs(static_cast<size_t>(chunk) * chunk);
  for (int i = 0; i < chunk * chunk; ++i) signs[i] = HadamardSign(i / chunk, i % chunk);
  Workbench bench(device);
  ABSL_ASSIGN_OR_RETURN(float* hadamard, bench.Upload(signs));
  ABSL_ASSIGN_OR_RETURN(float* mix, bench.Upload(rotation.mix));
  ABSL_ASSIGN_OR_RETURN(const View mixed, bench.Empty(matrix.rows, matrix.cols));
  const auto view = [](void* data, int rows, int cols) {
    return View::Of({data, DType::kF32, rows, cols});
  };
  const int chunk_size = chunk * matrix.cols;
  bench.Multiply({.out = view(mixed.data, count, chunk_size),
                  .left = view(mix, count, count),
                  .right = view(matrix.data, count, chunk_size)});
  bench.Multiply({.out = matrix.Rows(0, chunk),
                  .left = view(hadamard, chunk, chunk),
                  .right = mixed.Rows(0, chunk),
                  .count = count,
                  .out_step = chunk_size,
                  .right_step = chunk_size});
  return absl::OkStatus();
}

// Replaces a contiguous matrix with what must lie between the two sides to stand for it.
absl::Status EnterBasis(const E8pSide& outputs, const E8pSide& inputs, const View& matrix,
                        Device& device) {
  Workbench bench(device);
  ABSL_ASSIGN_OR_RETURN(const float* row_signs, bench.Upload(outputs.scales));
  ABSL_ASSIGN_OR_RETURN(const float* col_signs, bench.Upload(inputs.scales));
  ABSL_ASSIGN_OR_RETURN(const View transposed, bench.Empty(matrix.cols, matrix.rows));
  bench.Run(CopyArgs{.out = transposed.Transposed(),
                     .in = matrix,
                     .row_scales = row_signs,
                     .col_scales = col_signs});
  ABSL_RETURN_IF_ERROR(RotateColumns(inputs, transposed, device));
  bench.Run(CopyArgs{matrix, transposed.Transposed()});
  return RotateColumns(outputs, matrix, device);
}

std::pair<Range, Range> Halve(Range cols) {
  const int count = RoundUp(cols.count / 2, kE8pWidth);
  return {{cols.first, count}, {cols.first + count, cols.count - count}};
}

View Block(const View& matrix, Range rows, Range cols) {
  return matrix.Rows(rows.first, rows.count).Cols(cols.first, cols.count);
}

// Factors a matrix as L D L^T in blocks of eight. `reduced` starts as the matrix and ends as L D,
// and `lower` gets the blocks of L below its diagonal.
void Factor(const View& reduced, const View& lower, Range cols, Workbench& bench) {
  if (cols.count == kE8pWidth) {
    const Range below = {cols.end(), lower.rows - cols.end()};
    bench.Run(DivideArgs{Block(lower, below, cols), Block(reduced, below, cols),
                         Block(reduced, cols, cols)});
    return;
  }
  const auto [left, right] = Halve(cols);
  const Range below = {right.first, lower.rows - right.first};
  Factor(reduced, lower, left, bench);
  bench.Multiply({.out = Block(reduced, below, right),
                  .left = Block(lower, below, left),
                  .right = Block(reduced, right, left).Transposed(),
                  .factor = -1,
                  .accumulate = true});
  Factor(reduced, lower, right, bench);
}

// From the last columns to the first. `whole` starts with the weights as both its targets and its
// remainders, which end as the errors.
void RoundWithFeedback(const NearestE8pArgs& whole, const View& lower, Range cols,
                       Workbench& bench) {
  const Range rows = {0, whole.targets.rows};
  if (cols.count == kE8pWidth) {
    NearestE8pArgs some = whole;
    some.targets = Block(whole.targets, rows, cols);
    some.remainders = Block(whole.remainders, rows, cols);
    some.codes += cols.first / kE8pWidth;
    return bench.Run(some);
  }
  const auto [left, right] = Halve(cols);
  RoundWithFeedback(whole, lower, right, bench);
  bench.Multiply({.out = Block(whole.targets, rows, left),
                  .left = Block(whole.remainders, rows, right),
                  .right = Block(lower, right, left),
                  .accumulate = true});
  RoundWithFeedback(whole, lower, left, bench);
}

// What the modules that read one input have in common.
struct InputBasis {
  E8pSide side;
  View gram;  // Rotated.
  View lower;
};

absl::StatusOr<InputBasis> MakeBasis(const InputGroup& group, const View& gram, float damping,
                                     uint64_t seed, Workbench& bench) {
  const int size = gram.rows;
  InputBasis basis = {.side = RandomE8pSide(size, seed)};
  ABSL_ASSIGN_OR_RETURN(basis.gram, bench.Empty(size, size));
  ABSL_ASSIGN_OR_RETURN(basis.lower, bench.Empty(size, size));
  bench.Run(CopyArgs{basis.gram, gram});
  ABSL_RETURN_IF_ERROR(EnterBasis(basis.side, basis.side, basis.gram, bench.device()));

  ABSL_ASSIGN_OR_RETURN(std::vector<float> diagonal,
                        ReadGramDiagonal(basis.gram, group, bench.device()));
  const auto mean =
      static_cast<float>(std::accumulate(diagonal.begin(), diagonal.end(), 0.0) / size);
  for (float& value : diagonal) value += mean > 0 ? damping * mean : 1;
  Workbench scratch(bench.device());
  ABSL_ASSIGN_OR_RETURN(float* damped, scratch.Upload(diagonal));
  ABSL_ASSIGN_OR_RETURN(const View reduced, scratch.Empty(size, size));
  scratch.Run(CopyArgs{reduced, basis.gram});
  scratch.Run(CopyArgs{DiagonalOf(reduced), View::Of({damped, DType::kF32, size, 1})});
  Factor(reduced, basis.lower, {0, size}, scratch);
  return basis;
}

struct Encoded {
  std::vector<uint16_t> codes;
  float scale = 0;
  Energy lost;
};

absl::StatusOr<Encoded> Encode(const View& weights, float scale, const InputBasis& basis,
                               Device& device) {
  Workbench bench(device);
  NearestE8pArgs args = {.code_stride = weights.cols / kE8pWidth};
  ABSL_ASSIGN_OR_RETURN(args.patterns,
                        bench.Upload(std::vector(kE8pPatterns.begin(), kE8pPatterns.end())));
  ABSL_ASSIGN_OR_RETURN(args.codes, bench.Array<uint16_t>(weights.size() / kE8pWidth));
  for (View* copy : {&args.targets, &args.remainders}) {
    ABSL_ASSIGN_OR_RETURN(*copy, bench.Empty(weights.rows, weights.cols));
    bench.Run(CopyArgs{*copy, weights, scale > 0 ? 1 / scale : 0});
  }
  RoundWithFeedback(args, basis.lower, {0, weights.cols}, bench);
  bench.Run(CopyArgs{args.remainders, args.remainders, scale});
  ABSL_ASSIGN_OR_RETURN(const Energy lost, bench.Measure(args.remainders, basis.gram));
  return Encoded{bench.Read(args.codes, weights.size() / kE8pWidth), scale, lost};
}

absl::Status WriteSide(const Module& module, const E8pSide& side, std::string_view scales_suffix,
                       std::string_view mix_suffix, ModelWriter& writer) {
  const auto halves = [](const std::vector<float>& values) {
    std::vector<uint16_t> narrowed(values.size());
    std::ranges::transform(values, narrowed.begin(), FloatToHalf);
    return narrowed;
  };
  ABSL_RETURN_IF_ERROR(
      writer.Add(module, scales_suffix, "F16", {side.size()}, halves(side.scales)));
  const int order = OddPart(side.size());
  if (order == 1) return absl::OkStatus();
  return writer.Add(module, mix_suffix, "F16", {order, order}, halves(side.odd_mix));
}

absl::Status QuantizeModule(const Module& module, const InputBasis& basis, uint64_t seed,
                            Device& device, ModelWriter& writer) {
  Workbench bench(device);
  const E8pSide outputs = RandomE8pSide(module.rows(), seed);
  ABSL_ASSIGN_OR_RETURN(const View weights, bench.Upload(module.part, module.cols));
  ABSL_RETURN_IF_ERROR(EnterBasis(outputs, basis.side, weights, device));
  ABSL_ASSIGN_OR_RETURN(const Energy whole, bench.Measure(weights, basis.gram));
  const auto size = static_cast<float>(std::sqrt(whole.weights / module.size()));
  Encoded best = {.lost = {.outputs = std::numeric_limits<double>::infinity()}};
  for (const float spread : kSpreads) {
    ABSL_ASSIGN_OR_RETURN(Encoded encoded, Encode(weights, size / spread, basis, device));
    ABSL_RETURN_IF_ERROR(writer.Check());
    if (!(encoded.lost.outputs < best.lost.outputs)) break;
    best = std::move(encoded);
  }
  if (best.codes.empty()) {
    return absl::DataLossError(absl::StrCat("rounding ", module.name, " overflowed"));
  }

  ABSL_RETURN_IF_ERROR(
      writer.Add(module, "Qidxs", "I16", {module.rows(), module.cols / kE8pWidth}, best.codes));
  ABSL_RETURN_IF_ERROR(WriteSide(module, basis.side, "SU", "had_left", writer));
  ABSL_RETURN_IF_ERROR(WriteSide(module, outputs, "SV", "had_right", writer));
  ABSL_RETURN_IF_ERROR(writer.Add(module, "Wscale", "F32", {}, std::vector{best.scale}));
  // QuIP-for-all's layers expect this placeholder.
  ABSL_RETURN_IF_ERROR(writer.Add(module, "weight", "F16", {}, std::vector<uint16_t>{0}));
  return writer.EndModule(module, best.lost.Over(whole));
}

}  // namespace

absl::Status QuantizeToE8p(const LayerOutline& outline, float damping, uint64_t seed,
                           Calibration& calibration, Device& device, ModelWriter& writer) {
  uint64_t num_sides = 0;
  for (const InputGroup& group : outline) {
    Workbench bench(device);
    ABSL_ASSIGN_OR_RETURN(const View gram, calibration.GramOf(group, outline, bench));
    ABSL_ASSIGN_OR_RETURN(const InputBasis basis,
                          MakeBasis(group, gram, damping, SplitMix(seed, num_sides++), bench));
    for (const Site& site : group.sites) {
      for (const Module& module : site.modules) {
        ABSL_RETURN_IF_ERROR(
            QuantizeModule(module, basis, SplitMix(seed, num_sides++), device, writer));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace baton
