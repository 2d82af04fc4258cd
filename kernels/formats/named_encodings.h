// The encodings that people know by name, and llama.cpp's mixes of them. Pure.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/formats/encoding.h"

namespace baton {

inline constexpr Encoding kFp8Encoding = {
    .codebook = Codebook::kE4M3, .bits = 8, .scale_type = ScaleType::kF32, .fp8_inputs = true};
inline constexpr Encoding kNvfp4Encoding = {
    .codebook = Codebook::kE2M1, .group_size = 16, .scale_type = ScaleType::kE4M3};
inline constexpr Encoding kMxfp4Encoding = {
    .codebook = Codebook::kE2M1, .group_size = 32, .scale_type = ScaleType::kE8M0};

struct NamedEncoding {
  std::string_view name;  // Such as "awq" or "q4_k".
  Encoding encoding;
};

std::span<const NamedEncoding> NamedEncodings();
std::optional<Encoding> FindEncoding(std::string_view name);

// The names of the encodings, then of the mixes, such as "q4_k_m".
std::vector<std::string_view> QuantizationNames();

enum class MatrixRole : uint8_t {
  kEmbedding,
  kHead,   // Or an embedding that is also the head.
  kValue,  // Alone, or stacked with the query and the key.
  kAttentionOutput,
  kDown,
  kOther,  // Of a layer.
};

struct MatrixPlace {
  MatrixRole role = MatrixRole::kOther;
  int layer = 0;
  int num_layers = 1;
  int cols = 0;
};

// The encoding that a model quantized as `name`, one of QuantizationNames, has for a matrix; or
// nothing if the matrix stays plain. GGUF's names treat the embedding, the head and widths that
// their blocks do not divide as llama-quantize does.
std::optional<Encoding> ChooseEncoding(std::string_view name, const MatrixPlace& place);

}  // namespace baton
