// The kernels of a mixture-of-experts layer, in the order that they run.
//
// Route r is choice r % top_k of token r / top_k. Each route has a row of its own in the matrices
// between the kernels, so a result does not depend on how routes were grouped.
#pragma once

#include <cstdint>

#include "kernels/cuda/moe/expert_plan.h"
#include "kernels/cuda/quantized/tile.h"
#include "kernels/cuda/stream.h"
#include "kernels/formats/quantized_matrix.h"
#include "kernels/mixture_ops.h"

namespace baton::cuda {

// `logits` is the router's product, in float.
void LaunchChooseExperts(const Stream& stream, const RouteArgs& args, const Matrix& logits);

// Some routes to one expert, which a thread block takes together.
struct alignas(8) Bunch {
  int32_t first = 0;   // In Grouping::order.
  int16_t expert = 0;  // Among those held.
  int16_t count = 0;   // 0 past the last bunch.
};

// Without `bunches`, every route is a bunch of its own.
struct Grouping {
  const int32_t* experts = nullptr;  // Of each route.
  Range held;
  Bunch* bunches = nullptr;  // [plan.max_bunches]
  int32_t* order = nullptr;  // The routes to the experts held, expert by expert.
};

void LaunchGroupRoutes(const Stream& stream, const Grouping& grouping, const ExpertPlan& plan);

// For each grouped route r, out[r] is in[r / routes_per_input] times its expert's rows of the
// weight.
struct ExpertGemmArgs {
  void* out = nullptr;
  const void* in = nullptr;
  // Tiles, or without `row_scales` a row-major matrix.
  const char* weight = nullptr;
  const float* row_scales = nullptr;
  Grouping grouping;
  int in_cols = 0;
  int out_cols = 0;
  int routes_per_input = 1;
  TileShape shape;
  // With an activation the weight is gated, and this is the first of a layer's two products.
  Activation activation = Activation::kNone;
};

void LaunchExpertGemm(const Stream& stream, DType dtype, const ExpertGemmArgs& args,
                      const ExpertPlan& plan);

// Finishes an Experts op from `results`, which has a row for each route.
void LaunchCombine(const Stream& stream, const ExpertsArgs& args, const Matrix& results);

}  // namespace baton::cuda
