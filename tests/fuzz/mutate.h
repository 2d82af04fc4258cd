// Changes an input a little. Changed bytes nearly always break JSON, so JSON has its values
// changed.
#pragma once

#include <random>
#include <string>

#include "absl/functional/function_ref.h"

namespace baton {

// `mutate_bytes` is given the whole input, or one of its strings.
void Mutate(std::string& input, std::mt19937& random,
            absl::FunctionRef<void(std::string& bytes)> mutate_bytes);

}  // namespace baton
