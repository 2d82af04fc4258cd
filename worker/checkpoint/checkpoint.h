// A model's weights under Hugging Face's names, whatever holds them: safetensors files, plain or
// quantized; a GGUF file; or nothing but a seed.
//
// Immutable once opened; safe from any thread. The parts that a checkpoint returns refer to its
// mapped files, so it must outlive them.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/formats/quantized_matrix.h"
#include "kernels/tensor.h"

namespace baton {

struct MatrixShape {
  int rows = 0;  // Outputs, or a table's entries.
  int cols = 0;  // Inputs.
  // A plain tensor is stored [cols, rows], as GPT-2's are.
  bool transposed = false;
  // An embedding or the output head, and not a layer's matrix.
  bool is_table = false;
  // It is run unquantized, so a checkpoint that has the choice leaves it so.
  bool stays_plain = false;
  // If not 0, the tensor is [num_slabs, rows / num_slabs, cols], and has no ".weight" in its name.
  int num_slabs = 0;
};

// Tells the two kinds of table apart.
inline bool IsOutputHead(std::string_view module) {
  return module.ends_with("lm_head") || module == "embed_out";
}

class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  // Whether the files have the weight of a module such as "lm_head", in any encoding.
  virtual bool HasMatrix(std::string_view module) const = 0;
  // Whether the files have a tensor such as "model.norm.weight".
  virtual bool Contains(std::string_view name) const = 0;

  // Errors name the tensor that is missing, misshapen or damaged.
  virtual absl::StatusOr<WeightPart> GetMatrix(std::string_view module,
                                               const MatrixShape& shape) const = 0;
  virtual absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const = 0;

  // A short text that tells this checkpoint's weights from another's without reading them all.
  virtual std::string Sample() const = 0;
};

struct CheckpointOptions {
  // Random weights that read no tensor. Such a checkpoint contains nothing, yet gets anything.
  bool dummy = false;
  // --quantization. Empty follows the files.
  std::string quantization;
  // Of plain random weights.
  DType dtype = DType::kBF16;
};

// `path` is a model's folder or a GGUF file.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenCheckpoint(const std::filesystem::path& path,
                                                           const CheckpointOptions& options);

// Any rectangle of a part that has `part_cols` inputs, without copying it. A plain random part is
// the exception: its slice is another random part, the same one for the same rectangle.
WeightPart Slice(const WeightPart& part, int part_cols, Range rows, Range cols);

// About what a back end needs to hold a part, if it keeps plain weights as `plain_dtype`.
size_t EstimateBytes(const WeightPart& part, int part_cols, DType plain_dtype);

}  // namespace baton
