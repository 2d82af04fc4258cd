#include "kernels/cuda/gemm/library_gemm.h"

#include <cstdint>

#include "absl/log/log.h"

namespace baton::cuda {
namespace {

// The one kernel of a batch-invariant product is the best for this many tokens: a full decode
// batch.
constexpr int kInvariantRows = 256;

void CheckBlas(cublasStatus_t result, const char* what) {
  if (result != CUBLAS_STATUS_SUCCESS) {
    LOG(FATAL) << what << " failed: " << cublasLtGetStatusString(result);
  }
}

// cuBLASLt is column-major, so it sees each of our matrices transposed.
template <typename View>
cublasLtMatrixLayoutOpaque_t LayoutOf(const View& view) {
  cudaDataType type = CUDA_R_32F;
  if (view.dtype == DType::kBF16) type = CUDA_R_16BF;
  if (view.dtype == DType::kF16) type = CUDA_R_16F;
  cublasLtMatrixLayoutOpaque_t layout = {};
  CheckBlas(cublasLtMatrixLayoutInit(&layout, type, view.cols, view.rows, view.cols),
            "cublasLtMatrixLayoutInit");
  return layout;
}

template <typename Value>
void Prefer(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
            Value value) {
  CheckBlas(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(value)),
            "cublasLtMatmulPreferenceSetAttribute");
}

}  // namespace

LibraryGemm::LibraryGemm(void* workspace, bool batch_invariant)
    : workspace_(workspace), batch_invariant_(batch_invariant) {
  cublasLtHandle_t handle = nullptr;
  CheckBlas(cublasLtCreate(&handle), "cublasLtCreate");
  handle_.reset(handle);
  CheckBlas(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F),
            "cublasLtMatmulDescInit");
  const cublasOperation_t transpose = CUBLAS_OP_T;
  CheckBlas(cublasLtMatmulDescSetAttribute(&operation_, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                           sizeof(transpose)),
            "cublasLtMatmulDescSetAttribute");
}

cublasLtMatmulAlgo_t LibraryGemm::ChooseAlgorithm(const Matrix& out, const Matrix& in,
                                                  const Weight& weight) {
  Plan plan = {.weight = LayoutOf(weight), .in = LayoutOf(in), .out = LayoutOf(out)};

  cublasLtMatmulPreferenceOpaque_t preference = {};
  CheckBlas(cublasLtMatmulPreferenceInit(&preference), "cublasLtMatmulPreferenceInit");
  Prefer(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // Split-K schemes that sum in 16 bits would lose accuracy.
  Prefer(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         static_cast<uint32_t>(batch_invariant_ ? CUBLASLT_REDUCTION_SCHEME_NONE
                                                : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    Prefer(&preference, attribute, uint32_t{16});
  }

  cublasLtMatmulHeuristicResult_t best = {};
  int num_found = 0;
  CheckBlas(cublasLtMatmulAlgoGetHeuristic(handle_.get(), &operation_, &plan.weight, &plan.in,
                                           &plan.out, &plan.out, &preference, 1, &best, &num_found),
            "cublasLtMatmulAlgoGetHeuristic");
  if (num_found == 0) {
    LOG(FATAL) << "cuBLASLt has no kernel for " << in.rows << " x " << in.cols << " x " << out.cols;
  }
  return best.algo;
}

void LibraryGemm::Multiply(const Stream& stream, const Matrix& out, const Matrix& in,
                           const Weight& weight) {
  const auto [entry, is_new] = plans_.try_emplace(Shape{in.rows, in.cols, out.cols, out.dtype});
  Plan& plan = entry->second;
  if (is_new) {
    const int rows = batch_invariant_ ? kInvariantRows : in.rows;
    plan = {LayoutOf(weight), LayoutOf(in), LayoutOf(out),
            ChooseAlgorithm(out.Top(rows), in.Top(rows), weight)};
  }
  const float one = 1;
  const float zero = 0;
  CheckBlas(cublasLtMatmul(handle_.get(), &operation_, &one, weight.data, &plan.weight, in.data,
                           &plan.in, &zero, out.data, &plan.out, out.data, &plan.out,
                           &plan.algorithm, workspace_, kWorkspaceBytes, stream.handle),
            "cublasLtMatmul");
}

}  // namespace baton::cuda
