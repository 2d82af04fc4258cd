// For each part of the weight: the inputs are rotated, a few rows at a time are decoded into the L1
// cache and multiplied by every input, and the products are rotated.
#include "kernels/cpu/e8p_linear.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/cpu/adapt.h"
#include "kernels/cpu/e8p_layout.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/targets.h"
#include "kernels/formats/e8p_codebook.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/e8p_linear.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTaskRows = 8;
constexpr int kStretch = 512;

// Every size here is a multiple of the eight weights of a code.
using CodeTag = hn::CappedTag<float, kE8pWidth>;
constexpr CodeTag kCode;
constexpr int kCodeLanes = hn::MaxLanes(kCode);

void Butterflies(float* values, int size) {
  for (int first = 0; first < size; first += kE8pWidth) {
    HWY_UNROLL(12)
    for (int step = 0; step < 12; ++step) {
      const int distance = 1 << (step / 4);
      float* low = values + first + step % 4 / distance * 2 * distance + step % 4 % distance;
      const float high = low[distance];
      low[distance] = *low - high;
      *low += high;
    }
  }
  for (int distance = kE8pWidth; distance < size; distance *= 2) {
    for (int i = 0; i < size; i += kCodeLanes) {
      if ((i & distance) != 0) continue;
      const auto low = hn::LoadU(kCode, values + i);
      const auto high = hn::LoadU(kCode, values + i + distance);
      hn::StoreU(hn::Add(low, high), kCode, values + i);
      hn::StoreU(hn::Sub(low, high), kCode, values + i + distance);
    }
  }
}

// out = the rotation of in * scales.
void Rotate(const Rotation& rotation, const float* in, const float* scales, float* out) {
  const float* mix = rotation.mix.data();
  for (int to = 0; to < rotation.size; to += rotation.chunk, mix += rotation.num_chunks()) {
    for (int i = 0; i < rotation.chunk; i += kCodeLanes) {
      auto sum = hn::Zero(kCode);
      for (int from = i, index = 0; from < rotation.size; from += rotation.chunk, ++index) {
        const auto scaled = hn::Mul(hn::LoadU(kCode, in + from), hn::LoadU(kCode, scales + from));
        sum = hn::MulAdd(scaled, hn::Set(kCode, mix[index]), sum);
      }
      hn::StoreU(sum, kCode, out + to + i);
    }
    Butterflies(out + to, rotation.chunk);
  }
}

void Decode(const uint16_t* codes, int count, float* weights) {
  const hn::RebindToSigned<CodeTag> ints;
  HWY_ALIGN int32_t shifts[kE8pWidth];
  for (int i = 0; i < kE8pWidth; ++i) shifts[i] = E8pNibbleShift(i);
  for (int first = 0; first < count; first += kE8pWidth) {
    const auto word = hn::Set(ints, static_cast<int32_t>(kE8pWords.Of(*codes++)));
    for (int i = 0; i < kE8pWidth; i += kCodeLanes) {
      const auto nibbles = hn::And(hn::Shr(word, hn::Load(ints, shifts + i)), hn::Set(ints, 15));
      hn::Store(
          hn::MulAdd(hn::ConvertTo(kCode, nibbles), hn::Set(kCode, 0.5F), hn::Set(kCode, -3.75F)),
          kCode, weights + first + i);
    }
  }
}

// Fills kTaskRows columns of `products`, which is [num_tokens][part.rows()].
void MultiplyRows(const E8pPart& part, int first_row, const float* in, int num_tokens,
                  float* products) {
  const int64_t cols = part.cols();
  HWY_ALIGN float weights[kTaskRows][kStretch] = {};
  for (int first = 0; first < cols; first += kStretch) {
    const int depth = std::min<int>(kStretch, cols - first);
    for (int row = 0; row < kTaskRows; ++row) {
      Decode(part.codes + ((first_row + row) * cols + first) / kE8pWidth, depth, weights[row]);
    }
    for (int64_t token = 0; token < num_tokens; ++token) {
      Floats sums[kTaskRows];
      for (Floats& sum : sums) sum = hn::Zero(kFloats);
      for (int col = 0; col < depth; col += kLanes) {
        const Floats x = LoadUpTo(in + token * cols + first + col, depth - col);
        HWY_UNROLL(8)
        for (int row = 0; row < kTaskRows; ++row) {
          sums[row] = hn::MulAdd(x, hn::Load(kFloats, weights[row] + col), sums[row]);
        }
      }
      float* out = products + token * part.rows() + first_row;
      HWY_UNROLL(8)
      for (int row = 0; row < kTaskRows; ++row) {
        out[row] = (first == 0 ? 0 : out[row]) + hn::ReduceSum(kFloats, sums[row]);
      }
    }
  }
}

