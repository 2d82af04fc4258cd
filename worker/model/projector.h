// Runs a layer's Linears, with what adapters add to them, and shows their inputs to an observer.
//
// Called by the thread that drives its back end.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/mixture_ops.h"
#include "worker/model/arena.h"
#include "worker/model/modules.h"
#include "worker/model/shapes.h"
#include "worker/model/weight_plan.h"

namespace baton {

struct ProjectionInput {
  Projection projection = Projection::kQkv;
  Matrix in;      // A row for each token, of the activation type.
  Routes routes;  // Only for kExpertUp.
};

// It is called when the ops that write the input have been enqueued, and the projection has not. So
// it may enqueue ops or copies that read the input, and may wait for the stream. kExpertDown is
// never shown, since its input lies inside an op.
using ProjectionObserver = std::function<void(const ProjectionInput&)>;

inline LinearArgs LinearOf(const Matrix& out, const Matrix& in, const LinearWeights& linear) {
  return {.out = out, .in = in, .weight = linear.weight, .bias = linear.bias};
}

// For an input that was written with Projector::ReaderOf(linear) as its reader.
inline LinearArgs PreparedLinear(const Matrix& out, const Matrix& in, const LinearWeights& linear) {
  LinearArgs args = LinearOf(out, in, linear);
  args.in_is_prepared = true;
  return args;
}

class Projector {
 public:
  // The references must outlive it.
  Projector(const ModelSpec& spec, Backend& backend, const DecoderLimits& limits)
      : spec_(spec), backend_(backend), limits_(limits) {}

  absl::Status Allocate(Arena& arena);

  bool has_adapters() const { return limits_.max_adapters > 0; }
  // Enqueues the copy of this rank's image of an adapter.
  void FillSlot(int slot, std::string_view image);

  // Both hold for the projections that follow.
  void set_tiles(AdapterTiles tiles) { adapt_.tiles = tiles; }
  void set_observer(ProjectionObserver observer) { observer_ = std::move(observer); }

  // For the op that writes a projection's input.
  Weight ReaderOf(const LinearWeights& linear) const;
  void Project(int layer, Projection projection, LinearArgs args);
  void Show(const ProjectionInput& input) const;

 private:
  // Adapters and observers need an input as it is, and not only as the weight's kernel wants it.
  bool keeps_inputs() const { return has_adapters() || observer_ != nullptr; }

  const ModelSpec& spec_;
  Backend& backend_;
  const DecoderLimits& limits_;
  ProjectionObserver observer_;
  // What all Adapt ops of the present step have in common.
  AdaptArgs adapt_;
  std::byte* slots_ = nullptr;
};

}  // namespace baton
