#include "worker/model/adapter.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/float16.h"
#include "worker/checkpoint/peft_adapter.h"
#include "worker/model/shard.h"

namespace baton {
namespace {

using Module = PeftAdapter::Module;

constexpr size_t kAlignment = 256;

// One part of a projection. A module that the model has stacked serves several.
struct Part {
  const Module* module = nullptr;  // Null if the adapter leaves it alone.
  int first_output = 0;            // In the module.
};
using Parts = std::array<Part, kMaxAdapterParts>;

bool CanAdapt(const ModelSpec& spec, int layer, Projection projection) {
  if (projection == Projection::kQkv) return !spec.is_latent();
  return projection == Projection::kAttentionOutput || !spec.layers[layer].has_experts;
}

// What the adapter has before the layers' names.
std::string FindPrefix(const PeftAdapter& peft, const TensorNames& names) {
  std::vector<std::string> prefixes = names.other_prefixes;
  prefixes.push_back(names.base_prefix);
  for (const std::string& prefix : prefixes) {
    const auto has_it = [&](const auto& module) { return module.first.starts_with(prefix); };
    if (std::ranges::any_of(peft.modules, has_it)) return prefix;
  }
  return "";
}

int NumOutputs(const ProjectionShape& shape) {
  return std::reduce(shape.outputs.begin(), shape.outputs.end());
}

size_t ABytes(const ProjectionShape& shape, DType dtype, int rank) {
  return RoundUp(SizeOf(dtype) * shape.num_parts * rank * shape.inputs, kAlignment);
}

size_t BBytes(const ProjectionShape& shape, DType dtype, int rank) {
  return RoundUp(SizeOf(dtype) * NumOutputs(shape) * rank, kAlignment);
}

// By site. Every module of the adapter must be among them.
absl::StatusOr<std::vector<Parts>> FindParts(const PeftAdapter& peft, const ModelSpec& spec) {
  TensorNames names = spec.names;
  names.base_prefix = FindPrefix(peft, names);
  std::vector<Parts> sites;
  std::set<const Module*> used;
  for (int layer = 0; layer < spec.num_layers(); ++layer) {
    for (const Projection projection : kProjections) {
      const ProjectionShape shape = ShapeOf(spec, projection);
      const std::vector<std::string> modules = ModulesOf(names, layer, projection);
      const bool is_stacked = std::ssize(modules) < shape.num_parts;
      Parts& parts = sites.emplace_back();
      if (!CanAdapt(spec, layer, projection)) continue;
      for (int i = 0, first = 0; i < shape.num_parts; first += shape.outputs[i++]) {
        const auto found = peft.modules.find(modules[is_stacked ? 0 : i]);
        if (found == peft.modules.end()) continue;
        const Module& module = found->second;
        const int outputs = is_stacked ? NumOutputs(shape) : shape.outputs[i];
        if (module.inputs != shape.inputs || module.b.rows != outputs) {
          return absl::InvalidArgumentError(absl::StrCat(
              found->first, " adapts a matrix of ", module.b.rows, " x ", module.inputs,
              ", but the model's is ", outputs, " x ", shape.inputs, "; is it for another model?"));
        }
        parts[i] = {&module, is_stacked ? first : 0};
        used.insert(&module);
      }
    }
  }
  for (const auto& [name, module] : peft.modules) {
    if (used.contains(&module)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        name, " cannot be adapted: only the attention and feed-forward matrices of the model's ",
        spec.num_layers(), " layers can", spec.has_experts() ? ", and no router or expert" : "",
        spec.is_latent() ? "; of latent attention, only the output" : ""));
  }
  return sites;
}

// Writes one rank's image. Where the ranks divide a projection's outputs, each has all of A and its
// rows of B. Where they divide its inputs, each has its columns of A and all of B, and the sum over
// the ranks is the whole.
class ImageWriter {
 public:
  ImageWriter(const AdapterTarget& target, const Shard& shard)
      : spec_(LocalSpec(target.spec, shard)),
        shard_(shard),
        dtype_(target.dtype),
        qkv_order_(QkvRowOrder(target.spec)) {}

  absl::StatusOr<std::string> Write(const std::vector<Parts>& sites) && {
    std::vector<AdapterSite> header(sites.size());
    size_t size = SlotHeaderBytes(spec_);
    for (size_t i = 0; i < sites.size(); ++i) {
      int rank = 0;
      for (const Part& part : sites[i]) {
        if (part.module != nullptr) rank = std::max(rank, part.module->rank());
      }
      rank = RoundUp(rank, kAdapterRankStep);
      const ProjectionShape shape = ShapeOf(spec_, kProjections[i % kProjections.size()]);
      header[i].rank = rank;
      header[i].a_offset = std::exchange(size, size + ABytes(shape, dtype_, rank));
      header[i].b_offset = std::exchange(size, size + BBytes(shape, dtype_, rank));
    }
    image_.resize(size);
    std::memcpy(image_.data(), header.data(), header.size() * sizeof(AdapterSite));
    for (size_t i = 0; i < sites.size(); ++i) {
      WriteSite(kProjections[i % kProjections.size()], sites[i], header[i]);
    }
    if (is_finite_) return std::move(image_);
    return absl::InvalidArgumentError(
        absl::StrCat("the adapter has values that are not finite in ", NameOf(dtype_)));
  }

