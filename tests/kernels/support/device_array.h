// Device memory with typed, blocking access, for the op suite and the kernel benchmarks. Each array
// is an allocation of exactly its size, so that a memory checker sees any overrun.
// For the thread that drives the back end, which must outlive them. A failed allocation aborts.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/support/host_matrix.h"

namespace baton {

// Starts with every bit set, which is NaN in each float type and -1 as an integer.
class DeviceBytes {
 public:
  DeviceBytes(Backend& backend, size_t size);

  // Null if the size is 0, which suits an op's optional arguments.
  void* data() const { return buffer_.get(); }

  // Both start at the first byte, and wait for the stream.
  void Write(const void* from, size_t size);
  void Read(void* to, size_t size) const;

 private:
  Backend* backend_;
  Buffer buffer_;
  size_t size_;
};

template <typename T>
class DeviceArray {
 public:
  DeviceArray(Backend& backend, size_t size) : bytes_(backend, size * sizeof(T)), size_(size) {}
  DeviceArray(Backend& backend, const std::vector<T>& values)
      : DeviceArray(backend, values.size()) {
    Write(values);
  }

  T* data() const { return static_cast<T*>(bytes_.data()); }

  void Write(const std::vector<T>& values) {
    bytes_.Write(values.data(), values.size() * sizeof(T));
  }
  std::vector<T> Read() const {
    std::vector<T> values(size_);
    bytes_.Read(values.data(), size_ * sizeof(T));
    return values;
  }

 private:
  DeviceBytes bytes_;
  size_t size_;
};

class DeviceMatrix {
 public:
  // Filled with NaN.
  DeviceMatrix(Backend& backend, DType dtype, int rows, int cols);
  DeviceMatrix(Backend& backend, DType dtype, const HostMatrix& values);

  const Matrix& view() const { return view_; }

  // Replaces the first values.rows rows.
  void Write(const HostMatrix& values);
  HostMatrix Read() const;

 private:
  DeviceBytes bytes_;
  Matrix view_;
};

// How a part of a weight lies in its file.
enum class PartLayout {
  kPlain,
  kTransposed,
  kStrided,    // A slice of the columns of a wider tensor.
  kUnaligned,  // Starts at an odd address.
};

struct HostPart {
  HostMatrix values;
  DType dtype = DType::kF32;
  PartLayout layout = PartLayout::kPlain;
};

// Stores the parts as they say, with NaN in any gaps, and loads them as one weight.
LoadedWeight LoadParts(Backend& backend, std::span<const HostPart> parts, bool gated = false);

// The values that a weight loaded from `parts` has on `backend`.
HostMatrix StackParts(const Backend& backend, std::span<const HostPart> parts);

}  // namespace baton
