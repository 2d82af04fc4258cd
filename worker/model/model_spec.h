// All that distinguishes one model from another: its sizes, its choice of ops, and the names of its
// tensors. Plain data; safe from any thread.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "kernels/tensor.h"

namespace baton {

// Position p turns pair i of a head by the angle p * inverse_frequencies[i].
struct RopeSpec {
  std::vector<float> inverse_frequencies;  // [head_dim / 2]; empty if the model does not rotate.
  float magnitude = 1;                     // Multiplies the cosines and sines.
};

// Modules are named as in PyTorch: "x" stands for the tensor "x.weight" and, if it has one, for
// "x.bias". An empty name is a module that the model lacks.
struct TensorNames {
  // Checkpoints of the whole model put this before every name but `output`; checkpoints of the
  // base model alone do not.
  std::string base_prefix;
  std::string token_embedding;
  std::string position_embedding;
  std::string final_norm;
  std::string output;

  // The names below follow "<layers>.<index>.". Where there is a list, its modules are stacked.
  std::string layers;
  std::string attention_norm;
  std::vector<std::string> qkv;  // Query, key and value, or one module that holds all three.
  std::string query_norm;
  std::string key_norm;
  std::string attention_output;
  std::string feed_forward_norm;
  std::vector<std::string> up;  // One module, or the gate and then what it gates.
  std::string down;

  // Whether the layers' matrices are stored as [inputs, outputs].
  bool transposed = false;
};

struct LayerSpec {
  float attention_scale = 0;  // Multiplies q . k
  int sliding_window = 0;     // In tokens; 0 is none.
};

struct ModelSpec {
  std::string architecture;  // Such as "LlamaForCausalLM".
  // What config.json says that the weights are; float32 if it does not say.
  DType dtype = DType::kF32;

  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  // The longest sequence that the model is made for, in tokens, as stretched by RoPE scaling.
  int max_context = 0;
  std::vector<LayerSpec> layers;

  NormKind norm = NormKind::kRms;  // Layer norms have a bias.
  float norm_epsilon = 0;
  Activation activation = Activation::kNone;
  RopeSpec rope;
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool feed_forward_bias = false;
  // Whether the token embedding is also the output matrix.
  bool tied_embeddings = false;
  TensorNames names;

  int num_layers() const { return static_cast<int>(layers.size()); }
  int query_size() const { return num_heads * head_dim; }
  int kv_size() const { return num_kv_heads * head_dim; }
  int qkv_size() const { return query_size() + 2 * kv_size(); }
  bool gated() const { return names.up.size() == 2; }
  // The rows of the feed-forward's first matrix.
  int up_size() const { return gated() ? 2 * intermediate_size : intermediate_size; }
};

// Reads a folder's config.json, or a GGUF file's metadata. Refuses, by name, whatever the decoder
// would not compute exactly as transformers does.
absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& model);

}  // namespace baton