 private:
  void WriteSite(Projection projection, const Parts& parts, const AdapterSite& site) {
    const ProjectionShape shape = ShapeOf(spec_, projection);
    const int first_query = shard_.query_heads.first * spec_.value_dim();
    const int first_inner = shard_.feed_forward.first;
    int first_input = 0;
    std::array<int, kMaxAdapterParts> first_outputs = {};
    if (projection == Projection::kQkv) {
      first_outputs.fill(shard_.kv_heads.first * spec_.head_dim);
      first_outputs[0] = first_query;
    } else if (projection == Projection::kUp) {
      first_outputs.fill(first_inner);
    } else {
      first_input = projection == Projection::kDown ? first_inner : first_query;
    }
    const size_t element = SizeOf(dtype_);
    for (int i = 0, row = 0; i < shape.num_parts; row += shape.outputs[i++]) {
      const Module* module = parts[i].module;
      if (module == nullptr) continue;
      Copy(module->a, {0, module->rank()}, {first_input, shape.inputs}, 1,
           site.a_offset + element * i * site.rank * shape.inputs, shape.inputs);
      const bool is_reordered = projection == Projection::kQkv && !qkv_order_.empty();
      for (int output = 0; output < shape.outputs[i]; ++output) {
        const int source = parts[i].first_output + first_outputs[i] + output;
        Copy(module->b, {is_reordered ? qkv_order_[source] : source, 1}, {0, module->rank()},
             module->scale, site.b_offset + element * (row + output) * site.rank, site.rank);
      }
    }
  }

  void Copy(const WeightPart& from, Range rows, Range cols, float scale, size_t offset,
            int64_t stride) {
    const float limit = dtype_ == DType::kF16 ? 65504.0F : 3e38F;
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t first = (rows.first + row) * from.row_stride + cols.first;
      for (int col = 0; col < cols.count; ++col) {
        const float value = scale * LoadElement(from.data, from.dtype, first + col);
        is_finite_ &= std::abs(value) <= limit;
        StoreElement(image_.data() + offset, dtype_, row * stride + col, value);
      }
    }
  }

  const ModelSpec spec_;
  const Shard shard_;
  const DType dtype_;
  const std::vector<int> qkv_order_;
  std::string image_;
  bool is_finite_ = true;
};

}  // namespace

ProjectionShape ShapeOf(const ModelSpec& spec, Projection projection) {
  const int hidden = spec.hidden_size;
  const int inner = spec.intermediate_size;
  if (projection == Projection::kQkv) {
    if (spec.is_latent()) return {hidden, 1, {spec.qkv_size()}};
    return {hidden, 3, {spec.query_size(), spec.kv_size(), spec.kv_size()}};
  }
  if (projection == Projection::kAttentionOutput) return {spec.attended_size(), 1, {hidden}};
  if (projection == Projection::kUp) {
    return {hidden, spec.gated() ? 2 : 1, {inner, spec.gated() ? inner : 0}};
  }
  return {inner, 1, {hidden}};
}

size_t SlotHeaderBytes(const ModelSpec& spec) {
  return RoundUp(sizeof(AdapterSite) * kProjections.size() * spec.num_layers(), kAlignment);
}

size_t SlotBytes(const ModelSpec& spec, DType dtype, int max_rank) {
  size_t layer_bytes = 0;
  for (const Projection projection : kProjections) {
    const ProjectionShape shape = ShapeOf(spec, projection);
    layer_bytes += ABytes(shape, dtype, max_rank) + BBytes(shape, dtype, max_rank);
  }
  return SlotHeaderBytes(spec) + spec.num_layers() * layer_bytes;
}

absl::StatusOr<std::shared_ptr<const Adapter>> LoadAdapter(const std::filesystem::path& folder,
                                                           const AdapterTarget& target) {
  ABSL_ASSIGN_OR_RETURN(const PeftAdapter peft, ReadPeftAdapter(folder));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Parts> sites, FindParts(peft, target.spec));
  Adapter adapter = {.digest = peft.digest};
  for (const auto& [name, module] : peft.modules)
    adapter.rank = std::max(adapter.rank, module.rank());
  if (adapter.rank > target.max_rank) {
    return absl::InvalidArgumentError(absl::StrCat("the adapter has rank ", adapter.rank,
                                                   ", but --max-lora-rank is ", target.max_rank));
  }
  for (int rank = 0; rank < target.group_size; ++rank) {
    ABSL_ASSIGN_OR_RETURN(const Shard shard, PlanShard(target.spec, rank, target.group_size));
    ABSL_ASSIGN_OR_RETURN(adapter.images.emplace_back(), ImageWriter(target, shard).Write(sites));
  }
  return std::make_shared<const Adapter>(std::move(adapter));
}

}  // namespace baton
