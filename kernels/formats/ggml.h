// The tensor types of ggml, which GGUF files hold. A quantized row is a run of equal blocks, each
// with its own scales. Safe from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/formats/quantized_matrix.h"
#include "kernels/tensor.h"

namespace baton {

struct GgmlType {
  // Writes whole blocks of one row, as row `row` of `out`.
  using RowUnpacker = void (*)(const uint8_t* blocks, int row, UnpackedRows& out);

  uint32_t id = 0;
  std::string_view name;
  int block_size = 1;  // In values.
  int block_bytes = 0;
  // Set for the types that are plain numbers, which lack the two fields below.
  std::optional<DType> plain;
  Encoding encoding;
  RowUnpacker unpack = nullptr;

  constexpr size_t RowBytes(size_t cols) const { return cols / block_size * block_bytes; }
};

// Null for a type that Baton does not read.
const GgmlType* FindGgmlType(uint32_t id);
// For errors: any type's name, and the names of all that Baton reads.
std::string GgmlTypeName(uint32_t id);
std::string SupportedGgmlTypes();

// Rotary embeddings pair element i of a head with element i + head_dim / 2, and a file may store
// the two rows of each pair side by side. Returns where `row` is then. A head_dim of 0 is no
// change.
constexpr int InterleavedRow(int row, int head_dim) {
  if (head_dim == 0) return row;
  const int element = row % head_dim;
  const int half = head_dim / 2;
  return row - element + 2 * (element % half) + element / half;
}

// A view of `rows` rows of a quantized type at `data`, which may have any alignment. `cols` is a
// multiple of the block size. Row r is the stored row InterleavedRow(r, interleaved_head_dim).
std::shared_ptr<const QuantizedMatrix> MakeGgmlMatrix(const GgmlType& type, const void* data,
                                                      int rows, int cols,
                                                      int interleaved_head_dim = 0);

}  // namespace baton
