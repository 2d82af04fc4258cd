// Chooses the kernels of a Linear, from its weight's layout and its number of tokens.
//
//             a few tokens         more                       many
//   plain     skinny GEMM          cuBLASLt                   cuBLASLt
//   FP8       skinny GEMM          cuBLASLt, FP8 inputs       cuBLASLt, FP8 inputs
//   tiles     tile GEMM            tile GEMM                  widened in pieces, for cuBLASLt
//
// A batch-invariant Linear takes one of these ways for every number of tokens.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cuda/gemm/library_gemm.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/quantized/layout.h"
#include "kernels/workspace.h"

namespace baton::cuda {

// For one stream, and one thread at a time.
class LinearRunner {
 public:
  // `library_workspace` is as LibraryGemm needs it.
  LinearRunner(const OpShapes& shapes, Allocator allocate, void* library_workspace);

  // Grows the workspace to what `weight` needs, which invalidates captured graphs.
  absl::Status ReserveFor(const Stream& stream, const Weight& weight);

  // For an op that is about to write `out`: where it must write FP8 rows instead, if anywhere.
  Fp8Rows PrepareInput(const Matrix& out, const Weight& reader);

  void Run(const Stream& stream, const LinearArgs& args);

 private:
  bool IsSkinny(int num_tokens) const;
  bool ShouldWiden(const Stream& stream, const Weight& weight, int num_tokens) const;
  Fp8Rows fp8_input() const;

  // These leave the bare product in `product`.
  void MultiplyFp8(const Stream& stream, const LinearArgs& args, const Matrix& product,
                   bool is_prepared);
  void MultiplyWidened(const Stream& stream, const LinearArgs& args, const Matrix& product);

  void RunTileGemm(const Stream& stream, const LinearArgs& args);
  // `in`, or a copy with the segment's order of columns.
  Matrix OrderInput(const Stream& stream, const Matrix& in, const Segment& segment);

  const OpShapes shapes_;
  const Allocator allocate_;
  LibraryGemm library_;
  Workspace inputs_;  // Reordered, or FP8.
  Workspace input_scales_;
  Workspace widened_;
  // The matrix whose rows were last written as FP8, until its reader has run.
  const void* prepared_ = nullptr;
};

}  // namespace baton::cuda
