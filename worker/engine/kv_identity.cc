#include "worker/engine/kv_identity.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/kv_layout.h"
#include "proto/block_hash.h"

namespace baton {
namespace {

std::string DescribeRope(const RopeSpec& rope) {
  std::string text = absl::StrFormat(" rope %a", rope.magnitude);
  for (const float frequency : rope.inverse_frequencies) {
    absl::StrAppendFormat(&text, " %a", frequency);
  }
  return text;
}

// What only some families have. It is empty for the others.
std::string DescribeVariants(const ModelSpec& spec) {
  std::string text;
  if (spec.window_rope.rotary_dim() > 0) text += DescribeRope(spec.window_rope);
  if (spec.parallel_residual) text += " parallel";
  if (spec.attention_softcap != 0) absl::StrAppendFormat(&text, " cap %a", spec.attention_softcap);
  if (spec.is_latent()) text += spec.latent.interleaved ? " interleaved" : " halves";
  if (!spec.has_experts()) return text;
  const RoutingRule& rule = spec.mixture.rule;
  absl::StrAppendFormat(&text, " experts %d %d groups %d %d weights %d %a in ", rule.num_experts,
                        rule.top_k, rule.num_groups, rule.num_kept_groups, rule.normalize,
                        rule.scale);
  for (const LayerSpec& layer : spec.layers) text += layer.has_experts ? '1' : '0';
  return text;
}

// All that decides the forward pass, given the weights. %a prints a float exactly.
std::string DescribeSpec(const ModelSpec& spec) {
  std::string text = absl::StrFormat(
      "%s sizes %d %d %d heads %d %d %d norm %d %a activation %d biases %d %d %d tied %d",
      spec.architecture, spec.vocab_size, spec.hidden_size, spec.intermediate_size, spec.num_heads,
      spec.num_kv_heads, spec.head_dim, static_cast<int>(spec.norm), spec.norm_epsilon,
      static_cast<int>(spec.activation), spec.qkv_bias, spec.attention_output_bias,
      spec.feed_forward_bias, spec.tied_embeddings);
  absl::StrAppend(&text, DescribeRope(spec.rope), DescribeVariants(spec));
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
  const std::string heads = spec.is_latent()
                                ? "[latent and key]"
                                : absl::StrFormat("[key, value][%d heads]", spec.num_kv_heads);
  identity.set_layout(absl::StrFormat("[%d layers]%s[%d tokens][%d elements]", spec.num_layers(),
                                      heads, kBlockSize, spec.head_dim));
  return identity;
}

}  // namespace baton
