// The tokens that a model is calibrated on.
#pragma once

#include <cstdint>
#include <vector>

namespace baton {

// Sequences of equal length, one after another. They fit the model's context and vocabulary.
struct CalibrationText {
  std::vector<int32_t> tokens;
  int length = 0;
};

}  // namespace baton
