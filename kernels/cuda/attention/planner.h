// Owns the work lists and the workspace of one kind of attention. For the back end's thread.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cuda/attention/work.h"

namespace baton::cuda {

class AttentionPlanner {
 public:
  // A decode block takes `decode_rows` query heads, and long sequences are cut so that a batch has
  // about `target_blocks` of them. A head's output has shapes.head_dim elements.
  absl::Status Reserve(Backend& backend, const OpShapes& shapes, int decode_rows,
                       int target_blocks);

  void Plan(const Stream& stream, const Batch& batch) const {
    LaunchPlanAttention(stream, AsPlanned(batch), work_);
  }

  // The prefill kernels take a row's keys in the same steps wherever its chunk begins and ends, so
  // batch invariance only needs decoding to go through them too.
  Batch AsPlanned(Batch batch) const {
    if (batch_invariant_) batch.num_decode_seqs = 0;
    return batch;
  }

  const AttentionWork& work() const { return work_; }

 private:
  template <typename T>
  absl::Status AllocateZeroed(Backend& backend, size_t count, T*& data);

  bool batch_invariant_ = false;
  AttentionWork work_;
  std::vector<Buffer> buffers_;
};

}  // namespace baton::cuda
