// Lets the Python tests see what Baton decodes. Usage: gguf_tool FILE TENSOR
//
// Writes a quantized matrix to standard output as floats. It is unpacked in tiles, as back ends and
// shards do.
#include <algorithm>
#include <iostream>
#include <vector>

#include "absl/log/check.h"
#include "kernels/formats/decode.h"
#include "kernels/formats/ggml.h"
#include "worker/checkpoint/gguf/model.h"

int main(int argc, char** argv) {
  constexpr int kTileRows = 3;
  constexpr int kTileCols = 2 * baton::kNestedBlockSize;
  CHECK_EQ(argc, 3);
  const baton::GgufModel model = baton::GgufModel::Open(argv[1]).value();
  const baton::GgufTensor& tensor = model.tensors().at(argv[2]);
  const auto rows = static_cast<int>(tensor.shape.at(0));
  const auto cols = static_cast<int>(tensor.shape.at(1));
  const auto matrix = baton::MakeGgmlMatrix(*tensor.type, tensor.bytes.data(), rows, cols);

  std::vector<float> values(static_cast<size_t>(rows) * cols);
  baton::UnpackedRows tile;
  for (int row = 0; row < rows; row += kTileRows) {
    for (int col = 0; col < cols; col += kTileCols) {
      matrix->Unpack({row, std::min(kTileRows, rows - row)}, {col, std::min(kTileCols, cols - col)},
                     tile);
      std::vector<float> decoded(tile.codes.size());
      baton::Decode(matrix->encoding(), tile, decoded);
      for (int i = 0; i < tile.rows; ++i) {
        std::copy_n(&decoded[i * tile.cols], tile.cols, &values[(row + i) * cols + col]);
      }
    }
  }
  std::cout.write(reinterpret_cast<const char*>(values.data()), sizeof(float) * values.size());
}
