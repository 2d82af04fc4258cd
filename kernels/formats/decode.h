// The formula of encoding.h in plain scalar code: what every kernel must agree with. Too slow to
// serve from. Safe from any thread.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/formats/encoding.h"
#include "kernels/formats/quantized_matrix.h"

namespace baton {

float Level(const Encoding& encoding, uint8_t code);

// Fills `out`, which is [unpacked.rows][unpacked.cols].
void Decode(const Encoding& encoding, const UnpackedRows& unpacked, std::span<float> out);

// The plain [matrix.rows()][num_inputs] matrix that `matrix` stands for, with its columns in the
// order of the inputs.
std::vector<float> Dequantize(const QuantizedMatrix& matrix, int num_inputs);

// The bits of a weight's code and of its share of the scales and offsets, tightly packed.
double BitsPerWeight(const Encoding& encoding, int cols);

}  // namespace baton
