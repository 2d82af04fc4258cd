// Dense products through cuBLASLt, for more tokens than the skinny kernel takes.
#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/stream.h"
#include "kernels/tensor.h"

namespace baton::cuda {

// in * weight^T, accumulated in float, fills weight.rows columns of `out`.
struct LibraryProduct {
  Matrix out;
  Matrix in;
  Weight weight;
  int first_out_col = 0;  // A multiple of 8.
  // For FP8 operands, on Hopper: a factor for each of their rows.
  const float* in_scales = nullptr;
  const float* weight_scales = nullptr;
};

// For one stream, and one thread at a time.
class LibraryGemm {
 public:
  // What NVIDIA recommends for Hopper.
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  // `workspace` is kWorkspaceBytes of device memory that outlives this object. With
  // `batch_invariant`, a weight is multiplied by one kernel, without split-K, whatever the input.
  LibraryGemm(void* workspace, bool batch_invariant);

  void Multiply(const Stream& stream, const LibraryProduct& product);

 private:
  // Asking for an algorithm takes longer than launching it, so each shape asks once.
  struct Plan {
    cublasLtMatrixLayoutOpaque_t weight;
    cublasLtMatrixLayoutOpaque_t in;
    cublasLtMatrixLayoutOpaque_t out;
    cublasLtMatmulAlgo_t algorithm;
  };
  using Shape = std::tuple<int, int, int, int, DType, DType>;

  static Plan Describe(const LibraryProduct& product, int num_tokens);
  cublasLtMatmulAlgo_t ChooseAlgorithm(cublasLtMatmulDesc_t operation,
                                       const LibraryProduct& product);

  void* workspace_;
  bool batch_invariant_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  cublasLtMatmulDescOpaque_t operation_ = {};
  cublasLtMatmulDescOpaque_t scaled_operation_ = {};
  absl::flat_hash_map<Shape, Plan> plans_;
};

}  // namespace baton::cuda
