// The E8P checkpoints of QuIP-for-all, and of `baton quantize`.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/float16.h"
#include "kernels/formats/e8p_codebook.h"
#include "kernels/formats/e8p_matrix.h"
#include "kernels/formats/rotation.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/importers/importer.h"

namespace baton {
namespace {

absl::StatusOr<std::vector<float>> TakeFloats(ModuleTensors& tensors, std::string_view suffix,
                                              const TensorShape& shape) {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* tensor,
                        tensors.Take(suffix, {"F16", "BF16", "F32"}, shape));
  ABSL_RETURN_IF_ERROR(CheckFinite(*tensor));
  const DType dtype = PlainType(*tensor).value_or(DType::kF32);
  std::vector<float> values(tensor->bytes.size() / SizeOf(dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = LoadElement(tensor->bytes.data(), dtype, i);
  }
  return values;
}

absl::StatusOr<E8pSide> TakeSide(const Config& config, ModuleTensors& tensors, int size,
                                 std::string_view scales_suffix, std::string_view mix_suffix) {
  if (size % kE8pWidth != 0) {
    return tensors.Invalid("Qidxs", absl::StrCat("has a side of ", size, ", not a multiple of 8"));
  }
  E8pSide side = {.scales = std::vector<float>(size, 1), .odd_mix = {1}};
  // With merge_suv, some are folded into the neighbouring weights.
  ABSL_ASSIGN_OR_RETURN(const bool may_lack_scales, config.Get<bool>("merge_suv", true));
  if (tensors.Find(scales_suffix) != nullptr || !may_lack_scales) {
    ABSL_ASSIGN_OR_RETURN(side.scales, TakeFloats(tensors, scales_suffix, {size}));
  }
  const int order = OddPart(size);
  if (order == 1) return side;
  ABSL_ASSIGN_OR_RETURN(const bool has_rotations, config.Get<bool>("use_rand", true));
  if (!has_rotations) {
    return config.Unsupported(
        "use_rand",
        absl::StrCat("the width ", size, " of ", tensors.module().name,
                     " then needs a Hadamard table that the checkpoint does not carry"));
  }
  ABSL_ASSIGN_OR_RETURN(side.odd_mix, TakeFloats(tensors, mix_suffix, {order, order}));
  return side;
}

class Quip final : public Importer {
 public:
  absl::Status Check(const Config& config) const override {
    ABSL_ASSIGN_OR_RETURN(const std::string codebook, config.Get<std::string>("codebook"));
    return codebook == "E8P12" ? absl::OkStatus() : config.Unsupported("codebook", "use E8P12");
  }

  absl::StatusOr<std::optional<Scheme>> SchemeOf(const Config& /*config*/,
                                                 const ModuleName& module) const override {
    const std::string_view name = module.name;
    if (module.is_embedding || IsOutputHead(name) || absl::StrContains(name, ".experts.") ||
        name.ends_with("kv_b_proj")) {
      return absl::UnimplementedError(
          "E8P is not supported for embeddings, the output head, experts or latent attention");
    }
    return Scheme{.encoding = kE8pEncoding};
  }

  absl::StatusOr<std::shared_ptr<const QuantizedMatrix>> Import(
      const Config& config, const Scheme& /*scheme*/, ModuleTensors& tensors) const override {
    const int rows = tensors.rows();
    E8pTensors e8p;
    ABSL_ASSIGN_OR_RETURN(e8p.inputs, TakeSide(config, tensors, tensors.cols(), "SU", "had_left"));
    ABSL_ASSIGN_OR_RETURN(e8p.outputs, TakeSide(config, tensors, rows, "SV", "had_right"));
    ABSL_ASSIGN_OR_RETURN(const StoredTensor* codes,
                          tensors.Take("Qidxs", {"I16"}, {rows, tensors.cols() / kE8pWidth}));
    e8p.codes = codes->bytes.data();
    ABSL_ASSIGN_OR_RETURN(const bool per_row, config.Get<bool>("per_channel", false));
    ABSL_ASSIGN_OR_RETURN(e8p.row_scales, TakeFloats(tensors, "Wscale", {per_row ? rows : 1}));
    e8p.row_scales.resize(rows, e8p.row_scales.front());
    tensors.Skip("weight");  // A placeholder.
    return std::make_shared<E8pMatrix>(std::move(e8p));
  }
};

}  // namespace

const Importer& QuipImporter() {
  static constexpr Quip kImporter;
  return kImporter;
}

}  // namespace baton
