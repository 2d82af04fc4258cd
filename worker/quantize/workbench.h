// Float matrices on a device, for the algorithms that quantize. For the thread that drives the back
// end, which must be prepared and outlive all of this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/quantizer_ops.h"

namespace baton {

// Sums of squares: of a matrix's elements, and of its outputs on the calibration text.
struct Energy {
  double weights = 0;
  double outputs = 0;

  Energy Over(const Energy& whole) const {
    return {whole.weights > 0 ? weights / whole.weights : 0,
            whole.outputs > 0 ? outputs / whole.outputs : 0};
  }
};

// Every layer asks for the same sizes, so memory that is given back is kept for the next. The
// stream's order makes that safe without waiting.
class Device {
 public:
  explicit Device(Backend& backend) : backend_(backend) {}
  ~Device() { backend_.Synchronize(); }

  Backend& backend() { return backend_; }

  absl::StatusOr<Buffer> Take(size_t bytes);
  void GiveBack(Buffer buffer, size_t bytes) { spare_[bytes].push_back(std::move(buffer)); }

 private:
  Backend& backend_;
  absl::flat_hash_map<size_t, std::vector<Buffer>> spare_;
};

// Owns the memory that it hands out, which starts uninitialised.
class Workbench {
 public:
  explicit Workbench(Device& device) : device_(device) {}
  ~Workbench();
  Workbench(const Workbench&) = delete;
  Workbench& operator=(const Workbench&) = delete;

  Device& device() { return device_; }
  Backend& backend() { return device_.backend(); }
  void Run(const ItemOp& op) { backend().quantizer_ops()->Run(op); }
  void Multiply(const MultiplyArgs& args) { backend().quantizer_ops()->Multiply(args); }

  template <typename T>
  absl::StatusOr<T*> Array(int64_t count) {
    ABSL_ASSIGN_OR_RETURN(void* data, Allocate(count * sizeof(T)));
    return static_cast<T*>(data);
  }
  absl::StatusOr<View> Empty(int rows, int cols, DType dtype = DType::kF32);
  absl::StatusOr<View> Zeros(int rows, int cols);

  // Null for no values, which suits an op's optional arrays.
  template <typename T>
  absl::StatusOr<T*> Upload(const std::vector<T>& values) {
    if (values.empty()) return static_cast<T*>(nullptr);
    ABSL_ASSIGN_OR_RETURN(T * data, Array<T>(values.size()));
    Write(data, values);
    return data;
  }
  // A whole plain matrix, with each row multiplied by its scale if there are any.
  absl::StatusOr<View> Upload(const WeightPart& part, int cols,
                              const std::vector<float>& row_scales = {});

  // These wait for the stream.
  template <typename T>
  void Write(T* to, const std::vector<T>& values) {
    backend().CopyToDevice(to, values.data(), values.size() * sizeof(T));
    backend().Synchronize();
  }
  template <typename T>
  std::vector<T> Read(const T* from, int64_t count) {
    std::vector<T> values(count);
    backend().CopyToHost(values.data(), from, count * sizeof(T));
    backend().Synchronize();
    return values;
  }

  // For each row, the sum of the products of its elements in `a` and in `b`.
  absl::StatusOr<std::vector<float>> RowDots(const View& a, const View& b);
  // The sum of the squares of the matrix's outputs, for the inputs that have this Gram matrix.
  absl::StatusOr<double> OutputEnergy(const View& matrix, const View& gram);
  // `gram` may be empty.
  absl::StatusOr<Energy> Measure(const View& matrix, const View& gram);

 private:
  absl::StatusOr<void*> Allocate(size_t bytes);

  Device& device_;
  std::vector<std::pair<Buffer, size_t>> held_;
};

}  // namespace baton
