#include "kernels/formats/rotation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/formats/group_rounding.h"
#include "kernels/sampling_noise.h"

namespace baton {

Rotation MakeRotation(int size, std::span<const float> odd_mix, Turn turn, int max_chunk) {
  const int order = OddPart(size);
  const int length = size / order;
  Rotation rotation = {.size = size, .chunk = std::min(length, max_chunk)};
  const int per_row = length / rotation.chunk;
  const auto norm = static_cast<float>(1 / std::sqrt(length));
  for (int to = 0; to < rotation.num_chunks(); ++to) {
    for (int from = 0; from < rotation.num_chunks(); ++from) {
      const int row = (turn == Turn::kForward ? to : from) / per_row;
      const int col = (turn == Turn::kForward ? from : to) / per_row;
      rotation.mix.push_back(odd_mix[row * order + col] * norm *
                             HadamardSign(to % per_row, from % per_row));
    }
  }
  return rotation;
}

// Gram-Schmidt.
std::vector<float> RandomOrthogonal(int order, uint64_t seed) {
  if (order == 1) return {1};
  std::vector<std::vector<double>> rows;
  std::vector<float> matrix;
  for (int index = 0; index < order; ++index) {
    std::vector<double> row(order);
    for (int col = 0; col < order; ++col) {
      row[col] = static_cast<double>(static_cast<int64_t>(SplitMix(SplitMix(seed, index), col)));
    }
    for (const std::vector<double>& earlier : rows) {
      const double overlap = std::inner_product(row.begin(), row.end(), earlier.begin(), 0.0);
      for (int col = 0; col < order; ++col) row[col] -= overlap * earlier[col];
    }
    const double norm = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
    for (double& value : row) {
      value /= norm;
      matrix.push_back(HalfToFloat(FloatToHalf(static_cast<float>(value))));
    }
    rows.push_back(std::move(row));
  }
  return matrix;
}

}  // namespace baton
