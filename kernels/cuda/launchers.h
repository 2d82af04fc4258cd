// Launchers of the ops that are one kernel each. kernels/ops.h says what they compute.
#pragma once

#include <cstdint>

#include "kernels/cuda/stream.h"
#include "kernels/ops.h"

namespace baton::cuda {

// The widest row that AddNorm holds in a block's registers.
inline constexpr int kMaxNormWidth = 32768;

void LaunchEmbed(const Stream& stream, const EmbedArgs& args);
void LaunchAddNorm(const Stream& stream, const AddNormArgs& args);
void LaunchRopeStore(const Stream& stream, const RopeStoreArgs& args);
void LaunchCopyBlocks(const Stream& stream, const CopyBlocksArgs& args);
void LaunchSample(const Stream& stream, const SampleArgs& args);

// CUDA loads a kernel on first use, which would otherwise stall the first hand-off.
void LoadCopyBlocksKernel();

// Finishes a Linear whose bare product is in `product`, which may be `args.out` itself.
void LaunchBiasActivation(const Stream& stream, const LinearArgs& args, const Matrix& product);

// For loading weights: `out` is 16-bit, and `source` may be pinned host memory.
void LaunchConvert(const Stream& stream, const Matrix& out, const void* source, DType source_dtype);
void LaunchFillRandom(const Stream& stream, const Matrix& out, uint64_t seed, float stddev);

}  // namespace baton::cuda
