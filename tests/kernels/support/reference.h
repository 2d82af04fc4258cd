// What kernels/ops.h says, in plain double precision, with the error that a correct kernel may
// have. Pure. Inputs are already rounded to `dtype`, the activation type. An empty vector is an
// absent optional argument.
//
// The tolerances follow from two unit roundoffs: u, of `dtype`, and f, of float.
//  - A value that is stored in `dtype` gains u times its size.
//  - A float sum of n terms gains (2 sqrt(n) + 8) f times the sum of their sizes. Rounding errors
//    add up like a random walk, and tensor cores truncate, which doubles each.
//  - A float function such as exp or rsqrt gains 16 f.
// Each function says which intermediate values a kernel may store in `dtype`.
#pragma once

#include <vector>

#include "kernels/ops.h"
#include "tests/kernels/support/host_matrix.h"
#include "tests/kernels/support/paged_batch.h"

namespace baton {

// a + b in float, rounded to `dtype`. This is exact: every back end gets the same bits.
HostMatrix RoundedSum(const HostMatrix& a, const HostMatrix& b, DType dtype);

HostMatrix GatherRows(const HostMatrix& matrix, const std::vector<int32_t>& rows);

struct NormInputs {
  NormKind kind = NormKind::kRms;
  std::vector<float> gain;
  std::vector<float> bias;
  float epsilon = 0;
};

// Only the output is stored.
ExpectedMatrix ReferenceNorm(const HostMatrix& x, const NormInputs& norm, DType dtype);

struct LinearInputs {
  HostMatrix in;
  HostMatrix weight;
  std::vector<float> bias;
  Activation activation = Activation::kNone;
  bool gated = false;
  HostMatrix product_errors;  // [in.rows][weight.rows]: what quantized arithmetic may add.
};

// Caps values that are already in float.
void CapSoftly(ExpectedMatrix& matrix, float softcap);

// The product may be stored in `out_dtype` before the bias and again before the activation.
ExpectedMatrix ReferenceLinear(const LinearInputs& inputs, DType out_dtype);

struct RopeInputs {
  HostMatrix qkv;
  HostMatrix cos_sin;  // As wide as the part of a head that is rotated.
  std::vector<float> query_gain;
  std::vector<float> key_gain;
  float epsilon = 0;
};

struct RopeOutputs {
  ExpectedMatrix queries;  // The first columns of qkv.
  ExpectedMatrix cache;    // NaN wherever nothing is stored.
};

// Only the outputs are stored.
RopeOutputs ReferenceRopeStore(const RopeInputs& inputs, const HostBatch& batch, const Heads& heads,
                               DType dtype);

// The softmax weights may be stored, as tensor cores need, and so may the result of a part of the
// context. Scores may not.
ExpectedMatrix ReferenceAttention(const HostMatrix& qkv, const HostMatrix& cache,
                                  const HostBatch& batch, const Heads& heads, float scale,
                                  int sliding_window, DType dtype, float softcap = 0);

}  // namespace baton
