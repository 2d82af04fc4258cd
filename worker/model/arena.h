// Device memory for a step's intermediate results. Called by the thread that drives the back end,
// which must outlive it.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/tensor.h"

namespace baton {

class Arena {
 public:
  explicit Arena(Backend& backend) : backend_(backend) {}

  // Null if `count` is 0.
  template <typename T>
  absl::StatusOr<T*> Array(size_t count) {
    if (count == 0) return nullptr;
    ABSL_ASSIGN_OR_RETURN(buffers_.emplace_back(), backend_.Allocate(count * sizeof(T)));
    return static_cast<T*>(buffers_.back().get());
  }

  absl::StatusOr<Matrix> Floats(int rows, int cols) { return Make(DType::kF32, rows, cols); }
  absl::StatusOr<Matrix> Activations(int rows, int cols) {
    return Make(backend_.activation_dtype(), rows, cols);
  }

 private:
  absl::StatusOr<Matrix> Make(DType dtype, int rows, int cols) {
    Matrix matrix = {nullptr, dtype, rows, cols};
    ABSL_ASSIGN_OR_RETURN(matrix.data, Array<std::byte>(matrix.size_bytes()));
    return matrix;
  }

  Backend& backend_;
  std::vector<Buffer> buffers_;
};

}  // namespace baton
