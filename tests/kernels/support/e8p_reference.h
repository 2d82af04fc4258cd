// E8P as its format is described, in double precision and with none of the product's code. Pure.
#pragma once

#include <array>
#include <span>
#include <vector>

namespace baton {

using E8pVector = std::array<double, 8>;

// By code.
const std::vector<E8pVector>& ReferenceE8pCodebook();

// Squared, from eight weights.
double E8pDistance(std::span<const float> weights, int code);
double LeastE8pDistance(std::span<const float> weights);

// The rotation of a vector of size m * 2^e, where `odd_mix` has the order m.
std::vector<double> ReferenceRotation(const std::vector<double>& in,
                                      const std::vector<float>& odd_mix);

}  // namespace baton
