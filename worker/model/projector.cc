#include "worker/model/projector.h"

#include <algorithm>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "worker/model/adapter.h"

namespace baton {

absl::Status Projector::Allocate(Arena& arena) {
  if (!has_adapters()) return absl::OkStatus();
  adapt_.max_rank = limits_.max_adapter_rank;
  adapt_.slot_bytes = SlotBytes(spec_, backend_.activation_dtype(), adapt_.max_rank);
  ABSL_ASSIGN_OR_RETURN(slots_, arena.Array<std::byte>(limits_.max_adapters * adapt_.slot_bytes));
  adapt_.slots = slots_;
  // The warm-up runs on the first slot.
  backend_.Zero(slots_, SlotHeaderBytes(spec_));

  const int num_tiles = limits_.MaxAdapterTiles(limits_.max_num_tokens);
  size_t scratch_bytes = 0;
  for (const Projection projection : kProjections) {
    const ProjectionShape shape = ShapeOf(spec_, projection);
    scratch_bytes = std::max(scratch_bytes, AdaptScratchBytes(num_tiles, shape.num_parts,
                                                              adapt_.max_rank, shape.inputs));
  }
  ABSL_ASSIGN_OR_RETURN(adapt_.scratch, arena.Array<float>(scratch_bytes / sizeof(float)));
  return absl::OkStatus();
}

void Projector::FillSlot(int slot, std::string_view image) {
  CHECK(slot >= 0 && slot < limits_.max_adapters && image.size() <= adapt_.slot_bytes);
  backend_.CopyToDevice(slots_ + slot * adapt_.slot_bytes, image.data(), image.size());
}

Weight Projector::ReaderOf(const LinearWeights& linear) const {
  return keeps_inputs() ? Weight() : linear.weight;
}

void Projector::Project(int layer, Projection projection, LinearArgs args) {
  Show({projection, args.in});
  if (keeps_inputs()) args.in_is_prepared = false;
  backend_.Linear(args);
  if (adapt_.tiles.count == 0 || std::ranges::count(kProjections, projection) == 0) return;
  adapt_.out = args.out;
  adapt_.in = args.in;
  adapt_.part_cols = ShapeOf(spec_, projection).outputs;
  adapt_.site = SiteIndex(layer, projection);
  backend_.Adapt(adapt_);
}

void Projector::Show(const ProjectionInput& input) const {
  if (observer_ != nullptr) observer_(input);
}

}  // namespace baton
