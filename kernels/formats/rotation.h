// The orthogonal transforms around an E8P matrix. Pure.
//
// A vector of size m * 2^e, with m odd, is seen as m rows. Each row gets an orthonormal
// Walsh-Hadamard transform, and the rows are then mixed by an orthogonal matrix of order m.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <vector>

namespace baton {

constexpr int OddPart(int size) { return size >> std::countr_zero(static_cast<uint32_t>(size)); }

// Of Sylvester's Hadamard matrices.
constexpr float HadamardSign(uint32_t row, uint32_t col) {
  return std::popcount(row & col) % 2 == 0 ? 1 : -1;
}

// The same transform with shorter rows, called chunks: each gets a Walsh-Hadamard transform that is
// not normalised, and `mix` does all the rest. The two steps may come in either order.
struct Rotation {
  int size = 0;
  int chunk = 0;           // A power of two.
  std::vector<float> mix;  // [num_chunks()][num_chunks()]

  int num_chunks() const { return size / chunk; }
};

enum class Turn : uint8_t { kForward, kInverse };

// `odd_mix` is the row-major matrix of order OddPart(size). `max_chunk` is a power of two, or
// the size.
Rotation MakeRotation(int size, std::span<const float> odd_mix, Turn turn, int max_chunk);

// An orthogonal matrix, with its elements rounded to float16. That of order 1 is 1.
std::vector<float> RandomOrthogonal(int order, uint64_t seed);

}  // namespace baton
