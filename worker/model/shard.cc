#include "worker/model/shard.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "kernels/collective.h"

namespace baton {
namespace {

// Repeating a head buys no speed, so it is only there to let a toy model run at the usual sizes.
constexpr int kMaxSizeWithRepeats = 4;

// Quantized groups lie along the feed-forward's columns, so coarse cuts leave more of them whole.
// CUDA needs the finest.
constexpr int kCoarsestCut = 256;
constexpr int kFinestCut = 8;
// A group is as slow as its largest share. A coarse cut may add this much to an equal one.
constexpr double kMaxImbalance = 1.04;

// Part `index` of `total` things in `parts` nearly equal runs, the longer ones first.
Range Split(int total, int parts, int index) {
  const int count = total / parts;
  const int extra = total % parts;
  return {index * count + std::min(index, extra), count + (index < extra ? 1 : 0)};
}

// The largest share of `total` when it is cut at multiples of `unit`.
int LargestShare(int total, int size, int unit) {
  return CeilDiv(CeilDiv(total, unit), size) * unit;
}

int ChooseUnit(int total, int size) {
  int unit = kCoarsestCut;
  while (unit > kFinestCut && (CeilDiv(total, unit) < size ||
                               LargestShare(total, size, unit) > kMaxImbalance * total / size)) {
    unit /= 2;
  }
  return unit;
}

void SplitHeads(const ModelSpec& spec, Shard& shard) {
  const int group = spec.num_heads / spec.num_kv_heads;
  if (shard.size <= spec.num_kv_heads) {
    shard.kv_heads = Split(spec.num_kv_heads, shard.size, shard.rank);
    shard.query_heads = {shard.kv_heads.first * group, shard.kv_heads.count * group};
    return;
  }
  // The ranks are dealt to the KV heads, and those of one KV head divide its query heads.
  int kv_head = 0;
  while (Split(shard.size, spec.num_kv_heads, kv_head).end() <= shard.rank) ++kv_head;
  const Range ranks = Split(shard.size, spec.num_kv_heads, kv_head);
  Range heads = Split(group, ranks.count, shard.rank - ranks.first);
  shard.repeats_heads = heads.count == 0;
  if (shard.repeats_heads) heads = {group - 1, 1};
  shard.kv_heads = {kv_head, 1};
  shard.query_heads = {kv_head * group + heads.first, heads.count};
}

Range SplitFeedForward(int width, int rank, int size) {
  const int unit = ChooseUnit(width, size);
  const Range units = Split(CeilDiv(width, unit), size, rank);
  return {units.first * unit, std::min(units.end() * unit, width) - units.first * unit};
}

// Gathering needs equal parts, so only the last is shorter. 0 if that one would be empty.
int VocabularyStride(int vocab_size, int size) {
  if (size == 1) return vocab_size;
  for (const int unit : {ChooseUnit(vocab_size, size), 1}) {
    const int stride = LargestShare(vocab_size, size, unit);
    if (int64_t{stride} * (size - 1) < vocab_size) return stride;
  }
  return 0;
}

// Empty if the size works.
std::string Obstacle(const ModelSpec& spec, int size) {
  if (size < 1) return "a group has at least one rank";
  if (size > std::max(spec.num_heads, kMaxSizeWithRepeats)) {
    return absl::StrCat("the model has only ", spec.num_heads, " attention heads");
  }
  if (size > kMaxRanks) return absl::StrCat("a group has at most ", kMaxRanks, " ranks");
  for (const int width : {spec.intermediate_size, spec.mixture.shared_width}) {
    if (width > 0 && size > CeilDiv(width, kFinestCut)) {
      return absl::StrCat("the model's feed-forward is only ", width, " wide");
    }
  }
  if (spec.has_experts() && size > spec.mixture.rule.num_experts) {
    return absl::StrCat("the model has only ", spec.mixture.rule.num_experts, " experts");
  }
  if (VocabularyStride(spec.vocab_size, size) == 0) {
    return absl::StrCat("the model has only ", spec.vocab_size, " tokens");
  }
  return "";
}

// Such as "1 to 4, 6".
std::string WorkingSizes(const ModelSpec& spec) {
  std::string sizes;
  for (int first = 1; first <= kMaxRanks; ++first) {
    if (!Obstacle(spec, first).empty()) continue;
    int last = first;
    while (Obstacle(spec, last + 1).empty()) ++last;
    absl::StrAppend(&sizes, sizes.empty() ? "" : ", ", first);
    if (last > first) absl::StrAppend(&sizes, " to ", last);
    first = last;
  }
  return sizes;
}

}  // namespace

absl::StatusOr<Shard> PlanShard(const ModelSpec& spec, int rank, int size) {
  if (const std::string obstacle = Obstacle(spec, size); !obstacle.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("--tensor-parallel-size ", size, " cannot work: ", obstacle,
                     "; the sizes that can are ", WorkingSizes(spec)));
  }
  CHECK(rank >= 0 && rank < size);
  Shard shard = {.rank = rank, .size = size};
  SplitHeads(spec, shard);
  shard.feed_forward = SplitFeedForward(spec.intermediate_size, rank, size);
  shard.shared_expert = SplitFeedForward(spec.mixture.shared_width, rank, size);
  shard.experts = Split(spec.mixture.rule.num_experts, size, rank);
  shard.vocabulary_stride = VocabularyStride(spec.vocab_size, size);
  const int first_token = rank * shard.vocabulary_stride;
  shard.vocabulary = {first_token,
                      std::min(shard.vocabulary_stride, spec.vocab_size - first_token)};
  return shard;
}

Shard WithHostExperts(Shard shard, int count) {
  const int own = Split(count, shard.size, shard.rank).count;
  CHECK(shard.host_experts.count == 0 && own <= shard.experts.count);
  shard.experts.count -= own;
  shard.host_experts = {shard.experts.end(), own};
  return shard;
}

ModelSpec LocalSpec(const ModelSpec& spec, const Shard& shard) {
  ModelSpec local = spec;
  local.num_heads = shard.query_heads.count;
  local.num_kv_heads = shard.kv_heads.count;
  local.intermediate_size = shard.feed_forward.count;
  local.mixture.shared_width = shard.shared_expert.count;
  return local;
}

}  // namespace baton
