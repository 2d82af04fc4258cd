#include "kernels/cuda/moe/host_panels.h"

#include <algorithm>

namespace baton::cuda {
namespace {

HostWeight DescribePlain(const Weight& weight, bool gated, int num_experts) {
  const cpu::Number half = weight.dtype == DType::kF16 ? cpu::Number::kF16 : cpu::Number::kBF16;
  HostPanels panels = {
      .first = static_cast<const char*>(weight.data),
      .panel_bytes = static_cast<int64_t>(cpu::kPanelRows * SizeOf(weight.dtype) * weight.cols),
      .num_panels = cpu::NumPanels(weight) / num_experts,
      .format = {.widened = true, .code = weight.dtype == DType::kF32 ? cpu::Number::kF32 : half},
      .is_plain = true,
      .is_gated = gated};
  panels.expert_bytes = panels.num_panels * panels.panel_bytes;
  return {{static_cast<const std::byte*>(weight.data),
           static_cast<size_t>(num_experts * panels.expert_bytes)},
          {panels}};
}

}  // namespace

absl::StatusOr<HostWeight> DescribeHostWeight(const Weight& weight, bool gated, int num_experts) {
  if (weight.layout == nullptr) return DescribePlain(weight, gated, num_experts);
  const cpu::QuantizedLayout& layout = cpu::LayoutOf(weight);
  const int num_sides = gated ? 2 : 1;
  const int num_panels = weight.rows / num_sides / num_experts / cpu::kPanelRows;
  const auto* data = static_cast<const char*>(weight.data);

  HostWeight host;
  size_t size = 0;
  for (int side = 0; side < num_sides; ++side) {
    const cpu::PanelRun& model = layout.sections[0].runs[side];
    std::vector<int64_t> starts;
    bool is_regular = true;
    for (const cpu::Section& section : layout.sections) {
      const cpu::PanelRun& run = section.runs[side];
      is_regular &= run.format == model.format && layout.inputs[run.input].sources.empty();
      for (int panel = 0; panel < section.num_panels(); panel += num_panels) {
        starts.push_back(static_cast<int64_t>(run.start + panel * run.panel_bytes));
      }
      size = std::max(size, run.start + section.num_panels() * run.panel_bytes);
    }
    const int64_t stride = starts.size() > 1 ? starts[1] - starts[0] : 0;
    const auto is_uneven = [stride](int64_t a, int64_t b) { return b - a != stride; };
    if (!is_regular || std::ssize(starts) != num_experts ||
        std::ranges::adjacent_find(starts, is_uneven) != starts.end()) {
      return absl::InvalidArgumentError(
          "its experts differ in their encodings, or were quantized in activation order");
    }
    host.matrices.push_back({data + starts[0], stride, static_cast<int64_t>(model.panel_bytes),
                             num_panels, model.format});
  }
  host.memory = std::as_bytes(std::span(data, size));
  return host;
}

}  // namespace baton::cuda
