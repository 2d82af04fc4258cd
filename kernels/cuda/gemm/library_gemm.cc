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
cublasLtMatrixLayoutOpaque_t Layout(DType dtype, int rows, int cols, int stride) {
  cudaDataType type = CUDA_R_32F;
  if (dtype == DType::kBF16) type = CUDA_R_16BF;
  if (dtype == DType::kF16) type = CUDA_R_16F;
  if (dtype == DType::kFp8) type = CUDA_R_8F_E4M3;
  cublasLtMatrixLayoutOpaque_t layout = {};
  CheckBlas(cublasLtMatrixLayoutInit(&layout, type, cols, rows, stride),
            "cublasLtMatrixLayoutInit");
  return layout;
}

template <typename Value>
void Set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, Value value) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression,bugprone-multi-level-implicit-pointer-conversion)
  CheckBlas(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof(Value)),
            "cublasLtMatmulDescSetAttribute");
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
  for (cublasLtMatmulDesc_t operation : {&operation_, &scaled_operation_}) {
    CheckBlas(cublasLtMatmulDescInit(operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
              "cublasLtMatmulDescInit");
    Set(operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  }
  for (const auto attribute :
       {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE}) {
    Set(&scaled_operation_, attribute, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
  }
  // The tensor cores then keep about 14 bits of a running sum, far more than FP8 inputs have.
  Set(&scaled_operation_, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
}

LibraryGemm::Plan LibraryGemm::Describe(const LibraryProduct& product, int num_tokens) {
  const Weight& weight = product.weight;
  return {.weight = Layout(weight.dtype, weight.rows, weight.cols, weight.cols),
          .in = Layout(product.in.dtype, num_tokens, weight.cols, weight.cols),
          .out = Layout(product.out.dtype, num_tokens, weight.rows, product.out.cols)};
}

cublasLtMatmulAlgo_t LibraryGemm::ChooseAlgorithm(cublasLtMatmulDesc_t operation,
                                                  const LibraryProduct& product) {
  Plan plan = Describe(product, batch_invariant_ ? kInvariantRows : product.in.rows);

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
  CheckBlas(cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation, &plan.weight, &plan.in,
                                           &plan.out, &plan.out, &preference, 1, &best, &num_found),
            "cublasLtMatmulAlgoGetHeuristic");
  if (num_found == 0 || best.state != CUBLAS_STATUS_SUCCESS) {
    LOG(FATAL) << "cuBLASLt has no kernel for " << product.in.rows << " x " << product.in.cols
               << " x " << product.weight.rows << " in " << NameOf(product.in.dtype);
  }
  return best.algo;
}

void LibraryGemm::Multiply(const Stream& stream, const LibraryProduct& product) {
  const auto& [out, in, weight, first_out_col, in_scales, weight_scales] = product;
  cublasLtMatmulDesc_t operation = &operation_;
  if (weight_scales != nullptr) {
    operation = &scaled_operation_;
    Set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight_scales);
    Set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, in_scales);
  }
  const auto [entry, is_new] =
      plans_.try_emplace(Shape{in.rows, in.cols, weight.rows, out.cols, in.dtype, out.dtype});
  Plan& plan = entry->second;
  if (is_new) {
    plan = Describe(product, in.rows);
    plan.algorithm = ChooseAlgorithm(operation, product);
  }
  void* first = static_cast<char*>(out.data) + first_out_col * SizeOf(out.dtype);
  const float one = 1;
  const float zero = 0;
  CheckBlas(cublasLtMatmul(handle_.get(), operation, &one, weight.data, &plan.weight, in.data,
                           &plan.in, &zero, first, &plan.out, first, &plan.out, &plan.algorithm,
                           workspace_, kWorkspaceBytes, stream.handle),
            "cublasLtMatmul");
}

}  // namespace baton::cuda
