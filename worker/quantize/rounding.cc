#include "worker/quantize/rounding.h"

#include <algorithm>
#include <cstdint>

#include "absl/status/status_macros.h"

namespace baton {
namespace {

// No clipping comes first. Integers have a zero point, so their two ends are clipped apart.
std::vector<Clip> ClipsToTry(NumberFormat format) {
  std::vector<Clip> clips;
  if (format != NumberFormat::kInt4) {
    for (int step = 0; step < 10; ++step) {
      const float part = 1 - 0.05F * static_cast<float>(step);
      clips.push_back({part, part});
    }
    return clips;
  }
  constexpr float kParts[] = {1, 0.95F, 0.9F, 0.85F, 0.78F, 0.7F, 0.58F};
  for (const float low : kParts) {
    for (const float high : kParts) clips.push_back({low, high});
  }
  return clips;
}

// Attention multiplies queries by keys, so their own errors say little about its output's.
bool MayClip(const Site& site, const Module& module) {
  if (site.projection == Projection::kQueryDown || site.projection == Projection::kQueryUp) {
    return false;
  }
  return site.projection != Projection::kQkv ||
         (site.modules.size() == 3 && &module == &site.modules.back());
}

// For each group, the clip with the least error in that group's term of the output. `args` has room
// for the errors.
absl::StatusOr<const Clip*> SearchClips(RoundArgs args, const View& gram, Workbench& bench) {
  const View& weights = args.weights;
  const int size = args.rounding.group_size;
  const int groups = weights.cols / size;
  ABSL_ASSIGN_OR_RETURN(Clip * clips, bench.Array<Clip>(int64_t{weights.rows} * groups));
  Workbench scratch(bench.device());
  ABSL_ASSIGN_OR_RETURN(const View product, scratch.Empty(weights.rows, weights.cols));
  ABSL_ASSIGN_OR_RETURN(const View losses, scratch.Empty(weights.rows, groups));
  ABSL_ASSIGN_OR_RETURN(const View least, scratch.Empty(weights.rows, groups));
  View errors = weights;
  errors.data = args.errors;
  bool is_first = true;
  for (const Clip clip : ClipsToTry(args.rounding.format)) {
    args.clip = clip;
    bench.Run(args);
    bench.Multiply({.out = product.Cols(0, size),
                    .left = errors.Cols(0, size),
                    .right = gram.Rows(0, size).Cols(0, size),
                    .approximate = true,
                    .count = groups,
                    .out_step = size,
                    .left_step = size,
                    .right_step = gram.Index(size, size)});
    bench.Run(DotArgs{losses, errors, product});
    bench.Run(KeepLeastArgs{least.floats(), clips, losses.floats(), clip, losses.size(), is_first});
    is_first = false;
  }
  return clips;
}

absl::StatusOr<std::vector<uint32_t>> Pack(PackArgs args, Device& device) {
  Workbench bench(device);
  const int64_t count = int64_t{args.rows} * args.cols / 8;
  ABSL_ASSIGN_OR_RETURN(args.out, bench.Array<uint32_t>(count));
  bench.Run(args);
  return bench.Read(args.out, count);
}

// All of its tensors have the rows last.
absl::Status WriteAwq(const Module& module, const RoundArgs& rounded, Workbench& bench,
                      ModelWriter& writer) {
  const int rows = module.rows();
  const int groups = module.cols / rounded.rounding.group_size;
  PackArgs pack = {nullptr,
                   rounded.codes,
                   module.cols,
                   rows,
                   /*transposed=*/true,
                   /*evens_first=*/true};
  ABSL_ASSIGN_OR_RETURN(const std::vector<uint32_t> codes, Pack(pack, bench.device()));
  ABSL_RETURN_IF_ERROR(writer.Add(module, "qweight", "I32", {module.cols, rows / 8}, codes));
  pack.codes = rounded.extras;
  pack.rows = groups;
  ABSL_ASSIGN_OR_RETURN(const std::vector<uint32_t> zeros, Pack(pack, bench.device()));
  ABSL_RETURN_IF_ERROR(writer.Add(module, "qzeros", "I32", {groups, rows / 8}, zeros));
  ABSL_ASSIGN_OR_RETURN(const View halves, bench.Empty(groups, rows, DType::kF16));
  bench.Run(CopyArgs{halves, View::Of({rounded.steps, DType::kF32, rows, groups}).Transposed()});
  return writer.Add(module, "scales", "F16", {groups, rows},
                    bench.Read(static_cast<uint16_t*>(halves.data), halves.size()));
}

absl::Status WriteFp8(const Module& module, const RoundArgs& rounded, Workbench& bench,
                      ModelWriter& writer) {
  ABSL_RETURN_IF_ERROR(writer.Add(module, "weight", "F8_E4M3", {module.rows(), module.cols},
                                  bench.Read(rounded.codes, module.size())));
  return writer.Add(module, "weight_scale", "F32", {module.rows(), 1},
                    bench.Read(rounded.steps, module.rows()));
}

absl::Status WriteFp4(const Module& module, const RoundArgs& rounded, Workbench& bench,
                      ModelWriter& writer) {
  const int rows = module.rows();
  const int groups = module.cols / rounded.rounding.group_size;
  const bool is_nvfp4 = rounded.rounding.format == NumberFormat::kNvfp4;
  ABSL_ASSIGN_OR_RETURN(const std::vector<uint32_t> codes,
                        Pack({nullptr, rounded.codes, rows, module.cols}, bench.device()));
  ABSL_RETURN_IF_ERROR(writer.Add(module, "weight_packed", "U8", {rows, module.cols / 2}, codes));
  ABSL_RETURN_IF_ERROR(writer.Add(module, "weight_scale", is_nvfp4 ? "F8_E4M3" : "U8",
                                  {rows, groups},
                                  bench.Read(rounded.extras, int64_t{rows} * groups)));
  if (!is_nvfp4) return absl::OkStatus();
  return writer.Add(module, "weight_global_scale", "F32", {1},
                    std::vector{rounded.rounding.global_scale});
}

absl::Status RoundModule(const Module& module, RoundArgs args, const View& gram, bool clips,
                         Device& device, ModelWriter& writer) {
  Workbench bench(device);
  ABSL_ASSIGN_OR_RETURN(const View errors, bench.Empty(module.rows(), module.cols));
  args.errors = errors.floats();
  if (clips) {
    ABSL_ASSIGN_OR_RETURN(args.clips, SearchClips(args, gram, bench));
  }
  const int64_t num_groups = module.size() / args.rounding.group_size;
  ABSL_ASSIGN_OR_RETURN(args.codes, bench.Array<uint8_t>(module.size()));
  ABSL_ASSIGN_OR_RETURN(args.steps, bench.Array<float>(num_groups));
  ABSL_ASSIGN_OR_RETURN(args.extras, bench.Array<uint8_t>(num_groups));
  bench.Run(args);

  const NumberFormat format = args.rounding.format;
  const auto write = format == NumberFormat::kInt4  ? WriteAwq
                     : format == NumberFormat::kFp8 ? WriteFp8
                                                    : WriteFp4;
  ABSL_RETURN_IF_ERROR(write(module, args, bench, writer));
  ABSL_ASSIGN_OR_RETURN(const Energy lost, bench.Measure(errors, gram));
  ABSL_ASSIGN_OR_RETURN(const Energy whole, bench.Measure(args.weights, gram));
  return writer.EndModule(module, lost.Over(whole));
}

}  // namespace

absl::StatusOr<Rounding> FitRounding(Rounding rounding, std::span<const View> matrices,
                                     const float* col_scales, Device& device) {
  if (rounding.group_size == 0) rounding.group_size = matrices.front().cols;
  if (rounding.format != NumberFormat::kNvfp4) return rounding;
  float peak = 0;
  for (const View& matrix : matrices) {
    Workbench bench(device);
    ABSL_ASSIGN_OR_RETURN(float* peaks, bench.Array<float>(matrix.rows));
    bench.Run(PeaksArgs{peaks, matrix, col_scales});
    peak = std::max(peak, std::ranges::max(bench.Read(peaks, matrix.rows)));
  }
  rounding.global_scale = Nvfp4GlobalScale(rounding.rule, peak);
  return rounding;
}

absl::Status RoundSite(const Site& site, const Rounding& rounding, const Adjustments& adjustments,
                       Device& device, ModelWriter& writer) {
  Workbench bench(device);
  std::vector<View> matrices;
  for (const Module& module : site.modules) {
    const auto row_scales = adjustments.row_scales.find(module.name);
    ABSL_ASSIGN_OR_RETURN(
        matrices.emplace_back(),
        bench.Upload(module.part, module.cols,
                     row_scales == adjustments.row_scales.end() ? std::vector<float>()
                                                                : row_scales->second));
  }
  RoundArgs args = {.col_scales = adjustments.col_scales};
  ABSL_ASSIGN_OR_RETURN(args.rounding, FitRounding(rounding, matrices, args.col_scales, device));
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Module& module = site.modules[i];
    args.weights = matrices[i];
    const bool clips = adjustments.gram.data != nullptr && MayClip(site, module);
    ABSL_RETURN_IF_ERROR(RoundModule(module, args, adjustments.gram, clips, device, writer));
  }
  return absl::OkStatus();
}

}  // namespace baton
