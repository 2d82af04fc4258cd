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

// For one stream, and one thread at a time.
class LibraryGemm {
 public:
  // What NVIDIA recommends for Hopper.
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  // `workspace` is kWorkspaceBytes of device memory that outlives this object. With
  // `batch_invariant`, a weight is multiplied by one kernel, without split-K, whatever the input.
  LibraryGemm(void* workspace, bool batch_invariant);

  // out = in * weight^T, accumulated in float.
  void Multiply(const Stream& stream, const Matrix& out, const Matrix& in, const Weight& weight);

 private:
  // Asking for an algorithm takes longer than launching it, so each shape asks once.
  struct Plan {
    cublasLtMatrixLayoutOpaque_t weight;
    cublasLtMatrixLayoutOpaque_t in;
    cublasLtMatrixLayoutOpaque_t out;
    cublasLtMatmulAlgo_t algorithm;
  };
  using Shape = std::tuple<int, int, int, DType>;

  cublasLtMatmulAlgo_t ChooseAlgorithm(const Matrix& out, const Matrix& in, const Weight& weight);

  void* workspace_;
  bool batch_invariant_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  cublasLtMatmulDescOpaque_t operation_ = {};
  absl::flat_hash_map<Shape, Plan> plans_;
};

}  // namespace baton::cuda
