#include "worker/model/layer_weights.h"

#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/formats/e8p_matrix.h"
#include "kernels/formats/ggml.h"
#include "worker/model/modules.h"

namespace baton {
namespace {

// Where a GGUF file has the two halves of latent_up, each as its op reads it.
constexpr std::string_view kKeyUp = "self_attn.k_b_proj";
constexpr std::string_view kValueUp = "self_attn.v_b_proj";
// What follows the experts' name where transformers 5 has put them all into two tensors.
constexpr std::string_view kStackedUp = ".gate_up_proj";
constexpr std::string_view kStackedDown = ".down_proj";

Axis Heads(int num_heads, Range held, int head_dim) {
  return {num_heads * head_dim, {held.first * head_dim, held.count * head_dim}};
}

// For a module whose heads each end with `rotary_dim` rows in adjacent pairs.
std::vector<int> UndoInterleaving(int rows, int head_dim, int rotary_dim) {
  std::vector<int> order(rows);
  std::iota(order.begin(), order.end(), 0);
  for (int first = head_dim - rotary_dim; first < rows; first += head_dim) {
    for (int i = 0; i < rotary_dim; ++i) order[first + i] = first + InterleavedRow(i, rotary_dim);
  }
  return order;
}

// Each part of the source becomes its own transpose. They have equally many rows.
void TransposeParts(WeightSource& source, PartStorage& /*storage*/) {
  const int rows = std::exchange(source.cols, source.parts.front().rows);
  for (WeightPart& part : source.parts) {
    part.rows = rows;
    if (part.data != nullptr) std::swap(part.row_stride, part.col_stride);
  }
}

// The ranks' results are added up, so the bias of a matrix whose inputs are divided is rank 0's
// alone.
class LayerPlanner {
 public:
  LayerPlanner(const WeightOrigin& origin, int layer, WeightPlan& plan)
      : origin_(origin),
        spec_(origin.spec),
        names_(origin.names),
        shard_(origin.shard),
        layer_(layer),
        prefix_(LayerPrefix(origin.names, layer)),
        hidden_(Whole(origin.spec.hidden_size)),
        plan_(plan) {}

  absl::Status PlanMixer(MixerWeights& weights) {
    ABSL_RETURN_IF_ERROR(Norm(names_.attention_norm, hidden_.size, weights.norm));
    ABSL_RETURN_IF_ERROR(spec_.is_latent() ? PlanLatent(weights) : PlanQkv(weights));
    ABSL_RETURN_IF_ERROR(Norm(names_.attention_output_norm, hidden_.size, weights.output_norm));
    if (shard_.repeats_heads) return absl::OkStatus();
    return Linear(Modules(Projection::kAttentionOutput, {hidden_}), QueryHeads(spec_.value_dim()),
                  {.bias = spec_.attention_output_bias && shard_.rank == 0}, weights.output);
  }

  absl::Status PlanFeedForward(FeedForwardWeights& weights) {
    ABSL_RETURN_IF_ERROR(Norm(names_.feed_forward_norm, hidden_.size, weights.norm));
    ABSL_RETURN_IF_ERROR(Norm(names_.feed_forward_output_norm, hidden_.size, weights.output_norm));
    if (!spec_.layers[layer_].has_experts) {
      return PlanDense(Projection::kUp, Projection::kDown,
                       {spec_.intermediate_size, shard_.feed_forward}, origin_.bare_up, weights);
    }
    ABSL_RETURN_IF_ERROR(PlanRouter(weights));
    ABSL_RETURN_IF_ERROR(PlanExperts(origin_, layer_, shard_.experts, plan_, weights.experts));
    if (spec_.mixture.shared_width == 0) return absl::OkStatus();
    return PlanDense(Projection::kSharedUp, Projection::kSharedDown,
                     {spec_.mixture.shared_width, shard_.shared_expert}, /*bare_up=*/false,
                     weights);
  }

