// Quantized matrices of random numbers, for tests and for benchmarks that need no checkpoint.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/formats/encoding.h"
#include "kernels/formats/quantized_matrix.h"

namespace baton {

// Its values have a mean of zero and a standard deviation near kRandomWeightStddev. Its codes,
// zero points and nested scales cover the ranges that files have, and 16-bit scales without an
// offset have either sign. It stores nothing: every number is a function of the seed and its place.
//
// `cols` is as QuantizedMatrix::cols requires. With `act_order`, the columns are shuffled, alike
// for all matrices of one width, as those that read the same input are in a real model.
std::shared_ptr<const QuantizedMatrix> RandomQuantizedMatrix(const Encoding& encoding, int rows,
                                                             int cols, uint64_t seed,
                                                             bool act_order = false);

}  // namespace baton
