#include "tests/kernels/support/e8p_reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <numeric>

namespace baton {
namespace {

std::vector<E8pVector> Magnitudes() {
  std::vector<E8pVector> rows;
  for (int digits = 0; digits < 6561; ++digits) {
    E8pVector row;
    for (int i = 7, rest = digits; i >= 0; --i, rest /= 3) row[i] = rest % 3 + 0.5;
    if (std::inner_product(row.begin(), row.end(), row.begin(), 0.0) <= 10) rows.push_back(row);
  }
  for (const char* text : {"31113333", "13113333", "11313333", "11133333", "33313311", "33313131",
                           "33311331", "33313113", "33311313", "33311133", "33133311", "33133131",
                           "33131331", "33133113", "33131313", "33131133", "31333311", "31333131",
                           "31331331", "31333113", "31331313", "13331133", "13333311", "13333131",
                           "13331331", "13333113", "13331313", "11331333", "33113331"}) {
    E8pVector& row = rows.emplace_back();
    for (int i = 0; i < 8; ++i) row[i] = (text[i] - '0') / 2.0;
  }
  return rows;
}

std::vector<E8pVector> MakeCodebook() {
  constexpr int kSignBits[] = {7, 5, 6, 4, 3, 1, 2, 0};
  std::vector<E8pVector> codebook;
  for (E8pVector row : Magnitudes()) {
    if (std::lround(std::accumulate(row.begin(), row.end(), 0.0)) % 2 != 0) row[7] = -row[7];
    for (unsigned low = 0; low < 256; ++low) {
      const unsigned parity = std::popcount(low) % 2;
      E8pVector& vector = codebook.emplace_back();
      for (int i = 0; i < 8; ++i) {
        const bool negated = (((low ^ parity) >> kSignBits[i]) & 1) != 0;
        vector[i] = (negated ? -row[i] : row[i]) + (parity == 0 ? 0.25 : -0.25);
      }
    }
  }
  return codebook;
}

// Sylvester's construction: H(2n) = [H H; H -H] / sqrt(2).
void Hadamard(double* values, size_t size) {
  if (size == 1) return;
  const size_t half = size / 2;
  Hadamard(values, half);
  Hadamard(values + half, half);
  for (size_t i = 0; i < half; ++i) {
    const double low = values[i];
    values[i] = (low + values[half + i]) / std::sqrt(2);
    values[half + i] = (low - values[half + i]) / std::sqrt(2);
  }
}

}  // namespace

const std::vector<E8pVector>& ReferenceE8pCodebook() {
  static const std::vector<E8pVector> kCodebook = MakeCodebook();
  return kCodebook;
}

double E8pDistance(std::span<const float> weights, int code) {
  const E8pVector& vector = ReferenceE8pCodebook()[code];
  double sum = 0;
  for (int i = 0; i < 8; ++i) sum += (weights[i] - vector[i]) * (weights[i] - vector[i]);
  return sum;
}

double LeastE8pDistance(std::span<const float> weights) {
  double least = INFINITY;
  for (int code = 0; code < 1 << 16; ++code) least = std::min(least, E8pDistance(weights, code));
  return least;
}

std::vector<double> ReferenceRotation(const std::vector<double>& in,
                                      const std::vector<float>& odd_mix) {
  const size_t order = std::lround(std::sqrt(odd_mix.size()));
  const size_t length = in.size() / order;
  std::vector<double> rows = in;
  for (size_t row = 0; row < order; ++row) Hadamard(&rows[row * length], length);
  std::vector<double> out(in.size());
  for (size_t to = 0; to < order; ++to) {
    for (size_t from = 0; from < order; ++from) {
      const double factor = odd_mix[to * order + from];
      for (size_t i = 0; i < length; ++i) out[to * length + i] += factor * rows[from * length + i];
    }
  }
  return out;
}

}  // namespace baton
