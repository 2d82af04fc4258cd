// The kernels of a Linear over E8P weights, and the layout that they read.
//
// Codes lie in tiles of 16 rows and 128 columns, a band of rows after another. A tile has 16 bytes
// for each lane of a warp. With g = lane / 4 and t = lane % 4, a lane's word j holds the tile's
// (4j + t)-th code of row g in its low half, and that of row g + 8 in its high half.
#pragma once

#include <cstdint>

#include "kernels/cuda/stream.h"
#include "kernels/formats/e8p_codebook.h"
#include "kernels/tensor.h"

namespace baton::cuda {

inline constexpr int kE8pBandRows = 16;
inline constexpr int kE8pTileCols = 128;
inline constexpr int kE8pTileBytes = kE8pBandRows * kE8pTileCols / 4;
inline constexpr int kMaxE8pParts = 4;
// What one block transforms.
inline constexpr int kMaxRotationChunk = 2048;

// out = after * Rotation(before * in) for each token; see formats/rotation.h.
struct RotateJob {
  const float* before = nullptr;
  const float* mix = nullptr;
  const float* after = nullptr;  // Without it the output saturates at float16's largest.
  int size = 0;
  int chunk = 0;
  int padded_size = 0;  // Outputs beyond `size` are zero.
  // Elements from the start of the first token's row.
  int64_t in_offset = 0;
  int64_t out_offset = 0;
};

struct RotateArgs {
  Matrix out;
  Matrix in;
  int num_jobs = 0;
  RotateJob jobs[kMaxE8pParts];
};

// From the activations' type to float16, or from float to the activations' type.
void LaunchRotate(const Stream& stream, const RotateArgs& args);

struct E8pTiles {
  const void* data = nullptr;
  int num_bands = 0;
  int tiles_per_band = 0;
  const E8pWords* words = nullptr;  // A copy of kE8pWords.
};

struct E8pProductArgs {
  Matrix out;  // Float; [tokens, all the bands' rows]
  // Float16; [part][token][all the tiles' columns]
  const void* in = nullptr;
  E8pTiles tiles;
  int num_parts = 0;
  int first_bands[kMaxE8pParts] = {};
};

// Decodes in registers. A token's result does not depend on the others.
void LaunchE8pProduct(const Stream& stream, const E8pProductArgs& args);

// Writes the tiles out as a row-major float16 matrix.
void LaunchE8pWiden(const Stream& stream, void* out, const E8pTiles& tiles);

}  // namespace baton::cuda
