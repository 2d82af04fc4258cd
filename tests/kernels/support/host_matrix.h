// Matrices in host memory for the op suite and the kernel benchmarks: seeded inputs, and the
// comparison of an op's output with its reference. Pure.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/tensor.h"

namespace baton {

struct HostMatrix {
  HostMatrix() = default;
  HostMatrix(int rows, int cols, float value = 0);

  std::span<float> operator[](int64_t row) { return std::span(values).subspan(row * cols, cols); }
  std::span<const float> operator[](int64_t row) const {
    return std::span(values).subspan(row * cols, cols);
  }

  int rows = 0;
  int cols = 0;
  std::vector<float> values;
};

// The same numbers from the same seed, with any compiler.
class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  int Below(int limit);
  // Close to a standard normal variate, but within 3.5 of zero.
  float Normal();
  std::vector<int32_t> Integers(int count, int limit);
  std::vector<int32_t> Permutation(int count);
  std::vector<float> Floats(int count, float stddev, float mean = 0);
  // Values that `dtype` holds exactly.
  HostMatrix Normals(int rows, int cols, DType dtype, float stddev = 1, float mean = 0);

 private:
  uint64_t seed_;
  uint64_t index_ = 0;
};

float RoundTo(DType dtype, float value);
HostMatrix RoundTo(DType dtype, HostMatrix matrix);

// The largest relative error of rounding to `dtype`.
constexpr double UnitRoundoff(DType dtype) {
  if (dtype == DType::kF32) return 0x1p-24;
  if (dtype == DType::kFp8) return 0x1p-4;
  return dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
}

// A computed value, and how far from it a correct kernel may be. NaN expects NaN.
struct Estimate {
  double value = 0;
  double error = 0;

  // Allows for one more rounding to `dtype`.
  Estimate RoundedTo(DType dtype) const;
};

struct ExpectedMatrix {
  ExpectedMatrix(int rows, int cols);
  // Allows no error.
  explicit ExpectedMatrix(const HostMatrix& exact);

  std::span<Estimate> operator[](int64_t row) { return std::span(cells).subspan(row * cols, cols); }

  int rows;
  int cols;
  std::vector<Estimate> cells;
};

// The error says how many cells are wrong, where they lie, and which are the first and the worst.
absl::Status Compare(const HostMatrix& actual, const ExpectedMatrix& expected);

}  // namespace baton
