#include "kernels/quantizer_ops.h"

#include <cublasLt.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/log/check.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/op_context.h"
#include "kernels/cuda/quantizer/items.h"

namespace baton::cuda {
namespace {

void Require(cublasStatus_t result) {
  CHECK(result == CUBLAS_STATUS_SUCCESS) << "cuBLASLt: " << cublasLtGetStatusString(result);
}

// cuBLASLt is column-major, so it computes out^T = right^T * left^T, and sees a view whose rows are
// contiguous as just that transpose.
struct Operand {
  Operand(const View& view, int32_t count, int64_t step) {
    // A single column has both strides 1 when it is the transpose of a row.
    const bool by_rows = view.col_stride == 1 && view.row_stride >= view.cols;
    const View stored = by_rows ? view : view.Transposed();
    operation = by_rows ? CUBLAS_OP_N : CUBLAS_OP_T;
    Require(
        cublasLtMatrixLayoutInit(&layout, CUDA_R_32F, stored.cols, stored.rows, stored.row_stride));
    Require(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                                             sizeof(count)));
    Require(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                             &step, sizeof(step)));
    const uintptr_t offsets =
        reinterpret_cast<uintptr_t>(view.data) | sizeof(float) * (stored.row_stride | step);
    alignment = offsets % 16 == 0 ? 16 : sizeof(float);
  }

  cublasLtMatrixLayoutOpaque_t layout = {};
  cublasOperation_t operation;
  uint32_t alignment;
};

class CudaQuantizerOps final : public QuantizerOps {
 public:
  explicit CudaQuantizerOps(const OpContext& context) : stream_(context.stream) {}

  void Multiply(const MultiplyArgs& args) override {
    const Stream& stream = stream_();
    Operand a(args.right, args.count, args.right_step);
    Operand b(args.left, args.count, args.left_step);
    Operand c(args.out, args.count, args.out_step);

    cublasLtMatmulDescOpaque_t product = {};
    Require(cublasLtMatmulDescInit(
        &product, args.approximate ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
        CUDA_R_32F));
    Require(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &a.operation,
                                           sizeof(a.operation)));
    Require(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSB, &b.operation,
                                           sizeof(b.operation)));
    const cublasLtMatmulAlgo_t algorithm = ChooseAlgorithm(&product, a, b, c);
    const float kept = args.accumulate ? 1 : 0;
    Require(cublasLtMatmul(handle(), &product, &args.factor, args.right.data, &a.layout,
                           args.left.data, &b.layout, &kept, args.out.data, &c.layout,
                           args.out.data, &c.layout, &algorithm, nullptr, 0, stream.handle));
  }

  void Run(const ItemOp& op) override { LaunchItems(stream_(), op); }

 private:
  // A server never needs one.
  cublasLtHandle_t handle() {
    if (handle_ == nullptr) {
      cublasLtHandle_t created = nullptr;
      Require(cublasLtCreate(&created));
      handle_.reset(created);
    }
    return handle_.get();
  }

  // One that takes no workspace. The library remembers its answers.
  cublasLtMatmulAlgo_t ChooseAlgorithm(cublasLtMatmulDesc_t product, Operand& a, Operand& b,
                                       Operand& c) {
    cublasLtMatmulPreferenceOpaque_t preference = {};
    Require(cublasLtMatmulPreferenceInit(&preference));
    for (const auto& [attribute, bytes] :
         {std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a.alignment),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b.alignment),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.alignment),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c.alignment)}) {
      Require(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &bytes, sizeof(bytes)));
    }
    cublasLtMatmulHeuristicResult_t best = {};
    int num_found = 0;
    Require(cublasLtMatmulAlgoGetHeuristic(handle(), product, &a.layout, &b.layout, &c.layout,
                                           &c.layout, &preference, 1, &best, &num_found));
    CHECK_GT(num_found, 0) << "cuBLASLt has no kernel for a product of floats";
    return best.algo;
  }

  const std::function<const Stream&()> stream_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
};

}  // namespace

std::shared_ptr<QuantizerOps> CreateQuantizerOps(const OpContext& context) {
  return std::make_shared<CudaQuantizerOps>(context);
}

}  // namespace baton::cuda
