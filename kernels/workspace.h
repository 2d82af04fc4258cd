// Memory that ops share, and that grows to the most that any of them needs. For one thread at a
// time.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace baton {

class Workspace {
 public:
  // Loses the contents, and invalidates captured graphs, if it does grow.
  absl::Status Grow(size_t bytes, absl::FunctionRef<absl::StatusOr<Buffer>(size_t)> allocate) {
    if (bytes <= bytes_) return absl::OkStatus();
    *this = {};
    ABSL_ASSIGN_OR_RETURN(buffer_, allocate(bytes));
    bytes_ = bytes;
    return absl::OkStatus();
  }

  void* data() const { return buffer_.get(); }

 private:
  Buffer buffer_;
  size_t bytes_ = 0;
};

}  // namespace baton
