#include "worker/quantize/outline.h"

#include <numeric>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

using enum Projection;

// Rows of a tensor whose last extent is its columns.
Module RowsOf(std::string name, const StoredTensor& tensor, int64_t first, int count) {
  const DType dtype = PlainType(tensor).value_or(DType::kF32);
  const int64_t cols = tensor.shape.back();
  const char* data = tensor.bytes.data() + first * cols * SizeOf(dtype);
  return {std::move(name), {data, dtype, count, cols}, static_cast<int>(cols), &tensor};
}

class Outliner {
 public:
  Outliner(const ModelSpec& spec, const TensorNames& names, const SafetensorsFolder& files,
           int layer)
      : spec_(spec),
        names_(names),
        files_(files),
        layer_(layer),
        prefix_(LayerPrefix(names, layer)) {}

  LayerOutline Outline() && {
    AddAttention();
    InputGroup ups = {.producer = FromLayerNorm(names_.feed_forward_norm)};
    if (spec_.layers[layer_].has_experts) {
      for (int expert = 0; expert < spec_.mixture.rule.num_experts; ++expert) {
        AddFeedForward(MakeSite(kExpertUp, expert), MakeSite(kExpertDown, expert), ups);
      }
      if (spec_.mixture.shared_width > 0) {
        AddFeedForward(MakeSite(kSharedUp), MakeSite(kSharedDown), ups);
      }
      for (const std::string& reader : {names_.mixture.router, names_.mixture.shared_gate}) {
        if (!reader.empty()) ups.producer.plain_readers.push_back(prefix_ + reader);
      }
    } else {
      AddFeedForward(MakeSite(kUp), MakeSite(kDown), ups);
    }
    groups_.push_back(std::move(ups));
    return std::move(groups_);
  }

 private:
  void AddAttention() {
    InputGroup inputs = {{MakeSite(kQkv)}, FromLayerNorm(names_.attention_norm)};
    groups_.push_back(
        {{MakeSite(kAttentionOutput)},
         spec_.is_latent() ? Producer() : FromValues(inputs.sites[0].modules.back())});
    if (spec_.latent.query_rank > 0) {
      inputs.sites.push_back(MakeSite(kQueryDown));
      groups_.push_back({{MakeSite(kQueryUp)}, {.norm = prefix_ + names_.query_norm}});
    }
    groups_.push_back(std::move(inputs));
  }

  // A scale passes through a gate's product and through ReLU, but through no other activation.
  void AddFeedForward(Site up, Site down, InputGroup& ups) {
    Producer producer;
    if (spec_.gated() || spec_.activation == Activation::kRelu) {
      const Module& module = up.modules.back();
      const int width = down.modules[0].cols;
      producer = {.module = module.name, .module_rows = module.rows()};
      producer.row_of_channel.resize(width);
      std::iota(producer.row_of_channel.begin(), producer.row_of_channel.end(),
                module.rows() - width);
    }
    groups_.push_back({{std::move(down)}, std::move(producer)});
    ups.sites.push_back(std::move(up));
  }

  // Not one that attention and the feed-forward share.
  Producer FromLayerNorm(const std::string& name) const {
    if (name.empty() || names_.attention_norm == names_.feed_forward_norm) return {};
    return {.norm = prefix_ + name};
  }

  // The query heads of a group read the same values.
  Producer FromValues(const Module& module) const {
    Producer producer = {.module = module.name, .module_rows = module.rows()};
    const std::vector<int> order = QkvRowOrder(spec_);
    const int group_size = spec_.num_heads / spec_.num_kv_heads;
    for (int channel = 0; channel < spec_.query_size(); ++channel) {
      const int head = channel / spec_.head_dim / group_size;
      const int row =
          module.rows() - spec_.kv_size() + head * spec_.head_dim + channel % spec_.head_dim;
      producer.row_of_channel.push_back(order.empty() ? row : order[row]);
    }
    return producer;
  }

  Site MakeSite(Projection projection, int expert = 0) const {
    Site site = {projection, expert};
    for (std::string& name : ModulesOf(names_, layer_, projection, expert)) {
      const StoredTensor* tensor = files_.Find(name + ".weight");
      site.modules.push_back(tensor == nullptr ? FromStack(std::move(name), site)
                                               : FromTensor(std::move(name), *tensor));
    }
    return site;
  }

  Module FromTensor(std::string name, const StoredTensor& tensor) const {
    Module module = RowsOf(std::move(name), tensor, 0, static_cast<int>(tensor.shape[0]));
    if (names_.transposed) {
      std::swap(module.part.rows, module.cols);
      std::swap(module.part.row_stride, module.part.col_stride);
    }
    return module;
  }

  // The next module of `site`, where transformers 5 has put all the experts into two tensors.
  Module FromStack(std::string name, const Site& site) const {
    const bool is_up = site.projection == kExpertUp;
    const StoredTensor* stack = files_.Find(
        absl::StrCat(prefix_, names_.mixture.experts, is_up ? ".gate_up_proj" : ".down_proj"));
    CHECK(stack != nullptr) << name;
    const int rows = is_up ? spec_.mixture.expert_width : spec_.hidden_size;
    return RowsOf(std::move(name), *stack,
                  site.expert * stack->shape[1] + std::ssize(site.modules) * rows, rows);
  }

  const ModelSpec& spec_;
  const TensorNames& names_;
  const SafetensorsFolder& files_;
  const int layer_;
  const std::string prefix_;
  LayerOutline groups_;
};

}  // namespace

LayerOutline OutlineLayer(const ModelSpec& spec, const TensorNames& names,
                          const SafetensorsFolder& files, int layer) {
  return Outliner(spec, names, files, layer).Outline();
}

const Site* FindSite(const LayerOutline& outline, Projection projection, int expert) {
  for (const InputGroup& group : outline) {
    for (const Site& site : group.sites) {
      if (site.projection == projection && site.expert == expert) return &site;
    }
  }
  return nullptr;
}

}  // namespace baton