 private:
  absl::Status PlanQkv(MixerWeights& weights) {
    const Axis keys = Heads(spec_.num_kv_heads, shard_.kv_heads, spec_.head_dim);
    std::vector<ModuleRows> qkv =
        Modules(Projection::kQkv, {QueryHeads(spec_.head_dim), keys, keys});
    qkv.front().order = QkvRowOrder(spec_);
    ABSL_RETURN_IF_ERROR(Linear(qkv, hidden_, {.bias = spec_.qkv_bias}, weights.qkv));
    ABSL_RETURN_IF_ERROR(Norm(names_.query_norm, spec_.head_dim, weights.query_norm));
    return Norm(names_.key_norm, spec_.head_dim, weights.key_norm);
  }

  absl::Status PlanLatent(MixerWeights& weights) {
    const int rank = spec_.latent.query_rank;
    const Axis queries = QueryHeads(spec_.query_dim());
    const Axis latent = Whole(spec_.head_dim);
    const auto pair_up = [this](ModuleRows& module, int head_dim) {
      if (!spec_.latent.interleaved) return;
      module.order = UndoInterleaving(module.rows, head_dim, spec_.rope.rotary_dim());
    };
    std::vector<ModuleRows> qkv =
        Modules(Projection::kQkv, rank > 0 ? std::vector{latent} : std::vector{queries, latent});
    pair_up(qkv.back(), spec_.head_dim);
    if (rank == 0) pair_up(qkv.front(), spec_.query_dim());
    ABSL_RETURN_IF_ERROR(Linear(qkv, hidden_, {}, weights.qkv));
    ABSL_RETURN_IF_ERROR(Norm(names_.key_norm, spec_.latent.latent_dim, weights.key_norm));
    if (rank > 0) {
      ABSL_RETURN_IF_ERROR(
          Linear(Modules(Projection::kQueryDown, {Whole(rank)}), hidden_, {}, weights.query_down));
      ABSL_RETURN_IF_ERROR(Norm(names_.query_norm, rank, weights.query_norm));
      std::vector<ModuleRows> up = Modules(Projection::kQueryUp, {queries});
      pair_up(up.front(), spec_.query_dim());
      ABSL_RETURN_IF_ERROR(Linear(up, Whole(rank), {}, weights.query_up));
    }
    if (!origin_.checkpoint.HasMatrix(absl::StrCat(prefix_, kKeyUp))) return PlanLatentUp(weights);
    const LatentSpec& sizes = spec_.latent;
    ABSL_RETURN_IF_ERROR(PlanHeadSlabs(kKeyUp, sizes.latent_dim, sizes.key_dim, weights.key_up));
    return PlanHeadSlabs(kValueUp, sizes.value_dim, sizes.latent_dim, weights.value_up);
  }

  // The module has each head's rows for its key, and then those for its value.
  absl::Status PlanLatentUp(MixerWeights& weights) {
    const LatentSpec& sizes = spec_.latent;
    const int cols = sizes.latent_dim;
    const int head_rows = sizes.key_dim + sizes.value_dim;
    ABSL_ASSIGN_OR_RETURN(const WeightPart whole,
                          GetPlain(names_.latent_up, spec_.num_heads * head_rows, cols));
    WeightSource keys = {.cols = cols};
    WeightSource values = {.cols = cols};
    for (int head = shard_.query_heads.first; head < shard_.query_heads.end(); ++head) {
      const Range key_rows = {head * head_rows, sizes.key_dim};
      keys.parts.push_back(Slice(whole, cols, key_rows, {0, cols}));
      values.parts.push_back(Slice(whole, cols, {key_rows.end(), sizes.value_dim}, {0, cols}));
    }
    plan_.AddPlainMatrix(std::move(keys), weights.key_up, TransposeParts);
    plan_.AddPlainMatrix(std::move(values), weights.value_up);
    return absl::OkStatus();
  }

