#include "worker/engine/kv_identity.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/kv_layout.h"
#include "proto/block_hash.h"

namespace baton {
namespace {

// All that decides the forward pass, given the weights. %a prints a float exactly.
std::string DescribeSpec(const ModelSpec& spec) {
  std::string text = absl::StrFormat(
      "%s sizes %d %d %d heads %d %d %d norm %d %a activation %d biases %d %d %d tied %d rope %a",
      spec.architecture, spec.vocab_size, spec.hidden_size, spec.intermediate_size, spec.num_heads,
      spec.num_kv_heads, spec.head_dim, static_cast<int>(spec.norm), spec.norm_epsilon,
      static_cast<int>(spec.activation), spec.qkv_bias, spec.attention_output_bias,
      spec.feed_forward_bias, spec.tied_embeddings, spec.rope.magnitude);
  for (const float frequency : spec.rope.inverse_frequencies) {
    absl::StrAppendFormat(&text, " %a", frequency);
  }
  for (const LayerSpec& layer : spec.layers) {
    absl::StrAppendFormat(&text, " layer %a %d", layer.attention_scale, layer.sliding_window);
  }
  return text;
}

}  // namespace

std::string ModelDigest(const ModelSpec& spec, const Checkpoint& checkpoint) {
  return ToHex(ContentHash(absl::StrCat(DescribeSpec(spec), "\n", checkpoint.Sample())));
}

v1::KvIdentity MakeKvIdentity(const ModelSpec& spec, const Checkpoint& checkpoint, DType kv_dtype) {
  v1::KvIdentity identity;
  identity.set_model(ModelDigest(spec, checkpoint));
  identity.set_dtype(NameOf(kv_dtype));
  identity.set_layout(absl::StrFormat("[%d layers][key, value][%d heads][%d tokens][%d elements]",
                                      spec.num_layers(), spec.num_kv_heads, kBlockSize,
                                      spec.head_dim));
  return identity;
}

}  // namespace baton
