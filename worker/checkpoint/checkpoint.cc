#include "worker/checkpoint/checkpoint.h"

#include <cstdint>

#include "kernels/formats/decode.h"
#include "kernels/formats/slice.h"
#include "kernels/sampling_noise.h"
#include "worker/checkpoint/dummy_checkpoint.h"
#include "worker/checkpoint/gguf/file.h"
#include "worker/checkpoint/gguf/gguf_checkpoint.h"
#include "worker/checkpoint/safetensors_checkpoint.h"

namespace baton {

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenCheckpoint(const std::filesystem::path& path,
                                                           const CheckpointOptions& options) {
  if (options.dummy) return OpenDummyCheckpoint(path, options);
  if (IsGgufPath(path)) return OpenGgufCheckpoint(path, options.quantization);
  return OpenSafetensorsCheckpoint(path, options.quantization);
}

WeightPart Slice(const WeightPart& part, int part_cols, Range rows, Range cols) {
  if (rows == Range{0, part.rows} && cols == Range{0, part_cols}) return part;
  WeightPart slice = part;
  slice.rows = rows.count;
  if (part.quantized != nullptr) {
    slice.quantized = SliceMatrix(part.quantized, rows, cols);
  } else if (part.data != nullptr) {
    const int64_t first = rows.first * part.row_stride + cols.first * part.col_stride;
    slice.data = static_cast<const char*>(part.data) + first * SizeOf(part.dtype);
  } else {
    slice.row_stride = cols.count;
    slice.random_seed = SplitMix(part.random_seed, int64_t{rows.first} * part_cols + cols.first);
  }
  return slice;
}

size_t EstimateBytes(const WeightPart& part, int part_cols, DType plain_dtype) {
  if (part.quantized == nullptr) return SizeOf(plain_dtype) * part.rows * part_cols;
  const int cols = part.quantized->cols();
  return static_cast<size_t>(BitsPerWeight(part.quantized->encoding(), cols) / 8 * cols *
                             part.rows);
}

}  // namespace baton
