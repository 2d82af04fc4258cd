// The methods of `baton quantize`, and the configuration that each writes. Pure.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/formats/group_rounding.h"
#include "proto/json.h"

namespace baton {

enum class Algorithm : uint8_t {
  kNearest,  // Needs no text.
  kAwq,
  kE8p,  // Has a format of its own.
};

struct Method {
  std::string_view name;
  Algorithm algorithm = Algorithm::kNearest;
  NumberFormat format = NumberFormat::kInt4;
  int group_size = 0;  // 0 is the whole row. That of integers is only the default.

  bool has_integers() const {
    return algorithm != Algorithm::kE8p && format == NumberFormat::kInt4;
  }
};

std::span<const Method> Methods();

// The quantization_config of config.json. `plain` lists the linear modules that stay as they were.
Json DescribeQuantization(const Method& method, int group_size,
                          const std::vector<std::string>& plain);

}  // namespace baton
