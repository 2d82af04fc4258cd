// Launchers of the ops that are one kernel each. kernels/ops.h says what they compute.
#pragma once

#include <cstdint>

#include "kernels/adapter_ops.h"
#include "kernels/cuda/stream.h"
#include "kernels/ops.h"

namespace baton::cuda {

// The widest row that a block holds in its registers, to normalise it or to find its FP8 scale.
inline constexpr int kMaxRowWidth = 32768;

// Where an op writes its output as E4M3 rows with a scale each, instead of where its arguments say.
// Null if it should not.
struct Fp8Rows {
  uint8_t* codes = nullptr;
  float* scales = nullptr;
};

// A Linear's product before its bias and activation. It may be the Linear's output itself.
struct BareProduct {
  Matrix matrix;
  bool interleaved = false;  // As in Segment.
};

// The head sizes that have kernels of their own. Others go through more general ones.
constexpr bool IsUsualHeadDim(int head_dim) {
  return head_dim == 64 || head_dim == 128 || head_dim == 256;
}
inline constexpr int kHeadDimMultiple = 16;
inline constexpr int kMaxHeadDim = 256;

// Leaves out the tables that are quantized; see LaunchAddEntries.
void LaunchEmbed(const Stream& stream, const EmbedArgs& args);

// Multiplies a 16-bit matrix in place.
void LaunchScale(const Stream& stream, const Matrix& matrix, float scale);
// LinearArgs::softcap, in place.
void LaunchCapLogits(const Stream& stream, const Matrix& logits, float softcap);

void LaunchAddNorm(const Stream& stream, const AddNormArgs& args, const Fp8Rows& fp8_out);
void LaunchRopeStore(const Stream& stream, const RopeStoreArgs& args);
void LaunchCopyBlocks(const Stream& stream, const CopyBlocksArgs& args);
void LaunchSample(const Stream& stream, const SampleArgs& args);
// The first part of that.
void LaunchSampleChains(const Stream& stream, const SampleArgs& args);

void LaunchAdapt(const Stream& stream, const AdaptArgs& args);

// CUDA loads a kernel on first use, which would otherwise stall the first hand-off.
void LoadCopyBlocksKernel();

void LaunchBiasActivation(const Stream& stream, const LinearArgs& args, const BareProduct& product,
                          const Fp8Rows& fp8_out);

// For loading weights: `out` is 16-bit, and `source` may be pinned host memory.
void LaunchConvert(const Stream& stream, const Matrix& out, const void* source, DType source_dtype);
void LaunchFillRandom(const Stream& stream, const Matrix& out, uint64_t seed, float stddev);

}  // namespace baton::cuda
