// The Linear op over E8P weights: one kernel rotates the inputs of all the weight's parts into
// float16, one multiplies them by the codes, and one rotates the products. For a long prompt the
// weight is widened for cuBLASLt instead.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/gemm/library_gemm.h"
#include "kernels/cuda/stream.h"
#include "kernels/cuda/weight_uploader.h"
#include "kernels/formats/e8p_matrix.h"

namespace baton::cuda {

// For one stream, and one thread at a time. It holds no memory until it loads a weight.
class E8pRunner {
 public:
  // `library_workspace` is as LibraryGemm needs it, and may serve others on the same stream.
  E8pRunner(const OpShapes& shapes, Backend& backend, void* library_workspace)
      : shapes_(shapes), backend_(backend), library_workspace_(library_workspace) {}

  // May grow the workspace, which invalidates captured graphs.
  absl::StatusOr<LoadedWeight> Load(std::span<const E8pMatrix* const> parts,
                                    WeightUploader& uploader);

  void Run(const Stream& stream, const LinearArgs& args);

 private:
  struct Layout;
  struct Workspace {
    Buffer buffer;
    size_t bytes = 0;
  };

  absl::Status ReserveFor(const Layout& layout);
  bool ShouldWiden(int num_tokens) const;
  void RunSlab(const Stream& stream, const Layout& layout, const Matrix& out, const Matrix& in);

  const OpShapes shapes_;
  Backend& backend_;
  void* const library_workspace_;
  std::optional<LibraryGemm> library_;
  Workspace rotated_;
  Workspace products_;
  Workspace widened_;
};

}  // namespace baton::cuda
