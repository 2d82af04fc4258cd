// Builds the contents of safetensors files, sound or not, for tests.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/tensor.h"

namespace baton {

struct TestTensor {
  std::string name;
  std::vector<int64_t> shape;
  DType dtype = DType::kF32;
  float value = 1;  // Of every element.
};

// Frames `header` and `data` without looking at them.
std::string RawSafetensorsFile(std::string_view header, std::string_view data);

std::string SafetensorsFile(const std::vector<TestTensor>& tensors);

}  // namespace baton
