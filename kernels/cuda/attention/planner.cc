#include "kernels/cuda/attention/planner.h"

#include <cstdint>
#include <utility>

#include "absl/status/status_macros.h"

namespace baton::cuda {

template <typename T>
absl::Status AttentionPlanner::AllocateZeroed(Backend& backend, size_t count, T*& data) {
  ABSL_ASSIGN_OR_RETURN(Buffer buffer, backend.Allocate(count * sizeof(T)));
  backend.Zero(buffer.get(), count * sizeof(T));
  data = static_cast<T*>(buffers_.emplace_back(std::move(buffer)).get());
  return absl::OkStatus();
}

absl::Status AttentionPlanner::Reserve(Backend& backend, const OpShapes& shapes, int decode_rows,
                                       int target_blocks) {
  batch_invariant_ = shapes.batch_invariant;
  work_.group_size = shapes.num_heads / shapes.num_kv_heads;
  work_.group_reciprocal = CeilDiv<uint32_t>(1U << 31, work_.group_size);
  work_.blocks_per_split = shapes.num_kv_heads * CeilDiv(work_.group_size, decode_rows);
  work_.target_splits = CeilDiv(target_blocks, work_.blocks_per_split);
  const size_t max_splits = work_.MaxSplits(shapes.max_num_seqs);
  const size_t max_tiles = work_.MaxTiles(shapes.max_num_tokens, shapes.max_num_seqs);
  const size_t max_partials = work_.MaxPartials();
  const size_t partial_rows = max_partials * shapes.num_heads;
  ABSL_RETURN_IF_ERROR(AllocateZeroed(backend, 2 * max_splits, work_.splits));
  ABSL_RETURN_IF_ERROR(AllocateZeroed(backend, 2 * max_tiles, work_.tiles));
  ABSL_RETURN_IF_ERROR(
      AllocateZeroed(backend, partial_rows * shapes.head_dim, work_.partial_outputs));
  ABSL_RETURN_IF_ERROR(AllocateZeroed(backend, partial_rows, work_.partial_weights));
  return AllocateZeroed(backend, max_partials * work_.blocks_per_split, work_.arrivals);
}

}  // namespace baton::cuda
