// The values of a quantized weight, and the errors that a correct kernel may add to its products
// on top of those in reference.h. Pure. `dtype` is the activation type: float stands for the CPU.
//
// What a kernel may round:
//  - A weight, four times to `dtype`. With an offset, each rounding is relative not to the weight
//    but to the terms that cancel in it, 2^bits * scale + min.
//  - On the CPU, the inputs of integer codes, to 255 levels for every 32 stored columns.
//  - On a GPU, the inputs of FP8 weights that ask for it and have one scale a row, to E4M3 with a
//    scale for each token. Tensor cores sum those products in about 14 bits.
// The tests' inputs have random signs, so these errors add up like a random walk, and a product may
// be off by six of its standard deviations.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/support/host_matrix.h"

namespace baton {

// Inputs of varied sizes. In even rows all that are not zero have one size, so that no rounding to
// 8 bits changes them and the bounds are tight. Odd rows are normal variates with a few outliers.
HostMatrix RandomTokens(Random& random, int rows, int cols, DType dtype);

class QuantizedReference {
 public:
  // Plain parts must have data.
  QuantizedReference(const WeightSource& source, DType dtype);

  const HostMatrix& values() const { return values_; }

  // What Embed gives for these rows; zeros for those outside the weight.
  ExpectedMatrix Rows(const std::vector<int32_t>& rows) const;

  // For LinearInputs::product_errors. The kernel's own inputs may differ from those in `in` by
  // their errors, which must be independent of this weight.
  HostMatrix ProductErrors(const ExpectedMatrix& in) const;

 private:
  void AddPart(const WeightPart& part, int first_row);
  // How far rounding to 8 bits may move each of a token's inputs to `part`.
  std::vector<double> InputSteps(const WeightPart& part, const std::vector<Estimate>& token) const;
  bool HasFp8Inputs(const WeightPart& part) const;

  std::vector<WeightPart> parts_;
  DType dtype_;
  HostMatrix values_;
  HostMatrix sizes_;  // What each weight's roundings are relative to.
};

HostMatrix ValuesOf(const ExpectedMatrix& matrix);
ExpectedMatrix GatherRows(const ExpectedMatrix& matrix, const std::vector<int32_t>& rows);

}  // namespace baton
