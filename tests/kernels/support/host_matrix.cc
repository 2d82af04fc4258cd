#include "tests/kernels/support/host_matrix.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/float16.h"
#include "kernels/sampling_noise.h"

namespace baton {
namespace {

// How many times its allowed error a value is off: 0 if it is right.
double Excess(float actual, const Estimate& expected) {
  if (std::isnan(actual) != std::isnan(expected.value)) {
    return std::numeric_limits<double>::infinity();
  }
  const double error = std::abs(actual - expected.value);
  return error > expected.error ? error / expected.error : 0;
}

// Such as "0-15 32 40-47".
std::string DescribeRuns(const std::set<int>& indices) {
  constexpr int kMaxRuns = 12;
  std::string text;
  int num_runs = 0;
  for (const int index : indices) {
    if (!indices.contains(index - 1)) {
      if (++num_runs > kMaxRuns) return absl::StrCat(text, " and on to ", *indices.rbegin());
      absl::StrAppend(&text, text.empty() ? "" : " ", index);
    } else if (!indices.contains(index + 1)) {
      absl::StrAppend(&text, "-", index);
    }
  }
  return text;
}

}  // namespace

HostMatrix::HostMatrix(int rows, int cols, float value)
    : rows(rows), cols(cols), values(int64_t{rows} * cols, value) {}

int Random::Below(int limit) { return static_cast<int>(SplitMix(seed_, index_++) % limit); }

float Random::Normal() {
  // The sum of four uniform variates.
  const uint64_t bits = SplitMix(seed_, index_++);
  int sum = 0;
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<int16_t>(bits >> shift);
  return static_cast<float>(sum) * 0x1p-16F * std::numbers::sqrt3_v<float>;
}

std::vector<int32_t> Random::Integers(int count, int limit) {
  std::vector<int32_t> values(count);
  for (int32_t& value : values) value = Below(limit);
  return values;
}

std::vector<int32_t> Random::Permutation(int count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  for (int i = count - 1; i > 0; --i) std::swap(values[i], values[Below(i + 1)]);
  return values;
}

std::vector<float> Random::Floats(int count, float stddev, float mean) {
  return Normals(1, count, DType::kF32, stddev, mean).values;
}

HostMatrix Random::Normals(int rows, int cols, DType dtype, float stddev, float mean) {
  HostMatrix matrix(rows, cols);
  for (float& value : matrix.values) value = RoundTo(dtype, mean + stddev * Normal());
  return matrix;
}

float RoundTo(DType dtype, float value) {
  float stored = 0;
  StoreElement(&stored, dtype, 0, value);
  return LoadElement(&stored, dtype, 0);
}

HostMatrix RoundTo(DType dtype, HostMatrix matrix) {
  for (float& value : matrix.values) value = RoundTo(dtype, value);
  return matrix;
}

Estimate Estimate::RoundedTo(DType dtype) const {
  // Half the spacing of the subnormals, where it is large enough to matter.
  double underflow = dtype == DType::kF16 ? 0x1p-25 : 0;
  if (dtype == DType::kFp8) underflow = 0x1p-10;
  return {value, error + (std::abs(value) + error) * UnitRoundoff(dtype) + underflow};
}

ExpectedMatrix::ExpectedMatrix(int rows, int cols)
    : rows(rows), cols(cols), cells(int64_t{rows} * cols) {}

ExpectedMatrix::ExpectedMatrix(const HostMatrix& exact) : ExpectedMatrix(exact.rows, exact.cols) {
  for (size_t i = 0; i < cells.size(); ++i) cells[i].value = exact.values[i];
}

absl::Status Compare(const HostMatrix& actual, const ExpectedMatrix& expected) {
  CHECK(actual.rows == expected.rows && actual.cols == expected.cols);
  const auto excess = [&](int64_t i) { return Excess(actual.values[i], expected.cells[i]); };
  std::vector<int64_t> wrong;
  for (int64_t i = 0; i < std::ssize(actual.values); ++i) {
    if (excess(i) > 0) wrong.push_back(i);
  }
  if (wrong.empty()) return absl::OkStatus();

  std::set<int> rows;
  std::set<int> cols;
  int num_nans = 0;
  for (const int64_t i : wrong) {
    rows.insert(i / actual.cols);
    cols.insert(i % actual.cols);
    num_nans += std::isnan(actual.values[i]);
  }
  const auto describe = [&](int64_t i) {
    return absl::StrFormat("[%d][%d] is %.8g, not %.8g +- %.2g (%.3g times the tolerance)",
                           i / actual.cols, i % actual.cols, actual.values[i],
                           expected.cells[i].value, expected.cells[i].error, excess(i));
  };
  return absl::InternalError(absl::StrFormat(
      "%d of %d x %d values are wrong, %d of them NaN; rows %s; columns %s; first: %s; worst: %s",
      wrong.size(), actual.rows, actual.cols, num_nans, DescribeRuns(rows), DescribeRuns(cols),
      describe(wrong.front()), describe(std::ranges::max(wrong, {}, excess))));
}

}  // namespace baton
