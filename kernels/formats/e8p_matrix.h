// A 2-bit matrix of E8P codes between two rotations, which encoding.h's formula cannot describe.
// With Q the decoded codes and R a side's rotation, it computes
//
//   outputs.scales * R_outputs (row_scales * Q (R_inputs^-1 (inputs.scales * x)))
//
// Immutable, and safe from any thread.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/formats/quantized_matrix.h"

namespace baton {

// As large as E8P, and no other matrix has it. So it marks an E8pMatrix, and any view of one.
inline constexpr Encoding kE8pEncoding = {.bits = 2, .scale_type = ScaleType::kF32};

struct E8pSide {
  std::vector<float> scales;   // Their number is a multiple of 8.
  std::vector<float> odd_mix;  // See rotation.h.

  int size() const { return static_cast<int>(scales.size()); }
};

// Random signs, and a random rotation.
E8pSide RandomE8pSide(int size, uint64_t seed);

struct E8pTensors {
  // [rows][cols / 8] of 16 bits, at any alignment. If null, they are random numbers of the seed.
  const void* codes = nullptr;
  uint64_t random_seed = 0;
  std::vector<float> row_scales;
  E8pSide inputs;
  E8pSide outputs;
};

class E8pMatrix final : public QuantizedMatrix {
 public:
  explicit E8pMatrix(E8pTensors tensors)
      : QuantizedMatrix(kE8pEncoding, tensors.outputs.size(), tensors.inputs.size()),
        tensors_(std::move(tensors)) {}

  const E8pTensors& tensors() const { return tensors_; }

  // `codes` has room for cols() / 8.
  void ReadCodes(int row, uint16_t* codes) const;

  // Aborts. A back end calls FindE8pParts before it unpacks anything.
  void Unpack(Range rows, Range cols, UnpackedRows& out) const override;

 private:
  const E8pTensors tensors_;
};

// The parts of a weight, or none if it has no E8P. Refuses a use that no back end has kernels for.
absl::StatusOr<std::vector<const E8pMatrix*>> FindE8pParts(const WeightSource& source);

// Its values have a standard deviation near kRandomWeightStddev.
std::shared_ptr<const QuantizedMatrix> RandomE8pMatrix(int rows, int cols, uint64_t seed);

// Weight::data of a loaded E8P weight points here, and Weight::layout to its back end's layout.
extern const char kE8pWeightTag;

inline bool IsE8p(const Weight& weight) { return weight.data == &kE8pWeightTag; }

}  // namespace baton
