// One matrix of an E8P weight on the CPU, with its terms in the order in which they apply.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/formats/rotation.h"

namespace baton::cpu {

struct E8pPart {
  const uint16_t* codes = nullptr;  // [rows()][cols() / 8]
  int first_row = 0;                // In the whole weight.
  std::vector<float> input_scales;
  Rotation of_inputs;
  std::vector<float> row_scales;
  Rotation of_outputs;
  std::vector<float> output_scales;

  int rows() const { return of_outputs.size; }
  int cols() const { return of_inputs.size; }
};

}  // namespace baton::cpu