// Fills the part's columns of `out`. `bias` is the whole weight's, or null.
void MultiplyPart(const E8pPart& part, const Matrix& out, const float* in, const float* bias,
                  float* workspace, ThreadPool& pool) {
  const int64_t cols = part.cols();
  float* rotated = workspace;
  float* products = workspace + out.rows * cols;
  pool.ParallelFor(out.rows, [&](int token, int /*thread*/) {
    Rotate(part.of_inputs, in + token * cols, part.input_scales.data(), rotated + token * cols);
  });
  pool.ParallelFor(part.rows() / kTaskRows, [&](int task, int /*thread*/) {
    MultiplyRows(part, task * kTaskRows, rotated, out.rows, products);
  });
  pool.ParallelFor(out.rows, [&](int64_t token, int /*thread*/) {
    float* y = static_cast<float*>(out.data) + token * out.cols + part.first_row;
    Rotate(part.of_outputs, products + token * part.rows(), part.row_scales.data(), y);
    for (int row = 0; row < part.rows(); ++row) {
      y[row] =
          y[row] * part.output_scales[row] + (bias == nullptr ? 0 : bias[part.first_row + row]);
    }
  });
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

// Input rows rotated at a time, which bounds the workspace.
constexpr int kSlabRows = 64;

HWY_EXPORT(MultiplyPart);

using Layout = std::vector<E8pPart>;

}  // namespace

absl::StatusOr<LoadedWeight> LoadE8pWeight(std::span<const E8pMatrix* const> parts,
                                           ThreadPool& pool) {
  const auto layout = std::make_shared<Layout>();
  Weight weight = {.data = &kE8pWeightTag, .cols = parts[0]->cols(), .layout = layout.get()};
  for (const E8pMatrix* part : parts) weight.rows += part->rows();
  const int64_t codes_per_row = weight.cols / kE8pWidth;
  size_t bytes = weight.rows * codes_per_row * sizeof(uint16_t);
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<void> memory, MapMemory(bytes));

  int first_row = 0;
  for (const E8pMatrix* matrix : parts) {
    uint16_t* codes = static_cast<uint16_t*>(memory.get()) + first_row * codes_per_row;
    pool.ParallelFor(matrix->rows(), [&](int row, int /*thread*/) {
      matrix->ReadCodes(row, codes + row * codes_per_row);
    });
    const E8pTensors& tensors = matrix->tensors();
    const auto rotation = [](const E8pSide& side, Turn turn) {
      return MakeRotation(side.size(), side.odd_mix, turn, side.size());
    };
    layout->push_back({.codes = codes,
                       .first_row = first_row,
                       .input_scales = tensors.inputs.scales,
                       .of_inputs = rotation(tensors.inputs, Turn::kInverse),
                       .row_scales = tensors.row_scales,
                       .of_outputs = rotation(tensors.outputs, Turn::kForward),
                       .output_scales = tensors.outputs.scales});
    first_row += matrix->rows();
    bytes += sizeof(float) * (matrix->cols() + 2 * matrix->rows());
  }
  return LoadedWeight{weight, Buffer(memory.get(), [memory, layout](void*) {}), bytes};
}

size_t E8pWorkspaceBytes(const Weight& weight) {
  return sizeof(float) * kSlabRows * (weight.cols + weight.rows);
}

void E8pLinear(const LinearArgs& args, float* workspace, ThreadPool& pool) {
  const bool activates = args.activation != Activation::kNone;
  const Matrix whole = {activates ? args.scratch : args.out.data, DType::kF32, args.in.rows,
                        args.weight.rows};
  for (int64_t row = 0; row < whole.rows; row += kSlabRows) {
    Matrix slab = whole.Top(std::min<int>(kSlabRows, whole.rows - row));
    slab.data = static_cast<float*>(whole.data) + row * whole.cols;
    const float* in = static_cast<const float*>(args.in.data) + row * args.in.cols;
    for (const E8pPart& part : *static_cast<const Layout*>(args.weight.layout)) {
      HWY_DYNAMIC_DISPATCH(MultiplyPart)(part, slab, in, args.bias, workspace, pool);
    }
  }
  if (activates) Activate({.out = args.out, .in = whole, .activation = args.activation}, pool);
}

}  // namespace baton::cpu
#endif