  absl::Status PlanHeadSlabs(std::string_view name, int head_rows, int cols, Weight& weight) {
    const Axis rows = QueryHeads(head_rows);
    ABSL_ASSIGN_OR_RETURN(const WeightPart whole, GetPlain(name, rows.size, cols, spec_.num_heads));
    plan_.AddPlainMatrix({.parts = {Slice(whole, cols, rows.held, {0, cols})}, .cols = cols},
                         weight);
    return absl::OkStatus();
  }

  absl::Status PlanDense(Projection up, Projection down, Axis inner, bool bare_up,
                         FeedForwardWeights& weights) {
    ABSL_RETURN_IF_ERROR(
        Linear(Modules(up, std::vector(spec_.gated() ? 2 : 1, inner)), hidden_,
               {.bias = spec_.feed_forward_bias, .gated = spec_.gated() && !bare_up}, weights.up));
    return Linear(Modules(down, {hidden_}), inner,
                  {.bias = spec_.feed_forward_bias && shard_.rank == 0}, weights.down);
  }

  absl::Status PlanRouter(FeedForwardWeights& weights) {
    const MixtureNames& names = names_.mixture;
    const int num_experts = spec_.mixture.rule.num_experts;
    WeightSource router = {.cols = hidden_.size};
    ABSL_ASSIGN_OR_RETURN(router.parts.emplace_back(),
                          GetPlain(names.router, num_experts, hidden_.size));
    if (!names.shared_gate.empty()) {
      ABSL_ASSIGN_OR_RETURN(router.parts.emplace_back(),
                            GetPlain(names.shared_gate, 1, hidden_.size));
    }
    plan_.AddPlainMatrix(std::move(router), weights.router);
    if (names.router_bias.empty()) return absl::OkStatus();
    return plan_.AddVector(Stack({prefix_ + names.router_bias}, {Whole(num_experts)}), "", 0,
                           weights.router_bias);
  }

  Axis QueryHeads(int head_dim) const {
    return Heads(spec_.num_heads, shard_.query_heads, head_dim);
  }

  std::vector<ModuleRows> Modules(Projection projection, const std::vector<Axis>& outputs) const {
    return Stack(ModulesOf(names_, layer_, projection), outputs);
  }

  absl::StatusOr<WeightPart> GetPlain(std::string_view name, int rows, int cols,
                                      int num_slabs = 0) const {
    const std::string module = absl::StrCat(prefix_, name);
    const MatrixShape shape = {
        .rows = rows, .cols = cols, .stays_plain = true, .num_slabs = num_slabs};
    ABSL_ASSIGN_OR_RETURN(WeightPart part, origin_.checkpoint.GetMatrix(module, shape));
    if (part.quantized == nullptr || part.quantized->encoding() != kE8pEncoding) return part;
    return absl::UnimplementedError(
        absl::StrCat(module, " cannot be E8P, since it is run decoded"));
  }

  absl::Status Linear(const std::vector<ModuleRows>& modules, Axis inputs, LinearKind kind,
                      LinearWeights& weights) {
    kind.transposed = names_.transposed;
    return plan_.AddLinear(modules, inputs, kind, weights);
  }

  absl::Status Norm(const std::string& name, int size, NormWeights& weights) {
    return name.empty() ? absl::OkStatus() : PlanNorm(spec_, prefix_ + name, size, plan_, weights);
  }

