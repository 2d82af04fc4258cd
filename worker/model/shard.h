// How a model is divided among the ranks of a tensor-parallel group. Pure.
//
// A rank holds some heads, some of the feed-forward's columns, some whole experts and some of the
// vocabulary. Norms, routers and what makes a latent are whole on every rank.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/formats/quantized_matrix.h"
#include "worker/model/model_spec.h"

namespace baton {

struct Shard {
  int rank = 0;
  int size = 1;

  // Never empty; each of the KV heads has the same number of the query heads. With more ranks than
  // the model has KV heads, a rank has one, and its neighbours may have the same one. Otherwise no
  // two ranks have one in common.
  Range query_heads;
  Range kv_heads;
  // With more ranks than query heads, some repeat a neighbour's head and leave it out of the sum.
  // Their KV cache is still complete, so that no rank is a special case outside the decoder.
  bool repeats_heads = false;

  Range feed_forward;   // Of the intermediate_size columns.
  Range shared_expert;  // Of the shared_width columns.
  // Of each layer's experts: those on the rank's device, and after them those on its CPU.
  Range experts;
  Range host_experts;
  Range vocabulary;
  int vocabulary_stride = 0;  // Rank r's vocabulary starts at r times this.
};

// Refuses a size that cannot work, and names those that can. Every rank gets the same verdict, and
// size 1 always works. Rank 0 has the most KV heads.
absl::StatusOr<Shard> PlanShard(const ModelSpec& spec, int rank, int size);

// Moves the rank's part of `count` experts of each layer, which are the whole group's, to its CPU.
Shard WithHostExperts(Shard shard, int count);

// The model as the shard's kernels and KV cache see it: `spec` with the shard's numbers of heads
// and feed-forward columns. vocab_size stays whole, because every rank samples from all the logits.
ModelSpec LocalSpec(const ModelSpec& spec, const Shard& shard);

}  // namespace baton
