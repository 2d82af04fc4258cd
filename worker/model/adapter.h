// LoRA adapters, laid out as the device's slots hold them. Safe from any thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/adapter_ops.h"
#include "kernels/tensor.h"
#include "worker/model/model_spec.h"
#include "worker/model/modules.h"

namespace baton {

// Those that an adapter can change.
inline constexpr std::array kProjections = {Projection::kQkv, Projection::kAttentionOutput,
                                            Projection::kUp, Projection::kDown};

// For AdaptArgs::site.
constexpr int SiteIndex(int layer, Projection projection) {
  return layer * static_cast<int>(kProjections.size()) + static_cast<int>(projection);
}

struct ProjectionShape {
  int inputs = 0;
  int num_parts = 0;
  std::array<int, kMaxAdapterParts> outputs = {};
};

ProjectionShape ShapeOf(const ModelSpec& spec, Projection projection);

// The sites at the start of a slot, and the whole of one that can hold any adapter of `max_rank`.
size_t SlotHeaderBytes(const ModelSpec& spec);
size_t SlotBytes(const ModelSpec& spec, DType dtype, int max_rank);

struct Adapter {
  std::string digest;
  int rank = 0;  // The highest of its modules.
  // For each rank of the group, the bytes that go at the start of a slot.
  std::vector<std::string> images;
};

// What an adapter must fit.
struct AdapterTarget {
  ModelSpec spec;  // The whole model's.
  int group_size = 1;
  DType dtype = DType::kF32;  // Of activations.
  int max_rank = 0;
};

// Reads a PEFT folder. Errors name the setting or the module at fault.
absl::StatusOr<std::shared_ptr<const Adapter>> LoadAdapter(const std::filesystem::path& folder,
                                                           const AdapterTarget& target);

}  // namespace baton