  const WeightOrigin& origin_;
  const ModelSpec& spec_;
  const TensorNames& names_;
  const Shard& shard_;
  const int layer_;
  const std::string prefix_;
  const Axis hidden_;
  WeightPlan& plan_;
};

// Each expert's three matrices.
struct ExpertParts {
  std::vector<WeightPart> gates;
  std::vector<WeightPart> ups;
  std::vector<WeightPart> downs;
};

absl::StatusOr<ExpertParts> FindSeparateExperts(const WeightOrigin& origin, int layer, Range run) {
  const MatrixShape up = {origin.spec.mixture.expert_width, origin.spec.hidden_size};
  const MatrixShape down = {up.cols, up.rows};
  const Checkpoint& checkpoint = origin.checkpoint;
  ExpertParts parts;
  for (int expert = run.first; expert < run.end(); ++expert) {
    const auto ups = ModulesOf(origin.names, layer, Projection::kExpertUp, expert);
    const auto downs = ModulesOf(origin.names, layer, Projection::kExpertDown, expert);
    ABSL_ASSIGN_OR_RETURN(parts.gates.emplace_back(), checkpoint.GetMatrix(ups[0], up));
    ABSL_ASSIGN_OR_RETURN(parts.ups.emplace_back(), checkpoint.GetMatrix(ups[1], up));
    ABSL_ASSIGN_OR_RETURN(parts.downs.emplace_back(), checkpoint.GetMatrix(downs[0], down));
  }
  return parts;
}

absl::StatusOr<ExpertParts> FindStackedExperts(const WeightOrigin& origin, std::string_view experts,
                                               Range run) {
  const int count = origin.spec.mixture.rule.num_experts;
  const int width = origin.spec.mixture.expert_width;
  const int hidden = origin.spec.hidden_size;
  const auto get = [&](std::string_view suffix, int rows, int cols) {
    return origin.checkpoint.GetMatrix(absl::StrCat(experts, suffix),
                                       {.rows = count * rows, .cols = cols, .num_slabs = count});
  };
  ABSL_ASSIGN_OR_RETURN(const WeightPart up, get(kStackedUp, 2 * width, hidden));
  ABSL_ASSIGN_OR_RETURN(const WeightPart down, get(kStackedDown, hidden, width));
  ExpertParts parts;
  for (int expert = run.first; expert < run.end(); ++expert) {
    parts.gates.push_back(Slice(up, hidden, {2 * expert * width, width}, {0, hidden}));
    parts.ups.push_back(Slice(up, hidden, {(2 * expert + 1) * width, width}, {0, hidden}));
    parts.downs.push_back(Slice(down, width, {expert * hidden, hidden}, {0, width}));
  }
  return parts;
}

}  // namespace

absl::Status PlanLayer(const WeightOrigin& origin, int layer, WeightPlan& plan,
                       LayerWeights& weights) {
  LayerPlanner planner(origin, layer, plan);
  ABSL_RETURN_IF_ERROR(planner.PlanMixer(weights.mixer));
  return planner.PlanFeedForward(weights.feed_forward);
}

absl::Status PlanExperts(const WeightOrigin& origin, int layer, Range run, WeightPlan& plan,
                         ExpertWeights& weights) {
  if (run.count == 0 || !origin.spec.layers[layer].has_experts) return absl::OkStatus();
  const std::string experts = LayerPrefix(origin.names, layer) + origin.names.mixture.experts;
  const std::string stack = absl::StrCat(experts, kStackedUp);
  const bool is_stacked = origin.checkpoint.Contains(stack) || origin.checkpoint.HasMatrix(stack);
  ABSL_ASSIGN_OR_RETURN(ExpertParts parts, is_stacked ? FindStackedExperts(origin, experts, run)
                                                      : FindSeparateExperts(origin, layer, run));
  weights.first = run.first;
  weights.count = run.count;
  parts.gates.insert(parts.gates.end(), parts.ups.begin(), parts.ups.end());
  plan.AddMatrix({.parts = std::move(parts.gates),
                  .cols = origin.spec.hidden_size,
                  .gated = true,
                  .num_experts = run.count},
                 weights.up);
  plan.AddMatrix({.parts = std::move(parts.downs),
                  .cols = origin.spec.mixture.expert_width,
                  .num_experts = run.count},
                 weights.down);
  return absl::OkStatus();
}

absl::Status PlanNorm(const ModelSpec& spec, const std::string& name, int size, WeightPlan& plan,
                      NormWeights& weights) {
  const std::vector<ModuleRows> module = Stack({name}, {Whole(size)});
  ABSL_RETURN_IF_ERROR(plan.AddVector(module, ".weight", spec.gain_offset, weights.gain));
  if (spec.norm != NormKind::kLayer) return absl::OkStatus();
  return plan.AddVector(module, ".bias", 0, weights.bias);
}

}  // namespace baton
