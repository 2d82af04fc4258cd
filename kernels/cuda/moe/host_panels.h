// Experts that the CPU back end holds, as the GPU reads them over PCIe for a long prompt. Keeping a
// copy in the GPU's own layout would double their host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cpu/quantized_panels.h"
#include "kernels/cuda/stream.h"

namespace baton::cuda {

// One matrix of every expert, laid out as cpu/panels.h or cpu/quantized_panels.h says.
struct HostPanels {
  const char* first = nullptr;
  int64_t expert_bytes = 0;  // From one expert's panels to the next's.
  int64_t panel_bytes = 0;
  int num_panels = 0;  // Of an expert.
  cpu::PanelFormat format;
  bool is_plain = false;  // Its panels have only their numbers, of type format.code.
  bool is_gated = false;  // Only if plain: a panel has both gates and the rows that they gate.
};

struct HostWeight {
  std::span<const std::byte> memory;
  std::vector<HostPanels> matrices;  // One; or the gates, and then the rows that they gate.
};

// Refuses a weight whose experts are not all laid out alike, with their columns in order.
absl::StatusOr<HostWeight> DescribeHostWeight(const Weight& weight, bool gated, int num_experts);

// Fills `out` with these experts' rows of the matrix. The memory must be pinned.
void LaunchWidenPanels(const Stream& stream, const Matrix& out, const HostPanels& panels,
                       Range experts);

}  // namespace baton::cuda
