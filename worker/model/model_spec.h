// All that distinguishes one model from another: its sizes, its choice of ops, and the names of its
// tensors. Plain data; safe from any thread.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/mixture_ops.h"
#include "kernels/ops.h"
#include "kernels/tensor.h"

namespace baton {

// Position p turns pair i of a head by the angle p * inverse_frequencies[i].
struct RopeSpec {
  std::vector<float> inverse_frequencies;  // Empty if the model does not rotate.
  float magnitude = 1;                     // Multiplies the cosines and sines.
  // LongRoPE's other frequencies, for a context beyond short_context; see FitRopeToContext.
  std::vector<float> long_frequencies;
  int short_context = 0;

  int rotary_dim() const { return 2 * static_cast<int>(inverse_frequencies.size()); }
};

// As in TensorNames. The defaults are those of transformers 5.
struct MixtureNames {
  std::string router = "mlp.gate";
  std::string router_bias;  // A tensor, and not a module.
  // An expert's modules follow "<experts>.<index>.".
  std::string experts = "mlp.experts";
  std::vector<std::string> up = {"gate_proj", "up_proj"};
  std::string down = "down_proj";
  // Its modules follow "<shared_expert>.", and are named as an expert's.
  std::string shared_expert;
  std::string shared_gate;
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
  // Query, key and value, or one module that holds all three. With latent attention: the query,
  // unless it has a rank, and then the latent with its key.
  std::vector<std::string> qkv;
  // With latent attention, these are of the compressed query and of the latent.
  std::string query_norm;
  std::string key_norm;
  std::string query_down;
  std::string query_up;
  std::string latent_up;
  std::string attention_output;
  std::string attention_output_norm;
  std::string feed_forward_norm;
  std::vector<std::string> up;  // One module, or the gate and then what it gates.
  std::string down;
  std::string feed_forward_output_norm;
  MixtureNames mixture;

  // Whether the layers' matrices are stored as [inputs, outputs].
  bool transposed = false;
  // Whether the one module of `up` holds the gate and then what it gates.
  bool up_holds_gate = false;
  // Whether the one module of `qkv` holds each head's query, key and value together.
  bool qkv_by_head = false;

  // What some checkpoints have instead; see NamesIn.
  std::vector<std::string> other_prefixes;
  std::string other_output;
  std::optional<MixtureNames> other_mixture;
};

struct LayerSpec {
  float attention_scale = 0;  // Multiplies q . k
  int sliding_window = 0;     // In tokens; 0 is none.
  bool has_experts = false;   // In place of the dense feed-forward.
};

struct MixtureSpec {
  RoutingRule rule;
  int expert_width = 0;
  int shared_width = 0;  // Of the feed-forward that every token takes too; 0 if there is none.
};

// See LatentShape.
struct LatentSpec {
  int latent_dim = 0;
  int key_dim = 0;
  int value_dim = 0;
  int query_rank = 0;  // 0 if queries are not compressed.
  float epsilon = 0;   // Of both inner norms.
  // Whether the checkpoint has the two rows that RoPE turns together side by side.
  bool interleaved = false;
};

struct ModelSpec {
  std::string architecture;  // Such as "LlamaForCausalLM".
  // What config.json says that the weights are; float32 if it does not say.
  DType dtype = DType::kF32;

  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;  // Of the dense feed-forwards; 0 if every layer has experts.
  int num_heads = 0;
  // With latent attention these describe the cache: one head, of a latent and its key.
  int num_kv_heads = 0;
  int head_dim = 0;
  // The longest sequence that the model is made for, in tokens, as stretched by RoPE scaling.
  int max_context = 0;
  std::vector<LayerSpec> layers;
  MixtureSpec mixture;
  LatentSpec latent;

  NormKind norm = NormKind::kRms;  // Layer norms have a bias.
  float norm_epsilon = 0;
  float gain_offset = 0;  // Is added to the gains that the checkpoint has.
  Activation activation = Activation::kNone;
  RopeSpec rope;
  RopeSpec window_rope;  // For the layers that have a window, unless it is empty.
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool feed_forward_bias = false;
  // Whether the feed-forward reads the layer's input, and not what attention made of it.
  bool parallel_residual = false;
  float embedding_scale = 1;
  int position_offset = 0;  // Unused rows at the start of the position embedding.
  // As in AttentionArgs and LinearArgs.
  float attention_softcap = 0;
  float logit_softcap = 0;
  // Whether the token embedding is also the output matrix.
  bool tied_embeddings = false;
  TensorNames names;

  int num_layers() const { return static_cast<int>(layers.size()); }
  bool has_experts() const { return mixture.rule.num_experts > 0; }
  bool is_latent() const { return latent.latent_dim > 0; }

  int query_dim() const { return is_latent() ? latent.key_dim + rope.rotary_dim() : head_dim; }
  int value_dim() const { return is_latent() ? latent.value_dim : head_dim; }
  int query_size() const { return num_heads * query_dim(); }
  int kv_size() const { return num_kv_heads * head_dim; }
  // The rows of names.qkv.
  int qkv_size() const {
    if (!is_latent()) return query_size() + 2 * kv_size();
    return (latent.query_rank > 0 ? 0 : query_size()) + kv_size();
  }
  int attended_size() const { return num_heads * value_dim(); }

  bool gated() const { return names.up.size() == 2 || names.up_holds_gate; }
  // The rows of the feed-forward's first matrix.
  int up_size() const { return gated() ? 2 * intermediate_size : intermediate_size; }
};

// Reads a folder's config.json, or a GGUF file's metadata. Refuses, by name, whatever the decoder
// would not compute exactly as transformers does.
absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& model);

}  // namespace baton
