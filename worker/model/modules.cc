#include "worker/model/modules.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace baton {
namespace {

std::vector<std::string> LocalNames(const TensorNames& names, Projection projection) {
  switch (projection) {
    case Projection::kQkv:
      return names.qkv;
    case Projection::kAttentionOutput:
      return {names.attention_output};
    case Projection::kUp:
      return names.up;
    case Projection::kDown:
      return {names.down};
    case Projection::kQueryDown:
      return {names.query_down};
    case Projection::kQueryUp:
      return {names.query_up};
    case Projection::kSharedUp:
    case Projection::kExpertUp:
      return names.mixture.up;
    case Projection::kSharedDown:
    case Projection::kExpertDown:
      break;
  }
  return {names.mixture.down};
}

}  // namespace

TensorNames NamesIn(const ModelSpec& spec, const Checkpoint& checkpoint) {
  TensorNames names = spec.names;
  std::vector<std::string> prefixes = names.other_prefixes;
  prefixes.emplace_back();
  const auto found = std::ranges::find_if(prefixes, [&](const std::string& prefix) {
    return checkpoint.Contains(
        absl::StrCat(prefix, names.layers, ".0.", names.attention_norm, ".weight"));
  });
  if (found != prefixes.end()) names.base_prefix = *found;
  if (!names.other_output.empty() && checkpoint.HasMatrix(names.other_output)) {
    names.output = names.other_output;
  }
  if (names.other_mixture &&
      checkpoint.HasMatrix(LayerPrefix(names, 0) + names.other_mixture->router)) {
    names.mixture = *names.other_mixture;
  }
  return names;
}

std::string LayerPrefix(const TensorNames& names, int layer) {
  return absl::StrCat(names.base_prefix, names.layers, ".", layer, ".");
}

std::vector<std::string> ModulesOf(const TensorNames& names, int layer, Projection projection,
                                   int expert) {
  std::string prefix = LayerPrefix(names, layer);
  if (projection == Projection::kSharedUp || projection == Projection::kSharedDown) {
    absl::StrAppend(&prefix, names.mixture.shared_expert, ".");
  } else if (projection == Projection::kExpertUp || projection == Projection::kExpertDown) {
    absl::StrAppend(&prefix, names.mixture.experts, ".", expert, ".");
  }
  std::vector<std::string> modules = LocalNames(names, projection);
  for (std::string& module : modules) module.insert(0, prefix);
  return modules;
}

std::vector<int> QkvRowOrder(const ModelSpec& spec) {
  std::vector<int> order;
  if (!spec.names.qkv_by_head) return order;
  for (int kind = 0; kind < 3; ++kind) {
    for (int row = 0; row < spec.query_size(); ++row) {
      order.push_back((3 * (row / spec.head_dim) + kind) * spec.head_dim + row % spec.head_dim);
    }
  }
  return order;
}

}  // namespace baton
